// The folder of each session, and how the session was opened.
#include "capture.h"

#include <dirent.h>
#include <fcntl.h>
#include <regex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MOST_SESSIONS = 64, MOST_TWINS = 4 };  // as in log.py

// Those of opening.py, whose pattern the build defines.
static void add_variables(Text *json) {
    regex_t wanted;
    if (regcomp(&wanted, "^(" VARIABLES ")$", REG_EXTENDED | REG_NOSUB)) return;
    for (char **variable = environ; variable && *variable; variable++) {
        TEXT(name);
        size_t size = strcspn(*variable, "=");
        add_bytes(&name, *variable, size);
        if ((*variable)[size] && !regexec(&wanted, str(&name), 0, NULL, 0))
            add_pair(json, str(&name), *variable + size + 1);
    }
    regfree(&wanted);
}

static void add_opening(Text *json, const Options *options, void *environment) {
    char *directory = getcwd(NULL, 0);
    add_asked(json, options);
    add(json, ",\"session\":{%s", str(&options->settings));
    if (options->dimensions.size)
        add_pair(json, "free_dimension_overrides", options->dimensions.data);
    add(json, "},\"custom_ops\":[%s]", str(&options->custom_ops));
    add(json, ",\"chosen\":[%s],\"devices\":[", str(&options->chosen));
    if (options->policy || options->chosen.size) add_devices(json, environment);
    add(json, "],\"paths\":[],\"variables\":{");
    add_variables(json);
    add(json, "}");
    add_pair(json, "policy", options->ran.size ? "" : options->policy);
    add_pair(json, "version", version);
    add_pair(json, "python", "");
    add_pair(json, "directory", directory);
    free(directory);
}

static void write_opening(const Session *session) {
    TEXT(path);
    TEXT(json);
    add(&path, "%s/session.json", str(&session->folder));
    add(&json, "{%s%s,\"process\":%d}", str(&session->opening), str(&session->ending), getpid());
    json.broken |= session->opening.broken || session->ending.broken;
    write_whole(str(&path), &json);
}

static int count_sessions(void) {
    DIR *folder = opendir(root);
    int count = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        count += !strncmp(entry->d_name, "session-", strlen("session-"));
    if (folder) closedir(folder);
    return count;
}

static bool is_within_limits(const Session *session) {
    static uint64_t earlier[MOST_SESSIONS];
    static int count;
    uint64_t key = digest(0, session->opening.data, session->opening.size);
    int twins = 0;
    for (int i = 0; i < count; i++) twins += earlier[i] == key;
    if (twins >= MOST_TWINS) {
        note("twins", "");
    } else if (count == MOST_SESSIONS || count_sessions() >= MOST_SESSIONS) {
        note("others", "");
    } else {
        earlier[count++] = key;
        return true;
    }
    return false;
}

static void leave_folder(Session *session) {
    if (session->counts) munmap(session->counts, sizeof(Counts));
    session->counts = NULL;
    text_free(&session->folder);
    text_free(&session->chooser.shapes);
    text_free(&session->chooser.spread);
}

// Under the lock. The counts are mapped, so that they are right even after a kill.
static void make_folder(Session *session) {
    TEXT(path);
    struct timespec now;
    session->process = getpid();
    if (!is_within_limits(session)) return;
    clock_gettime(CLOCK_REALTIME, &now);
    add(&session->folder, "%s/session-%020lld-%d-%p", root,
        now.tv_sec * 1000000000LL + now.tv_nsec, session->process, (void *)session);
    add(&path, "%s/counts", str(&session->folder));
    mkdir(str(&session->folder), 0700);
    bool is_made = write_bytes(str(&path), &(Counts){0}, sizeof(Counts));
    int file = is_made ? open(str(&path), O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return problem("a session's folder could not be made: %m");
    void *counts = mmap(NULL, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (counts == MAP_FAILED) return problem("a session's counts could not be mapped");
    session->counts = counts;
    session->chooser = new_chooser(most_calls);
    session->active = session->errors = 0;
    write_opening(session);
}

static void session_free(Session *session) {
    leave_folder(session);
    text_free(&session->opening);
    text_free(&session->ending);
}

Session *session_of(const void *object) {
    lock();
    Session *session = record_of(object);
    if (session && session->counts && session->process != getpid()) {  // it is from before a fork
        leave_folder(session);
        make_folder(session);
    }
    unlock();
    if (!session) problem("a session was opened in a way that is not recorded");
    return session && session->counts ? session : NULL;
}

// What is known while a session is being opened. It is written first, in case that crashes.
typedef struct {
    Session session;
    Options options;
    bool has_model;
} Opening;

static Opening before(void *environment, Name path, const void *bytes, size_t size, void *options) {
    Opening opening = {0};
    Session *session = &opening.session;
    lock();
    copy_options(&opening.options, options);
    unlock();
    session->has_device = opening.options.has_device;
    opening.has_model = add_model(&session->opening, path, bytes, size, &opening.options);
    if (!opening.has_model) return opening;
    add_opening(&session->opening, &opening.options, environment);
    lock();
    make_folder(session);
    unlock();
    return opening;
}

static Status after(Opening *opening, Status status, void **made) {
    Session *session = &opening->session, *kept = NULL;
    Text *ran = &opening->options.ran;
    if (status) {
        add(&session->ending, ",\"error\":");
        add_item(&session->ending, real.GetErrorMessage(status));
    } else {
        if (opening->options.policy && !ran->size) add_providers_of_inputs(ran, *made);
        add_item(ran, "CPU");
        add(&session->ending, ",\"ran\":[%s]", str(ran));
    }
    if (session->counts) write_opening(session);
    lock();
    if (!status && opening->has_model && (kept = new_record(*made, sizeof *kept))) *kept = *session;
    unlock();
    if (!kept) session_free(session);
    options_free(&opening->options);
    return status;
}

static Status CreateSession(void *environment, Name path, void *options, void **made) {
    Opening opening = before(environment, path, NULL, 0, options);
    return after(&opening, real.CreateSession(environment, path, options, made), made);
}

static Status CreateSessionFromArray(void *environment, const void *bytes, size_t size,
                                     void *options, void **made) {
    Opening opening = before(environment, NULL, bytes, size, options);
    Status status = real.CreateSessionFromArray(environment, bytes, size, options, made);
    return after(&opening, status, made);
}

static Status CreateSessionWithPrepackedWeightsContainer(void *environment, Name path,
                                                         void *options, void *shared, void **made) {
    Opening opening = before(environment, path, NULL, 0, options);
    Status status =
        real.CreateSessionWithPrepackedWeightsContainer(environment, path, options, shared, made);
    return after(&opening, status, made);
}

static Status CreateSessionFromArrayWithPrepackedWeightsContainer(void *environment,
                                                                  const void *bytes, size_t size,
                                                                  void *options, void *shared,
                                                                  void **made) {
    Opening opening = before(environment, NULL, bytes, size, options);
    Status status = real.CreateSessionFromArrayWithPrepackedWeightsContainer(
        environment, bytes, size, options, shared, made);
    return after(&opening, status, made);
}

// The record outlasts the session, whose release waits for calls that are still under way.
static void ReleaseSession(void *object) {
    lock();
    Session *session = take_record(object);
    unlock();
    real.ReleaseSession(object);
    if (session) session_free(session);
    free(session);
}

void wrap_sessions(void) {
    WRAP(CreateSession);
    WRAP(CreateSessionFromArray);
    WRAP(CreateSessionWithPrepackedWeightsContainer);
    WRAP(CreateSessionFromArrayWithPrepackedWeightsContainer);
    WRAP(ReleaseSession);
}
