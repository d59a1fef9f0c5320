// Finds ONNX Runtime when the program first asks for it, and wraps entries of its table in place.
//
// Every language gets that table from OrtGetApiBase. A program that links the runtime calls the
// function of that name below, and one that opens it with dlopen goes through the dlsym below.
#include "capture.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

// A sanitiser calls dlsym before it is ready to check anything.
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

typedef void *(*Lookup)(void *handle, Name symbol);
typedef const ApiBase *(*GetBase)(void);

Functions real;
Name version;
int release;

static const ApiBase *wrapped;
static void **table;

bool ok(Status status) {
    if (status) real.ReleaseStatus(status);
    return !status;
}

void replace(size_t position, void *wrapper) { table[position] = wrapper; }

static bool make_writable(size_t entries) {
    uintptr_t first = (uintptr_t)table & -(uintptr_t)sysconf(_SC_PAGESIZE);
    size_t size = (uintptr_t)(table + entries) - first;
    return mprotect((void *)first, size, PROT_READ | PROT_WRITE) == 0;
}

static void wrap_table(const ApiBase *base) {
    version = base->GetVersionString();
    if (sscanf(version, "1.%d", &release) != 1 || release < OLDEST)
        return problem("ONNX Runtime %s cannot be recorded; use 1.%d or later", version, OLDEST);
    table = base->GetApi(OLDEST);
    size_t entries = 0;
#define READ(position, since, Result, name, ...) \
    if (release >= since) real.name = table[position], entries = position + 1;
    FUNCTIONS(READ)
    if (!make_writable(entries)) return problem("the runtime's table cannot be changed: %m");
    pthread_atfork(lock, unlock, unlock);
    wrap_options();
    wrap_providers();
    wrap_sessions();
    wrap_calls();
    wrap_bindings();
}

static const ApiBase *watched(GetBase get_base) {
    const ApiBase *base = get_base();
    start();
    if (!root) return base;
    lock();
    const ApiBase *earlier = wrapped;
    if (!earlier) {
        note("onnxruntime", "");
        wrap_table(wrapped = base);
    }
    unlock();
    Dl_info library;
    if (!earlier && dladdr(base, &library))  // the records outlast a dlclose, so it must too
        dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    if (earlier && earlier != base) problem("one process has two copies of ONNX Runtime");
    dlerror();
    return base;
}

UNCHECKED static Lookup next_dlsym(void) {
    static Lookup known;
    Lookup found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!found) found = (Lookup)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    __atomic_store_n(&known, found, __ATOMIC_RELAXED);
    return found;
}

static bool is_ours(void *function) {
    Dl_info theirs, ours;
    return dladdr(function, &theirs) && dladdr(&real, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

static void *in_library(Name path, Name symbol) {
    void *handle = *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *found = handle ? next_dlsym()(handle, symbol) : NULL;
    if (handle) dlclose(handle);
    return found && !is_ours(found) ? found : NULL;
}

static int list_library(struct dl_phdr_info *library, size_t size, void *paths) {
    add_bytes(paths, library->dlpi_name, strlen(library->dlpi_name) + 1);
    return 0;
}

// What the caller would have got without this library. Node's addon has a scope of its own.
static void *in_the_scope(Name symbol, void *caller) {
    Dl_info library;
    void *found = next_dlsym()(RTLD_NEXT, symbol);
    if (!found && dladdr(caller, &library)) found = in_library(library.dli_fname, symbol);
    return found;
}

// After a tail call, the caller's address is no guide.
void *in_the_runtime(Name symbol, void *caller) {
    TEXT(paths);
    void *found = in_the_scope(symbol, caller);
    if (!found) dl_iterate_phdr(list_library, &paths);
    for (size_t at = 0; !found && at < paths.size; at += strlen(paths.data + at) + 1)
        found = in_library(paths.data + at, symbol);
    dlerror();
    return found;
}

EXPORTED const ApiBase *OrtGetApiBase(void) {
    GetBase get_base = in_the_runtime("OrtGetApiBase", __builtin_return_address(0));
    return get_base ? watched(get_base) : NULL;
}

__attribute__((noinline)) static void *looked_up(void *handle, Name symbol, void *caller) {
    void *found = next_dlsym()(handle, symbol), *appender = appender_named(symbol);
    if (!found && handle != RTLD_DEFAULT) return NULL;
    if (!found || is_ours(found)) found = in_the_scope(symbol, caller);
    if (!found) {
        next_dlsym()(RTLD_NEXT, symbol);  // which fails, and leaves that for dlerror
        return NULL;
    }
    if (!strcmp(symbol, "OrtGetApiBase")) watched(found);
    dlerror();
    return appender ? appender : found;
}

// The real one goes by the address of its caller. So this must end in a jump, as it does at -O2.
EXPORTED UNCHECKED void *dlsym(void *handle, Name symbol) {
    bool is_of_the_runtime = symbol[0] == 'O' && symbol[1] == 'r' && symbol[2] == 't';
    if (is_of_the_runtime && handle != RTLD_NEXT)
        return looked_up(handle, symbol, __builtin_return_address(0));
    return next_dlsym()(handle, symbol);
}
