// The capture's folder: its lists, its files, and the bytes that all processes have used.
#include "capture.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { UNIT = 1 << 12, MOST_PROBLEMS = 64 };  // as in log.py and imports.py

Name root;
long long most_calls, most_bytes;

static int open_in_root(Name name, int flags) {
    TEXT(path);
    add(&path, "%s/%s", root, name);
    return open(str(&path), flags | O_CREAT | O_CLOEXEC, 0600);
}

static void read_setting(void) {
    Name setting = getenv("EPAUDIT_CAPTURE");
    int start = 0;
    if (!setting || sscanf(setting, "%lld,%lld,%n", &most_calls, &most_bytes, &start) != 2) return;
    if (!(root = strdup(setting + start))) return;
    // By this mapping, epaudit knows a daemon that has closed its files and changed its title.
    int mark = open_in_root("native", O_RDONLY);
    if (mark < 0) return;
    mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, mark, 0);
    close(mark);
}

// Another library may ask for the runtime before this has been run as a constructor.
__attribute__((constructor)) void start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int before = errno;
    pthread_once(&once, read_setting);
    errno = before;
}

static bool write_and_close(int file, const char *bytes, size_t size) {
    if (file < 0) return false;
    while (size) {
        ssize_t written = TEMP_FAILURE_RETRY(write(file, bytes, size));
        if (written <= 0) break;
        bytes += written, size -= written;
    }
    return close(file) == 0 && !size;
}

void note(Name list, Name line) {
    TEXT(text);
    add(&text, "%s\n", line);
    write_and_close(open_in_root(list, O_WRONLY | O_APPEND), text.data, text.size);
}

void problem(const char *format, ...) {
    static int count;
    char line[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (__atomic_fetch_add(&count, 1, __ATOMIC_RELAXED) < MOST_PROBLEMS) note("problems", line);
}

bool write_bytes(Name path, const void *bytes, size_t size) {
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return write_and_close(file, bytes, size);
}

// The file has its name only once it is whole, since the process may be killed at any moment.
bool write_whole(Name path, const Text *text) {
    TEXT(unfinished);
    add(&unfinished, "%s.%ld", path, syscall(SYS_gettid));
    errno = ENOMEM;
    bool is_written = !text->broken && write_bytes(str(&unfinished), text->data, text->size);
    if (is_written && rename(str(&unfinished), path) == 0) return true;
    problem("a file could not be written: %m");
    unlink(str(&unfinished));
    return false;
}

static long long booked(Name ledger) {
    TEXT(path);
    struct stat status;
    add(&path, "%s/%s", root, ledger);
    return stat(str(&path), &status) == 0 ? status.st_size * UNIT : 0;
}

// A quarter is for first calls, so that a session that opens late still has one.
bool has_room(size_t size, bool is_first_call) {
    long long room = is_first_call ? most_bytes : most_bytes / 4 * 3;
    return booked("used") - booked("freed") + (long long)size <= room;
}

void book(Name ledger, size_t size) {
    char *units = size >= UNIT ? calloc(size / UNIT, 1) : NULL;
    if (units) write_and_close(open_in_root(ledger, O_WRONLY | O_APPEND), units, size / UNIT);
    free(units);
}
