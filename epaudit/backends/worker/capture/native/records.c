// What is known of the program's sessions, options and bindings, by their addresses.
#include "capture.h"

typedef struct Entry {
    const void *object;
    void *record;
    struct Entry *next;
} Entry;

static Entry *buckets[251];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock(void) { pthread_mutex_lock(&mutex); }

void unlock(void) { pthread_mutex_unlock(&mutex); }

static Entry **link_to(const void *object) {
    Entry **link = &buckets[(uintptr_t)object % LENGTH(buckets)];
    while (*link && (*link)->object != object) link = &(*link)->next;
    return link;
}

// The caller of each of these holds the lock.

void *record_of(const void *object) {
    Entry *entry = *link_to(object);
    return entry ? entry->record : NULL;
}

void *new_record(const void *object, size_t size) {
    Entry *entry = malloc(sizeof *entry);
    void *record = entry ? calloc(1, size) : NULL;
    if (!record) {
        free(entry);
        problem("memory ran out");
        return NULL;
    }
    free(take_record(object));
    *entry = (Entry){object, record, NULL};
    *link_to(object) = entry;
    return record;
}

void *take_record(const void *object) {
    Entry **link = link_to(object), *entry = *link;
    if (!entry) return NULL;
    void *record = entry->record;
    *link = entry->next;
    free(entry);
    return record;
}
