// Follows the providers that a program asks for. The API has many ways to do that.
#include "capture.h"

#define APPEND(suffix) SessionOptionsAppendExecutionProvider##suffix

// A program that is refused a provider often begins again with new options, so this is for all.
static Text refused, reasons;

// `given` is the inside of a JSON object.
static Status appended(Status status, void *options, Name provider, const Text *given) {
    TEXT(entry);
    if (!real.Run) return status;  // this process is not captured
    add(&entry, "[");
    add_item(&entry, provider);
    add(&entry, ",{%s}]", given ? str(given) : "");
    lock();
    Options *known = status || !options ? NULL : options_of(options);
    Text *list = known ? &known->asked : &refused;
    if ((known || status) && !strstr(str(list), str(&entry))) {
        add_comma(list);
        add(list, "%s", str(&entry));
        if (status) add_pair(&reasons, provider, real.GetErrorMessage(status));
    }
    if (known) add_item(&known->ran, provider);
    if (known) known->has_device |= strncmp(provider, "CPU", 3) != 0;
    unlock();
    return status;
}

void add_asked(Text *json, const Options *options) {
    lock();
    add(json, ",\"refusals\":{%s},\"asked\":[%s", str(&reasons), str(&refused));
    unlock();
    if (options->asked.size) add_comma(json);
    add(json, "%s]", str(&options->asked));
}

static void add_pairs(Text *json, Names keys, Names values, size_t count) {
    for (size_t i = 0; keys && values && i < count; i++) add_pair(json, keys[i], values[i]);
}

static void add_number(Text *json, Name key, long long number) {
    add_key(json, key);
    add(json, "\"%lld\"", number);
}

// By keys and values.

static Status with_pairs(Status status, void *options, Name provider, Names keys, Names values,
                         size_t count) {
    TEXT(given);
    add_pairs(&given, keys, values, count);
    return appended(status, options, provider, &given);
}

static Status APPEND()(void *options, Name provider, Names keys, Names values, size_t count) {
    Status status = real.APPEND()(options, provider, keys, values, count);
    return provider ? with_pairs(status, options, provider, keys, values, count) : status;
}

#define BY_PAIRS(suffix, provider) \
    static Status APPEND(suffix)(void *options, Names keys, Names values, size_t count) { \
        Status status = real.APPEND(suffix)(options, keys, values, count); \
        return with_pairs(status, options, provider, keys, values, count); \
    }
BY_PAIRS(_OpenVINO_V2, "OpenVINO")
BY_PAIRS(_VitisAI, "VitisAI")

// By an object, which is read back as "key=value;..." for what differs from a new one.

typedef Status (*Describe)(void *object, void *allocator, char **text);

static void add_description(Text *text, Describe describe, void *object) {
    void *allocator;
    char *made;
    if (!ok(real.GetAllocatorWithDefaultOptions(&allocator))) return;
    if (!object || !ok(describe(object, allocator, &made))) return;
    add(text, ";%s;", made);
    ok(real.AllocatorFree(allocator, made));
}

static void add_changes(Text *json, Describe describe, void *object, void *new_one) {
    TEXT(given);
    TEXT(usual);
    char *rest = NULL;
    add_description(&given, describe, object);
    add_description(&usual, describe, new_one);
    if (!given.size || !usual.size) return problem("a provider's options cannot be read");
    for (char *pair = strtok_r(given.data, ";", &rest); pair; pair = strtok_r(NULL, ";", &rest)) {
        TEXT(whole);
        char *equals = strchr(pair, '=');
        add(&whole, ";%s;", pair);
        if (!equals || strstr(usual.data, str(&whole))) continue;
        *equals = 0;
        add_pair(json, pair, equals + 1);
    }
}

// Without the provider's library, a program fails as early as making or updating the object.
#define BY_OBJECT(Kind) \
    static Status Create##Kind##ProviderOptions(void **object) { \
        return appended(real.Create##Kind##ProviderOptions(object), NULL, #Kind, NULL); \
    } \
    static Status Update##Kind##ProviderOptions(void *object, Names keys, Names values, \
                                                size_t count) { \
        Status status = real.Update##Kind##ProviderOptions(object, keys, values, count); \
        return with_pairs(status, NULL, #Kind, keys, values, count); \
    } \
    static Status APPEND(_##Kind##_V2)(void *options, void *object) { \
        TEXT(given); \
        void *new_one; \
        Status status = real.APPEND(_##Kind##_V2)(options, object); \
        if (!status && ok(real.Create##Kind##ProviderOptions(&new_one))) { \
            add_changes(&given, real.Get##Kind##ProviderOptionsAsString, object, new_one); \
            real.Release##Kind##ProviderOptions(new_one); \
        } \
        return appended(status, options, #Kind, &given); \
    }
BY_OBJECT(CUDA)
BY_OBJECT(TensorRT)

// By a structure.

#define NUMBER(field) (from->field ? add_number(&given, #field, from->field) : (void)0)
#define WORD(field) (from->field ? add_pair(&given, #field, from->field) : (void)0)

static Status APPEND(_CUDA)(void *options, CUDAProviderOptions *from) {
    TEXT(given);
    int search = from->cudnn_conv_algo_search;
    NUMBER(device_id);
    if (search) add_pair(&given, "cudnn_conv_algo_search", search == 1 ? "HEURISTIC" : "DEFAULT");
    return appended(real.APPEND(_CUDA)(options, from), options, "CUDA", &given);
}

static Status APPEND(_TensorRT)(void *options, TensorRTProviderOptions *from) {
    TEXT(given);
    add_number(&given, "device_id", from->device_id);  // with no option, variables would count
    NUMBER(trt_max_partition_iterations);
    NUMBER(trt_min_subgraph_size);
    NUMBER(trt_max_workspace_size);
    NUMBER(trt_fp16_enable);
    NUMBER(trt_int8_enable);
    NUMBER(trt_int8_use_native_calibration_table);
    NUMBER(trt_dla_enable);
    NUMBER(trt_dla_core);
    NUMBER(trt_engine_cache_enable);
    if (from->trt_int8_enable) WORD(trt_int8_calibration_table_name);
    if (from->trt_engine_cache_enable) WORD(trt_engine_cache_path);
    return appended(real.APPEND(_TensorRT)(options, from), options, "TensorRT", &given);
}

static Status APPEND(_MIGraphX)(void *options, MIGraphXProviderOptions *from) {
    TEXT(given);
    NUMBER(device_id);
    NUMBER(migraphx_fp16_enable);
    return appended(real.APPEND(_MIGraphX)(options, from), options, "MIGraphX", &given);
}

static Status APPEND(_OpenVINO)(void *options, OpenVINOProviderOptions *from) {
    TEXT(given);
    WORD(device_type);
    return appended(real.APPEND(_OpenVINO)(options, from), options, "OpenVINO", &given);
}

#define BY_NAME_ALONE(Kind) \
    static Status APPEND(_##Kind)(void *options, void *from) { \
        return appended(real.APPEND(_##Kind)(options, from), options, #Kind, NULL); \
    }
BY_NAME_ALONE(ROCM)
BY_NAME_ALONE(CANN)
BY_NAME_ALONE(Dnnl)

// By a function outside the table, as C# and Java do. A key of NULL leaves the argument out.

#define OUTSIDE(F) \
    F(CPU, int, add_number, NULL) \
    F(Dnnl, int, add_number, NULL) \
    F(CUDA, int, add_number, "device_id") \
    F(Tensorrt, int, add_number, "device_id") \
    F(ROCM, int, add_number, "device_id") \
    F(MIGraphX, int, add_number, "device_id") \
    F(OpenVINO, Name, add_pair, "device_type")
#define SYMBOL(Kind) "OrtSessionOptionsAppendExecutionProvider_" #Kind

#define DEFINE(Kind, Type, add_option, key) \
    EXPORTED Status OrtSessionOptionsAppendExecutionProvider_##Kind(void *options, Type value) { \
        TEXT(given); \
        void *caller = __builtin_return_address(0); \
        Status (*append)(void *, Type) = in_the_runtime(SYMBOL(Kind), caller); \
        if (key && value) add_option(&given, key, value); \
        return appended(append(options, value), options, #Kind, &given); \
    }
OUTSIDE(DEFINE)

void *appender_named(Name symbol) {
#define FIND(Kind, ...) \
    if (!strcmp(symbol, SYMBOL(Kind))) return OrtSessionOptionsAppendExecutionProvider_##Kind;
    OUTSIDE(FIND)
    return NULL;
}

// By a device, or by a policy that picks one.

static Status APPEND(_V2)(void *options, void *environment, void **picked, size_t some, Names keys,
                          Names values, size_t count) {
    Status status = real.APPEND(_V2)(options, environment, picked, some, keys, values, count);
    void **devices;
    size_t all = 0;
    if (!some || !picked || !picked[0]) return status;
    if (!status) ok(real.GetEpDevices(environment, &devices, &all));
    lock();
    for (size_t i = 0; i < all; i++) {
        Options *known = devices[i] == picked[0] ? options_of(options) : NULL;
        if (known) add(&known->chosen, "%s%zu", known->chosen.size ? "," : "", i);
    }
    unlock();
    return with_pairs(status, options, real.EpDevice_EpName(picked[0]), keys, values, count);
}

static Status with_policy(Status status, void *options, Name policy) {
    lock();
    Options *known = status ? NULL : options_of(options);
    if (known) known->policy = policy, known->has_device = true;
    unlock();
    return status;
}

static Status SessionOptionsSetEpSelectionPolicy(void *options, int policy) {
    static const Name NAMES[] = {"DEFAULT",         "PREFER_CPU",     "PREFER_NPU",
                                 "PREFER_GPU",      "MAX_PERFORMANCE", "MAX_EFFICIENCY",
                                 "MIN_OVERALL_POWER"};
    Name name = (size_t)policy < LENGTH(NAMES) ? NAMES[policy] : "a policy";
    return with_policy(real.SessionOptionsSetEpSelectionPolicy(options, policy), options, name);
}

static Status SessionOptionsSetEpSelectionPolicyDelegate(void *options, void *pick, void *state) {
    Status status = real.SessionOptionsSetEpSelectionPolicyDelegate(options, pick, state);
    return with_policy(status, options, "a policy");
}

static void add_table(Text *json, Name key, void *pairs) {
    Names keys, values;
    size_t count;
    real.GetKeyValuePairs(pairs, &keys, &values, &count);
    add(json, ",\"%s\":{", key);
    add_pairs(json, keys, values, count);
    add(json, "}");
}

void add_devices(Text *json, void *environment) {
    static const Name KINDS[] = {"CPU", "GPU", "NPU"};
    void **devices;
    size_t count = 0;
    ok(real.GetEpDevices(environment, &devices, &count));
    for (size_t i = 0; i < count; i++) {
        size_t kind = real.HardwareDevice_Type(real.EpDevice_Device(devices[i]));
        add(json, "%s{", i ? "," : "");
        add_pair(json, "provider", real.EpDevice_EpName(devices[i]));
        add_pair(json, "kind", kind < LENGTH(KINDS) ? KINDS[kind] : "");
        add_table(json, "options", real.EpDevice_EpOptions(devices[i]));
        add_table(json, "metadata", real.EpDevice_EpMetadata(devices[i]));
        add(json, "}");
    }
}

// The C API does not list a session's providers. After a policy, this is the nearest that it tells.
void add_providers_of_inputs(Text *ran, void *session) {
    size_t count = 0;
    if (!real.SessionGetEpDeviceForInputs)
        return problem("ONNX Runtime %s does not say which provider a policy has picked", version);
    ok(real.SessionGetInputCount(session, &count));
    void **devices = calloc(count + 1, sizeof *devices);
    if (devices && ok(real.SessionGetEpDeviceForInputs(session, devices, count)))
        for (size_t i = 0; i < count; i++) {
            Name provider = devices[i] ? real.EpDevice_EpName(devices[i]) : "CPU";
            if (strncmp(provider, "CPU", 3)) add_item(ran, provider);
        }
    free(devices);
}

void wrap_providers(void) {
    WRAP(SessionOptionsAppendExecutionProvider);
    WRAP(SessionOptionsAppendExecutionProvider_OpenVINO_V2);
    WRAP(SessionOptionsAppendExecutionProvider_VitisAI);
    WRAP(CreateCUDAProviderOptions);
    WRAP(UpdateCUDAProviderOptions);
    WRAP(SessionOptionsAppendExecutionProvider_CUDA_V2);
    WRAP(CreateTensorRTProviderOptions);
    WRAP(UpdateTensorRTProviderOptions);
    WRAP(SessionOptionsAppendExecutionProvider_TensorRT_V2);
    WRAP(SessionOptionsAppendExecutionProvider_CUDA);
    WRAP(SessionOptionsAppendExecutionProvider_TensorRT);
    WRAP(SessionOptionsAppendExecutionProvider_MIGraphX);
    WRAP(SessionOptionsAppendExecutionProvider_OpenVINO);
    WRAP(SessionOptionsAppendExecutionProvider_ROCM);
    WRAP(SessionOptionsAppendExecutionProvider_CANN);
    WRAP(SessionOptionsAppendExecutionProvider_Dnnl);
    WRAP(SessionOptionsAppendExecutionProvider_V2);
    WRAP(SessionOptionsSetEpSelectionPolicy);
    WRAP(SessionOptionsSetEpSelectionPolicyDelegate);
}
