// Follows what a program sets in its session options. providers.c has the providers.
#include "capture.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <unistd.h>

#define WEIGHTS_FOLDER "session.model_external_initializers_file_folder_path"
#define TEXTS(o) \
    {&(o)->settings, &(o)->dimensions, &(o)->custom_ops, &(o)->asked, &(o)->ran, &(o)->chosen, \
     &(o)->weights,  &(o)->files,      &(o)->home}

Options *options_of(const void *options) {
    Options *known = record_of(options);
    return known ? known : new_record(options, sizeof(Options));
}

void options_free(Options *options) {
    Text *texts[] = TEXTS(options);
    for (size_t i = 0; i < LENGTH(texts); i++) text_free(texts[i]);
}

// Under the lock, and into an empty one.
void copy_options(Options *copy, const void *options) {
    Options *known = record_of(options);
    if (!known || !copy) return;
    Text *from[] = TEXTS(known), *to[] = TEXTS(copy);
    for (size_t i = 0; i < LENGTH(from); i++) add_bytes(to[i], from[i]->data, from[i]->size);
    copy->policy = known->policy;
    copy->has_device = known->has_device;
}

// Under the names of the Python API. Of a key that is set twice, the later value counts.
static Status set(Status status, void *options, Name key, Name value) {
    lock();
    Options *known = status ? NULL : options_of(options);
    if (known && !strcmp(key, WEIGHTS_FOLDER)) {
        text_free(&known->home);
        add(&known->home, "%s", value);
    } else if (known) {
        add_pair(&known->settings, key, value);
    }
    unlock();
    return status;
}

static Status set_number(Status status, void *options, Name key, int number) {
    char value[16];
    snprintf(value, sizeof value, "%d", number);
    return set(status, options, key, value);
}

static Status AddSessionConfigEntry(void *options, Name key, Name value) {
    return set(real.AddSessionConfigEntry(options, key, value), options, key, value);
}

#define NUMBER(function, Type, key) \
    static Status function(void *options, Type number) { \
        return set_number(real.function(options, number), options, key, number); \
    }
NUMBER(SetSessionGraphOptimizationLevel, int, "graph_optimization_level")
NUMBER(SetSessionExecutionMode, int, "execution_mode")
NUMBER(SetIntraOpNumThreads, int, "intra_op_num_threads")
NUMBER(SetInterOpNumThreads, int, "inter_op_num_threads")
NUMBER(SetDeterministicCompute, bool, "use_deterministic_compute")

#define SWITCH(function, key, value) \
    static Status function(void *options) { \
        return set(real.function(options), options, key, value); \
    }
SWITCH(EnableMemPattern, "enable_mem_pattern", "1")
SWITCH(DisableMemPattern, "enable_mem_pattern", "0")
SWITCH(EnableCpuMemArena, "enable_cpu_mem_arena", "1")
SWITCH(DisableCpuMemArena, "enable_cpu_mem_arena", "0")

static Status AddFreeDimensionOverrideByName(void *options, Name name, int64_t size) {
    Status status = real.AddFreeDimensionOverrideByName(options, name, size);
    lock();
    Options *known = status ? NULL : options_of(options);
    Name comma = known && known->dimensions.size ? "," : "";
    if (known) add(&known->dimensions, "%s%s:%lld", comma, name, (long long)size);
    unlock();
    return status;
}

// The loader knows where it has found a library that was given by its name alone.
static Status with_library(Status status, void *options, Name name) {
    void *handle = status ? NULL : dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    struct link_map *loaded;
    if (!handle) return status;
    char *path = dlinfo(handle, RTLD_DI_LINKMAP, &loaded) ? NULL : realpath(loaded->l_name, NULL);
    dlclose(handle);
    lock();
    Options *known = options_of(options);
    if (known) add_item(&known->custom_ops, path ? path : name);
    unlock();
    free(path);
    return status;
}

static Status RegisterCustomOpsLibrary(void *options, Name name, void **handle) {
    return with_library(real.RegisterCustomOpsLibrary(options, name, handle), options, name);
}

static Status RegisterCustomOpsLibrary_V2(void *options, Name name) {
    return with_library(real.RegisterCustomOpsLibrary_V2(options, name), options, name);
}

// Under a name that follows from it, so that equal weights are saved once.
static void save(Text *path, const Text *content) {
    add(path, "%s/weights-%016llx", root, (long long)digest(0, content->data, content->size));
    if (access(str(path), F_OK)) write_whole(str(path), content);
}

static Status with_weights(Status status, void *options, Names names, void **given, size_t count) {
    VALUES(values);
    TEXT(path);
    if (status) return status;
    for (size_t i = 0; i < count; i++) {
        Operand weight = operand_of(names[i], given[i]);
        if (!put(&values, &weight)) return status;
    }
    save(&path, finished(&values));
    lock();
    Options *known = options_of(options);
    if (known) add_item(&known->weights, str(&path));
    unlock();
    return status;
}

static Status AddInitializer(void *options, Name name, void *value) {
    return with_weights(real.AddInitializer(options, name, value), options, &name, &value, 1);
}

static Status AddExternalInitializers(void *options, Names names, void **values, size_t count) {
    Status status = real.AddExternalInitializers(options, names, values, count);
    return with_weights(status, options, names, values, count);
}

static Status AddExternalInitializersFromFilesInMemory(void *options, Names names, Names contents,
                                                       const size_t *sizes, size_t count) {
    Status status =
        real.AddExternalInitializersFromFilesInMemory(options, names, contents, sizes, count);
    for (size_t i = 0; !status && i < count; i++) {
        TEXT(path);
        save(&path, &(Text){.data = (char *)contents[i], .size = sizes[i]});
        lock();
        Options *known = options_of(options);
        if (known) add(&known->files, "%s%c%s%c", names[i], 0, str(&path), 0);
        unlock();
    }
    return status;
}

static Status CloneSessionOptions(void *options, void **clone) {
    Status status = real.CloneSessionOptions(options, clone);
    lock();
    if (!status) copy_options(new_record(*clone, sizeof(Options)), options);
    unlock();
    return status;
}

static void ReleaseSessionOptions(void *options) {
    lock();
    Options *known = take_record(options);
    unlock();
    if (known) options_free(known);
    free(known);
    real.ReleaseSessionOptions(options);
}

void wrap_options(void) {
    WRAP(AddSessionConfigEntry);
    WRAP(SetSessionGraphOptimizationLevel);
    WRAP(SetSessionExecutionMode);
    WRAP(SetIntraOpNumThreads);
    WRAP(SetInterOpNumThreads);
    WRAP(SetDeterministicCompute);
    WRAP(EnableMemPattern);
    WRAP(DisableMemPattern);
    WRAP(EnableCpuMemArena);
    WRAP(DisableCpuMemArena);
    WRAP(AddFreeDimensionOverrideByName);
    WRAP(RegisterCustomOpsLibrary);
    WRAP(RegisterCustomOpsLibrary_V2);
    WRAP(AddInitializer);
    WRAP(AddExternalInitializers);
    WRAP(AddExternalInitializersFromFilesInMemory);
    WRAP(CloneSessionOptions);
    WRAP(ReleaseSessionOptions);
}
