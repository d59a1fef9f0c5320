// Reads the runtime's values, and lays them out as wire.py does.
#include "capture.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

// By ONNX's number for an element type. The C API departs from those numbers after these.
static const struct {
    Name name;
    size_t bits;
} TYPES[] = {
    {"", 0},           {"float32", 32},      {"uint8", 8},           {"int8", 8},
    {"uint16", 16},    {"int16", 16},        {"int32", 32},          {"int64", 64},
    {"string", 0},     {"bool", 8},          {"float16", 16},        {"float64", 64},
    {"uint32", 32},    {"uint64", 64},       {"complex64", 64},      {"complex128", 128},
    {"bfloat16", 16},  {"float8_e4m3fn", 8}, {"float8_e4m3fnuz", 8}, {"float8_e5m2", 8},
    {"float8_e5m2fnuz", 8}, {"uint4", 4},    {"int4", 4},            {"float4_e2m1fn", 4},
};

static int kind_of(void *value) {
    int has = 0, kind = 0;
    return value && ok(real.HasValue(value, &has)) && has && ok(real.GetValueType(value, &kind))
               ? kind
               : 0;
}

static Name device_of(void *value) {
    void *memory;
    Name name;
    int type;
    if (!ok(real.GetTensorMemoryInfo(value, &memory))) return "other";
    real.MemoryInfoGetDeviceType(memory, &type);
    if (!ok(real.MemoryInfoGetName(memory, &name))) return "other";
    return !type || strstr(name, "Pinned") ? "cpu" : !strcmp(name, "Cuda") ? "cuda" : "other";
}

Operand operand_of(Name name, void *value) {
    Operand operand = {.name = name, .value = value};
    Tensor tensor = {.count = 1};
    void *info;
    if (kind_of(value) != TENSOR || !ok(real.GetTensorTypeAndShape(value, &info))) return operand;
    bool is_known = ok(real.GetTensorElementType(info, &tensor.type)) &&
                    ok(real.GetDimensionsCount(info, &tensor.rank)) && tensor.rank <= MOST_AXES &&
                    ok(real.GetDimensions(info, tensor.shape, tensor.rank)) &&
                    (size_t)tensor.type < LENGTH(TYPES);
    real.ReleaseTensorTypeAndShapeInfo(info);
    if (!is_known || !ok(real.GetTensorMutableData(value, &tensor.data))) return operand;
    for (size_t axis = 0; axis < tensor.rank; axis++) tensor.count *= tensor.shape[axis];
    tensor.size = (tensor.count * TYPES[tensor.type].bits + 7) / 8;
    tensor.device = device_of(value);
    operand.tensor = tensor;
    return operand;
}

// Memory that a device has copied may have been freed. The kernel reads it without a crash.
static bool copy_if_mapped(void *into, void *from, size_t size) {
    for (size_t done = 0; done < size;) {
        struct iovec ours = {(char *)into + done, size - done};
        struct iovec theirs = {(char *)from + done, size - done};
        ssize_t copied = process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0);
        if (copied < 0 && errno != EFAULT) return memcpy(into, from, size);  // a sandbox refuses it
        if (copied <= 0) return false;
        done += copied;
    }
    return true;
}

// The bytes of a tensor of numbers, into an empty text.
bool fetch(Text *into, const Operand *operand) {
    const Tensor *tensor = &operand->tensor;
    char *place = tensor->type && tensor->type != STRING ? text_grow(into, tensor->size) : NULL;
    if (!place || !tensor->size) return place;
    if (!strcmp(tensor->device, "cuda")) return copy_from_cuda(place, tensor->data, tensor->size);
    if (strcmp(tensor->device, "cpu")) return false;
    if (operand->value) return memcpy(place, tensor->data, tensor->size);
    if (copy_if_mapped(place, tensor->data, tensor->size)) return true;
    return operand->as_bound.size && memcpy(place, operand->as_bound.data, tensor->size);
}

static void add_head(Text *json, const Tensor *tensor) {
    add(json, "{\"dtype\":\"%s\",\"shape\":[", TYPES[tensor->type].name);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        add(json, "%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
    add(json, "]");
}

// Elements of under a byte get one each.
void put_tensor(Values *values, const Tensor *tensor, const Text *bytes) {
    size_t bits = TYPES[tensor->type].bits;
    add_head(&values->manifest, tensor);
    add(&values->manifest, ",\"offset\":%zu}", values->bytes.size);
    if (bits >= 8) return add_bytes(&values->bytes, bytes->data, bytes->size);
    char *place = text_grow(&values->bytes, tensor->count);
    for (size_t i = 0; place && i < tensor->count; i++)
        place[i] = (unsigned char)bytes->data[i * bits / 8] >> i * bits % 8 & ((1 << bits) - 1);
}

// Of a tensor of strings, or of a map's keys.
static bool add_elements(Text *json, const Operand *operand) {
    const Tensor *tensor = &operand->tensor;
    if (tensor->type != INT64 && (tensor->type != STRING || !operand->value)) return false;
    add(json, "[");
    for (size_t i = 0, size; i < tensor->count; i++) {
        TEXT(string);
        add_comma(json);
        if (tensor->type == INT64) {
            add(json, "%lld", (long long)((int64_t *)tensor->data)[i]);
            continue;
        }
        if (!ok(real.GetStringTensorElementLength(operand->value, i, &size)) ||
            !text_grow(&string, size) ||
            !ok(real.GetStringTensorElement(operand->value, size, i, string.data)))
            return false;
        add_quoted(json, string.data, size);
    }
    add(json, "]");
    return true;
}

static bool put_value(Values *values, const Operand *operand);

// An item of a sequence; or the keys (0) or values (1) of a map.
static bool put_part(Values *values, void *whole, int index, bool as_keys) {
    void *allocator, *part;
    if (!ok(real.GetAllocatorWithDefaultOptions(&allocator))) return false;
    if (!ok(real.GetValue(whole, index, allocator, &part))) return false;
    Operand operand = operand_of("", part);
    add_comma(&values->manifest);
    bool is_put = as_keys ? add_elements(&values->manifest, &operand) : put_value(values, &operand);
    real.ReleaseValue(part);
    return is_put;
}

static bool put_value(Values *values, const Operand *operand) {
    TEXT(bytes);
    Text *json = &values->manifest;
    int kind = operand->tensor.type ? TENSOR : kind_of(operand->value);
    size_t count = 0;
    bool is_put = true;
    if (!kind) {
        add(json, "null");
        return true;
    }
    if (kind == SEQUENCE) {
        add(json, "{\"items\":[");
        is_put = ok(real.GetValueCount(operand->value, &count));
        for (size_t i = 0; is_put && i < count; i++)
            is_put = put_part(values, operand->value, i, false);
        add(json, "]");
    } else if (kind == MAP) {
        add(json, "{\"keys\":");
        is_put = put_part(values, operand->value, 0, true);
        add(json, ",\"values\":");
        is_put = is_put && put_part(values, operand->value, 1, false);
    } else if (operand->tensor.type == STRING) {
        add_head(json, &operand->tensor);
        add(json, ",\"strings\":");
        is_put = add_elements(json, operand);
    } else {
        if ((is_put = fetch(&bytes, operand))) put_tensor(values, &operand->tensor, &bytes);
        return is_put;
    }
    add(json, "}");
    return is_put;
}

bool put(Values *values, const Operand *operand) {
    add_key(&values->manifest, operand->name);
    if (put_value(values, operand)) return true;
    problem("'%s' is of a kind, or on a device, that cannot be read", operand->name);
    return false;
}

// The whole file.
const Text *finished(Values *values) {
    uint64_t size = values->manifest.size + 2;
    add(&values->bytes, "{%s}", str(&values->manifest));
    add_bytes(&values->bytes, &size, sizeof size);
    values->bytes.broken |= values->manifest.broken;
    return &values->bytes;
}

void values_free(Values *values) {
    text_free(&values->bytes);
    text_free(&values->manifest);
}
