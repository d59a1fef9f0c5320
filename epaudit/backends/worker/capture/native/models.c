// Holds on to a session's model and its external weights, as models.py does.
#include "capture.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCATION "\x0a\x08location\x12"  // as protobuf writes the entry, before its length

enum { COPIED_BYTES = 256 << 20, FOLDER_OF_PATHS = 28 };

// The files of one model.
typedef struct {
    Text list;  // each name and the path that it comes from, with a zero after both
    Text stamps;
    long long bytes;
    bool is_elsewhere;  // some do not lie beside the model
} Files;

static Name after(Name string) { return string + strlen(string) + 1; }

static Name source_of(const Text *list, Name name) {
    for (Name at = str(list); at < str(list) + list->size; at = after(after(at)))
        if (!strcmp(at, name)) return after(at);
    return NULL;
}

// Empty if it cannot be read.
static Text mapped(Name path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return (Text){0};
    size_t size = !fstat(file, &status) && S_ISREG(status.st_mode) ? status.st_size : 0;
    void *data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return data == MAP_FAILED ? (Text){0} : (Text){.data = data, .size = size};
}

static void add_absolute(Text *into, Name path) {
    char *here = *path == '/' ? NULL : getcwd(NULL, 0);
    add(into, "%s%s%s", here ? here : "", here ? "/" : "", path);
    free(here);
}

static bool add_file(Files *files, Name name, Name path) {
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode)) return false;
    add(&files->list, "%s%c%s%c", name, 0, path, 0);
    add_key(&files->stamps, path);
    add(&files->stamps, "[%lld,%lld]", (long long)status.st_size,
        status.st_mtim.tv_sec * 1000000000LL + status.st_mtim.tv_nsec);
    files->bytes += status.st_size;
    return true;
}

static void add_weights(Files *files, Text model, Name home, bool is_beside,
                        const Text *in_memory) {
    Name end = model.data + model.size, at = model.data;
    while ((at = memmem(at, end - at, LOCATION, strlen(LOCATION)))) {
        TEXT(name);
        TEXT(path);
        at += strlen(LOCATION);
        if (at == end || (signed char)*at <= 0 || *at >= end - at) continue;
        add(&name, "/%.*s/", *at, at + 1);
        if (name.broken || name.data[1] == '/' || strstr(name.data, "/../")) continue;
        name.data[name.size - 1] = 0;
        if (source_of(&files->list, name.data + 1)) continue;
        Name given = source_of(in_memory, name.data + 1);
        add(&path, "%s%s", home, name.data);
        if (add_file(files, name.data + 1, given ? given : str(&path)))
            files->is_elsewhere |= given || !is_beside;
    }
}

static bool write_inside(Name folder, Name name, Text content) {
    TEXT(path);
    add(&path, "%s/%s", folder, name);
    if (path.broken) return false;
    for (char *slash = path.data + strlen(folder); (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path.data, 0700);
        *slash = '/';
    }
    return write_bytes(path.data, content.data, content.size);
}

static int removed(Name path, const struct stat *status, int kind, struct FTW *place) {
    return remove(path);
}

// `model` is only given if it is in no file.
static bool fill(Name folder, const Files *files, Name name, const Text *model) {
    TEXT(unfinished);
    if (!access(folder, F_OK)) return true;
    add(&unfinished, "%s/unfinished-XXXXXX", root);
    if (unfinished.broken || !mkdtemp(unfinished.data)) return false;
    bool is_whole = !model || write_inside(unfinished.data, name, *model);
    Name end = str(&files->list) + files->list.size;
    for (Name at = str(&files->list); is_whole && at < end; at = after(after(at))) {
        Text content = mapped(after(at));
        is_whole = write_inside(unfinished.data, at, content);
        if (content.data) munmap(content.data, content.size);
    }
    int cause = errno;
    if (!is_whole || rename(unfinished.data, folder))  // another process may have got there first
        nftw(unfinished.data, removed, 8, FTW_DEPTH | FTW_PHYS);
    errno = cause;
    return is_whole;
}

static bool is_temporary(Name path) {
    Name folder = getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp/";
    return !strncmp(path, folder, strlen(folder));
}

// Of a path, or else of bytes. False if there is no such file, as the program will hear.
bool add_model(Text *json, Name path, const void *bytes, size_t size, const Options *options) {
    TEXT(whole);
    TEXT(home);
    TEXT(copy);
    Files files = {0};
    Text model = path ? mapped(path) : (Text){.data = (char *)bytes, .size = size};
    if (!model.data || !model.size) return false;
    add_absolute(&whole, path ? path : "model.onnx");
    Name slash = strrchr(str(&whole), '/'), name = slash ? slash + 1 : str(&whole);
    bool is_moved = options->home.size && (!path || release >= FOLDER_OF_PATHS);
    if (is_moved)
        add_absolute(&home, options->home.data);
    else
        add(&home, "%.*s", (int)(name - str(&whole) - !!slash), str(&whole));
    if (path) add_file(&files, name, str(&whole));
    add_weights(&files, model, str(&home), !is_moved, &options->files);
    if (path) munmap(model.data, model.size);

    uint64_t key = digest(path ? 0 : digest(0, bytes, size), files.stamps.data, files.stamps.size);
    bool lasts = path && !files.is_elsewhere;
    add(&copy, "%s/%016llx", root, (long long)key);
    if (!lasts || files.bytes <= COPIED_BYTES || is_temporary(str(&whole)))
        if (!fill(str(&copy), &files, name, path ? NULL : &model))
            problem("a model could not be copied: %m");
    add(&copy, "/%s", name);

    add(json, "\"model\":{");
    add_pair(json, "copy", str(&copy));
    add_key(json, "path");
    lasts ? add_item(json, str(&whole)) : add(json, "null");
    add(json, ",\"stamps\":{%s}", lasts ? str(&files.stamps) : "");
    add(json, ",\"weights\":[%s]}", str(&options->weights));
    text_free(&files.list);
    text_free(&files.stamps);
    return true;
}
