// Counts a session's calls, and writes those that are kept, as log.py does.
#include "capture.h"

#include <sys/stat.h>
#include <unistd.h>

enum { MOST_ERRORS = 2 };

typedef struct {
    Text entries;  // the inside of a JSON object
    bool is_adapted;
} RunOptions;

static RunOptions *run_options_of(void *options) {
    RunOptions *known = record_of(options);
    return known ? known : new_record(options, sizeof(RunOptions));
}

static Status AddRunConfigEntry(void *options, Name key, Name value) {
    TEXT(pair);
    Status status = real.AddRunConfigEntry(options, key, value);
    if (status) return status;
    add_pair(&pair, key, value);
    lock();
    RunOptions *known = run_options_of(options);
    // A program may set an entry before each call, so an earlier copy makes way.
    char *same = known && known->entries.size ? strstr(known->entries.data, str(&pair)) : NULL;
    if (same) {
        known->entries.size -= pair.size + 1;
        memmove(same, same + pair.size + 1, strlen(same + pair.size));
    }
    if (known) add(&known->entries, "%s,", str(&pair));
    unlock();
    return status;
}

static Status RunOptionsAddActiveLoraAdapter(void *options, void *adapter) {
    Status status = real.RunOptionsAddActiveLoraAdapter(options, adapter);
    lock();
    RunOptions *known = status ? NULL : run_options_of(options);
    if (known) known->is_adapted = true;
    unlock();
    return status;
}

static void ReleaseRunOptions(void *options) {
    lock();
    RunOptions *known = take_record(options);
    unlock();
    if (known) text_free(&known->entries);
    free(known);
    real.ReleaseRunOptions(options);
}

static void add_run_options(Text *json, void *options) {
    lock();
    RunOptions known = record_of(options) ? *(RunOptions *)record_of(options) : (RunOptions){0};
    int size = known.entries.size ? known.entries.size - 1 : 0;
    add(json, ",\"options\":{%.*s}", size, str(&known.entries));
    add(json, ",\"adapted\":%s", known.is_adapted ? "true" : "false");
    unlock();
}

// The files of one call.

static void add_path(Text *path, const Session *session, long long number, Name ending) {
    add(path, "%s/%lld.%s", str(&session->folder), number, ending);
}

static void drop(const Session *session, long long number) {
    static const Name ENDINGS[] = {"json", "in", "out", "bound"};
    size_t freed = 0;
    for (size_t i = 0; i < LENGTH(ENDINGS); i++) {
        TEXT(path);
        struct stat status;
        add_path(&path, session, number, ENDINGS[i]);
        if (!stat(str(&path), &status) && !unlink(str(&path))) freed += status.st_size;
    }
    book("freed", freed);
}

static bool write_file(const Call *call, Name ending, const Text *content) {
    TEXT(path);
    add_path(&path, call->session, call->number, ending);
    unlink(str(&path));  // on ext4, renaming over a file waits for the disk
    return write_whole(str(&path), content);
}

static bool reserve(const Call *call, size_t size) {
    if (has_room(size, call->number == 1)) {
        book("used", size);
        return true;
    }
    lock();
    call->session->counts->over_bytes++;
    unlock();
    return false;
}

static bool save(const Call *call, Name ending, const Operand *operands, size_t count) {
    VALUES(values);
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += operands[i].tensor.size;
    if (!reserve(call, size)) return false;
    for (size_t i = 0; i < count; i++)
        if (!put(&values, &operands[i])) return false;
    size_t more = finished(&values)->size > size ? values.bytes.size - size : 0;
    return reserve(call, more) && write_file(call, ending, &values.bytes);  // strings, for one
}

static bool write_facts(const Call *call, const Text *more) {
    TEXT(json);
    add(&json, "{%s%s}", str(&call->facts), more ? str(more) : "");
    json.broken |= call->facts.broken || (more && more->broken);
    return write_file(call, "json", &json);
}

static void add_places(Text *json, Name key, const Operand *operands, size_t count) {
    add(json, ",\"%s\":{", key);
    for (size_t i = 0; i < count; i++) {
        const Tensor *tensor = &operands[i].tensor;
        add_key(json, operands[i].name);
        if (tensor->type)
            add(json, "[\"%s\",%zu,%zu]", tensor->device, (size_t)tensor->data, tensor->size);
        else
            add(json, "null");
    }
    add(json, "}");
}

static uint64_t digest_of(const Operand *operand) {
    TEXT(bytes);
    const Tensor *tensor = &operand->tensor;
    if (operand->value && tensor->size && !strcmp(tensor->device, "cpu"))
        return digest(0, tensor->data, tensor->size);
    return fetch(&bytes, operand) ? digest(0, bytes.data, bytes.size) : 0;
}

// Of the inputs that were bound for this call, those that held other values then.
static bool save_refilled(Call *call) {
    VALUES(values);
    add(&call->facts, ",\"refilled\":[");
    for (Operand *input = call->inputs; input < call->inputs + call->count; input++) {
        const Text *earlier = &input->as_bound;
        if (!input->is_fresh || !earlier->size) continue;
        if (digest(0, earlier->data, earlier->size) == input->before) continue;
        add_item(&call->facts, input->name);
        add_key(&values.manifest, input->name);
        put_tensor(&values, &input->tensor, earlier);
    }
    add(&call->facts, "]");
    if (!values.manifest.size) return true;
    return reserve(call, values.bytes.size) && write_file(call, "bound", finished(&values));
}

// They are written at once, so that they outlast a crash in the call.
static bool save_inputs(Call *call) {
    Text *json = &call->facts;
    if (!save(call, "in", call->inputs, call->count)) return false;
    add(json, "\"number\":%lld,\"way\":\"%s\",\"fresh\":[", call->number, call->way);
    for (Operand *input = call->inputs; input < call->inputs + call->count; input++) {
        input->before = digest_of(input);
        if (input->is_fresh) add_item(json, input->name);
    }
    add(json, "]");
    if (call->binding) add(json, ",\"binding\":%zu", (size_t)call->binding);
    add_run_options(json, call->options);
    add_places(json, "inputs", call->inputs, call->count);
    return save_refilled(call) && write_facts(call, NULL);
}

static bool save_outputs(Call *call, Text *json, Names names, void **values, size_t count) {
    Operand *outputs = calloc(count + 1, sizeof *outputs);
    if (!outputs) return false;
    for (size_t i = 0; i < count; i++) outputs[i] = operand_of(names[i], values[i]);
    bool is_saved = save(call, "out", outputs, count);
    add_places(json, "outputs", outputs, count);
    free(outputs);
    add(json, ",\"changed\":[");
    for (Operand *input = call->inputs; input < call->inputs + call->count; input++)
        if (digest_of(input) != input->before) add_item(json, input->name);
    add(json, "]");
    return is_saved;
}

// The caller has filled in the session, the way, the options and the inputs. end_call must follow.
void begin_call(Call *call) {
    TEXT(dropped);
    Session *session = call->session;
    Counts *counts = session->counts;
    uint64_t shapes = 0;
    for (Operand *input = call->inputs; input < call->inputs + call->count; input++)
        shapes = digest(shapes + 1, input->tensor.shape, input->tensor.rank * sizeof(int64_t));
    lock();
    call->number = ++counts->calls;
    if (++session->active > counts->at_once) counts->at_once = session->active;
    bool is_chosen = keeps(&session->chooser, call->number, shapes, &dropped);
    counts->unseen = session->chooser.unseen;
    unlock();
    for (size_t i = 0; i < dropped.size / sizeof(long long); i++)
        drop(session, ((long long *)dropped.data)[i]);
    call->is_kept = is_chosen && save_inputs(call);
}

void end_call(Call *call, Status status, Names names, void **outputs, size_t count) {
    TEXT(more);
    lock();
    call->session->active--;
    bool wants_error = status && !call->is_kept && call->session->errors++ < MOST_ERRORS;
    unlock();
    if (wants_error) text_free(&call->facts);
    if (call->is_kept || (wants_error && save_inputs(call))) {
        add(&more, ",\"ended\":true");
        if (status) add_pair(&more, "error", real.GetErrorMessage(status));
        if (status || save_outputs(call, &more, names, outputs, count))
            write_facts(call, &more);
        else
            drop(call->session, call->number);
    }
    text_free(&call->facts);
}

// Calls without a binding.

static bool begin(Call *call, void *session, Names names, void **inputs, size_t count) {
    if (!(call->session = session_of(session))) return false;
    if (!(call->inputs = calloc(count + 1, sizeof(Operand)))) {
        problem("memory ran out");
        return false;
    }
    for (call->count = 0; call->count < count; call->count++)
        call->inputs[call->count] = operand_of(names[call->count], inputs[call->count]);
    begin_call(call);
    return true;
}

static Status Run(void *session, void *options, Names names, void **inputs, size_t count,
                  Names wanted, size_t some, void **outputs) {
    Call call = {.way = "Run", .options = options};
    bool is_begun = begin(&call, session, names, inputs, count);
    Status status = real.Run(session, options, names, inputs, count, wanted, some, outputs);
    if (is_begun) end_call(&call, status, wanted, outputs, some);
    free(call.inputs);
    return status;
}

// The API has the program keep its names and values until its callback has been called.
typedef struct {
    Call call;
    Names wanted;
    Callback callback;
    void *data;
} Pending;

static void end_pending(Pending *pending, Status status, void **outputs, size_t count) {
    end_call(&pending->call, status, pending->wanted, outputs, count);
    free(pending->call.inputs);
    free(pending);
}

static void heard(void *ours, void **outputs, size_t count, Status status) {
    lock();  // which orders this thread after the caller's
    Pending pending = *(Pending *)ours;
    unlock();
    end_pending(ours, status, outputs, count);
    pending.callback(pending.data, outputs, count, status);
}

static Status RunAsync(void *session, void *options, Names names, void **inputs, size_t count,
                       Names wanted, size_t some, void **outputs, Callback callback, void *data) {
    Call call = {.way = "RunAsync", .options = options};
    Pending *pending = malloc(sizeof *pending);
    if (pending && begin(&call, session, names, inputs, count)) {
        lock();
        *pending = (Pending){call, wanted, callback, data};
        unlock();
        callback = heard, data = pending;
    } else {
        free(pending);
        pending = NULL;
    }
    Status status = real.RunAsync(session, options, names, inputs, count, wanted, some, outputs,
                                  callback, data);
    if (status && pending) end_pending(pending, status, NULL, 0);
    return status;
}

void wrap_calls(void) {
    WRAP(AddRunConfigEntry);
    WRAP(RunOptionsAddActiveLoraAdapter);
    WRAP(ReleaseRunOptions);
    WRAP(Run);
    WRAP(RunAsync);
}
