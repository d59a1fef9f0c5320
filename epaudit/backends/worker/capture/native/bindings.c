// Follows what a program binds, and its calls with a binding, as bindings.py does.
//
// The API lets only one thread at a time use a binding, so its record needs no lock.
#include "capture.h"

typedef struct {
    void *session;
    Text inputs;  // an array of operands, which own their names
} Binding;

static Binding *binding_of(void *binding) {
    lock();
    Binding *known = record_of(binding);
    unlock();
    return known;
}

static Operand *inputs_of(Binding *binding) { return (Operand *)binding->inputs.data; }

static size_t count_of(Binding *binding) { return binding->inputs.size / sizeof(Operand); }

static void input_free(Operand *input) {
    free((char *)input->name);
    text_free(&input->as_bound);
}

static void clear(Binding *binding) {
    for (size_t i = 0; i < count_of(binding); i++) input_free(&inputs_of(binding)[i]);
    text_free(&binding->inputs);
}

static Status CreateIoBinding(void *session, void **binding) {
    Status status = real.CreateIoBinding(session, binding);
    lock();
    Binding *known = status ? NULL : new_record(*binding, sizeof *known);
    if (known) known->session = session;
    unlock();
    return status;
}

// Host memory may change before the call, and a device has its copy by then. On the CPU that can
// only mean a freed buffer, which the first calls are enough to show.
static bool may_change_unseen(Session *session, const Tensor *tensor) {
    lock();
    bool is_early = (long long)session->counts->calls < session->chooser.first;
    unlock();
    return (session->has_device || is_early) && !strcmp(tensor->device, "cpu");
}

static Status BindInput(void *binding, Name name, void *value) {
    Status status = real.BindInput(binding, name, value);
    Binding *known = status ? NULL : binding_of(binding);
    Session *session = known ? session_of(known->session) : NULL;
    if (!session) return status;
    Operand input = operand_of(strdup(name), value);
    if (!input.name || !input.tensor.type || input.tensor.type == STRING) {
        problem("'%s' is bound, and is no tensor of numbers", name);
        input_free(&input);
        return status;
    }
    if (may_change_unseen(session, &input.tensor)) fetch(&input.as_bound, &input);
    input.value = NULL;  // the program may release it now
    input.is_fresh = true;
    for (size_t i = 0; i < count_of(known); i++)
        if (!strcmp(inputs_of(known)[i].name, name)) {
            input_free(&inputs_of(known)[i]);
            inputs_of(known)[i] = input;
            return status;
        }
    add_bytes(&known->inputs, &input, sizeof input);
    return status;
}

static void ClearBoundInputs(void *binding) {
    Binding *known = binding_of(binding);
    if (known) clear(known);
    real.ClearBoundInputs(binding);
}

static void ReleaseIoBinding(void *binding) {
    lock();
    Binding *known = take_record(binding);
    unlock();
    if (known) clear(known);
    free(known);
    real.ReleaseIoBinding(binding);
}

// The runtime gives the outputs' names one after another, with a list of their lengths.
static void end_with_outputs(Call *call) {
    void *allocator = NULL, **values = NULL;
    char *joined = NULL;
    size_t *lengths = NULL, named = 0, count = 0;
    ok(real.SynchronizeBoundOutputs(call->binding));  // a run option leaves that to the program
    ok(real.GetAllocatorWithDefaultOptions(&allocator));
    ok(real.GetBoundOutputNames(call->binding, allocator, &joined, &lengths, &named));
    ok(real.GetBoundOutputValues(call->binding, allocator, &values, &count));
    char **names = calloc(named + 1, sizeof *names);
    for (size_t i = 0, at = 0; names && i < named; at += lengths[i++])
        names[i] = strndup(joined + at, lengths[i]);
    bool is_known = names && count && count == named;
    if (!is_known) problem("the outputs of a binding cannot be read");
    end_call(call, NULL, (Names)names, values, is_known ? count : 0);
    for (size_t i = 0; names && i < named; i++) free(names[i]);
    for (size_t i = 0; i < count; i++) real.ReleaseValue(values[i]);
    free(names);
    void *allocated[] = {joined, lengths, values};
    for (size_t i = 0; i < LENGTH(allocated); i++)
        if (allocated[i]) ok(real.AllocatorFree(allocator, allocated[i]));
}

static Status RunWithBinding(void *session, void *options, void *binding) {
    Binding *known = binding_of(binding);
    Call call = {session_of(session), .way = "RunWithBinding", options, binding};
    if (!known || !call.session) return real.RunWithBinding(session, options, binding);
    call.inputs = inputs_of(known), call.count = count_of(known);
    begin_call(&call);
    Status status = real.RunWithBinding(session, options, binding);
    if (call.is_kept && !status)
        end_with_outputs(&call);
    else
        end_call(&call, status, NULL, NULL, 0);
    for (size_t i = 0; i < call.count; i++) call.inputs[i].is_fresh = false;
    return status;
}

void wrap_bindings(void) {
    WRAP(CreateIoBinding);
    WRAP(BindInput);
    WRAP(ClearBoundInputs);
    WRAP(ReleaseIoBinding);
    WRAP(RunWithBinding);
}
