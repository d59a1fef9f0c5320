// Records a program on ONNX Runtime's C API, from inside its process, under LD_PRELOAD.
//
// It writes the same folder as the Python files above this one. Start at loader.c. Each wrapper
// hands on its arguments and its result untouched, and nothing here prints or ends the program.
#pragma once

#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

// text.c: bytes that grow, and JSON.

typedef struct {
    char *data;  // ends with a zero, unless it is NULL
    size_t size;
    bool broken;  // memory ran out, so it must not be written
} Text;

#define TEXT(name) __attribute__((cleanup(text_free))) Text name = {0}  // freed with its scope

void text_free(Text *text);
char *text_grow(Text *text, size_t more);  // the new bytes, or NULL
void add(Text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void add_bytes(Text *text, const void *bytes, size_t size);
void add_quoted(Text *text, const char *bytes, size_t size);
void add_item(Text *text, Name string);  // each of these three first adds a comma, if one is due
void add_key(Text *text, Name key);
void add_pair(Text *text, Name key, Name value);
void add_comma(Text *text);
Name str(const Text *text);  // never NULL
uint64_t digest(uint64_t before, const void *bytes, size_t size);

// folder.c: the capture's folder and limits.

extern Name root;  // NULL if this process is not captured
extern long long most_calls, most_bytes;

void start(void);
void note(Name list, Name line);
void problem(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool write_bytes(Name path, const void *bytes, size_t size);
bool write_whole(Name path, const Text *text);
bool has_room(size_t size, bool is_first_call);
void book(Name ledger, size_t size);

// records.c: what is known of the program's objects, by their addresses.

void lock(void);  // for the records, and for what several threads share in them
void unlock(void);
void *record_of(const void *object);
void *new_record(const void *object, size_t size);  // zeroed
void *take_record(const void *object);  // which the caller frees

// loader.c

extern Functions real;
extern Name version;
extern int release;

// Puts the function of that name in the table. The comparison has the compiler check its type.
#define WRAP(name) (real.name && real.name != name ? replace(AT_##name, name) : (void)0)
void replace(size_t position, void *wrapper);
void *in_the_runtime(Name symbol, void *caller);
bool ok(Status status);  // for our own calls: it releases the error

// values.c

enum { MOST_AXES = 16 };

typedef struct {
    int type;
    size_t rank, count, size;  // of its axes, elements and bytes
    int64_t shape[MOST_AXES];
    Name device;  // cpu, cuda or other
    void *data;
} Tensor;

// An input or an output. Of a bound input, only the `tensor` is still there.
typedef struct {
    Name name;
    void *value;
    Tensor tensor;  // its type is 0 if the value is none
    Text as_bound;  // what it held when it was bound, if that was kept
    bool is_fresh;  // it was bound since the last call
    uint64_t before;  // its digest when the call began
} Operand;

typedef struct {
    Text bytes, manifest;
} Values;

#define VALUES(name) __attribute__((cleanup(values_free))) Values name = {0}

Operand operand_of(Name name, void *value);
bool fetch(Text *into, const Operand *operand);
bool put(Values *values, const Operand *operand);
void put_tensor(Values *values, const Tensor *tensor, const Text *bytes);
const Text *finished(Values *values);
void values_free(Values *values);

// cuda.c

bool copy_from_cuda(void *host, const void *device, size_t size);

// options.c and providers.c. Most of it is the inside of a JSON list or object.

typedef struct {
    Text settings, dimensions, custom_ops;
    Text asked, ran, chosen;
    Text weights;  // values files
    Text files;  // of weights in memory: each name and the path of its copy, with a zero after both
    Text home;  // of external weights
    Name policy;
    bool has_device;  // a provider other than the CPU's was added
} Options;

Options *options_of(const void *options);  // under the lock. NULL if memory ran out
void copy_options(Options *copy, const void *options);
void options_free(Options *options);
void wrap_options(void);
void wrap_providers(void);
void *appender_named(Name symbol);
void add_asked(Text *json, const Options *options);
void add_devices(Text *json, void *environment);
void add_providers_of_inputs(Text *ran, void *session);

// models.c

bool add_model(Text *json, Name path, const void *bytes, size_t size, const Options *options);

// choosing.c

typedef struct {
    long long first, pairs, new_shapes, stride, unseen;
    Text shapes, spread;  // arrays: of digests, and of the numbers of calls
} Chooser;

Chooser new_chooser(long long most);
bool keeps(Chooser *chooser, long long number, uint64_t shapes, Text *dropped);

// sessions.c

typedef struct {
    uint64_t calls, at_once, unseen, over_bytes;
} Counts;

typedef struct {
    Text opening, ending;  // of session.json: what was known before it was opened, and after
    Text folder;
    Counts *counts;  // a mapped file. NULL if the session is left out
    Chooser chooser;
    int process, errors;
    uint64_t active;
    bool has_device;
} Session;

Session *session_of(const void *session);  // NULL if its calls are not recorded
void wrap_sessions(void);

// calls.c and bindings.c

typedef struct {
    Session *session;
    long long number;
    bool is_kept;
    Name way;
    void *options, *binding;
    Operand *inputs;
    size_t count;
    Text facts;
} Call;

void begin_call(Call *call);
void end_call(Call *call, Status status, Names names, void **outputs, size_t count);
void wrap_calls(void);
void wrap_bindings(void);
