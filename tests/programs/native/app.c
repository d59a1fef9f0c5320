// A program on the C API. Its first argument says what it does with model.onnx, which takes 16
// floats a row. Built with -DDLOPEN, it opens the runtime that ORT_LIBRARY names, as C# and Java do.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(word) (!strcmp(mode, word))
#define OK(call) check(api->call)

static const OrtApi *api;
static OrtSession *session;
static OrtMemoryInfo *cpu;
static const char *X = "x", *Y = "y";

static void check(OrtStatus *status) {
    if (status) fprintf(stderr, "%s\n", api->GetErrorMessage(status)), exit(9);
}

static void tolerate(OrtStatus *status) {
    printf("%s\n", status ? "refused" : "accepted");
    api->ReleaseStatus(status);
}

static void fill(float *data, int rows, int seed) {
    for (int i = 0; i < 16 * rows; i++) data[i] = sinf(i * 1.7f + seed);
}

static OrtValue *tensor(OrtMemoryInfo *where, float *data, int rows, int width) {
    int64_t shape[] = {rows, width};
    OrtValue *value;
    OK(CreateTensorWithDataAsOrtValue(where, data, 64 * rows, shape, 2, 1, &value));
    return value;
}

static float run(int seed, int rows, OrtRunOptions *options) {
    float *data = malloc(64 * rows), *got, first;
    fill(data, rows, seed);
    OrtValue *x = tensor(cpu, data, rows, 16), *y = NULL;
    OK(Run(session, options, &X, (const OrtValue **)&x, 1, &Y, 1, &y));
    OK(GetTensorMutableData(y, (void **)&got));
    first = *got;
    api->ReleaseValue(x), api->ReleaseValue(y), free(data);
    return first;
}

static void bound(int calls, int refills, int in_place) {
    float data[256], out[256];
    OrtIoBinding *binding;
    OK(CreateIoBinding(session, &binding));
    for (int seed = 0; seed < calls; seed++) {
        fill(data, 16, seed);
        OrtValue *x = tensor(cpu, data, 16, 16), *y = tensor(cpu, in_place ? data : out, 16, 16);
        OK(BindInput(binding, X, x));
        OK(BindOutput(binding, Y, y));
        api->ReleaseValue(x), api->ReleaseValue(y);
        if (refills) fill(data, 16, seed + 50);
        OK(RunWithBinding(session, NULL, binding));
        if (seed % 2) api->ClearBoundInputs(binding);
    }
    api->ReleaseIoBinding(binding);
}

// With its values on the GPU. The output is first left to the runtime, and then a buffer of its own.
static void on_the_gpu(void) {
    int (*copy)(void *, const void *, size_t);
    copy = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyHtoD_v2");
    OrtMemoryInfo *gpu;
    OrtAllocator *allocator;
    OrtIoBinding *binding;
    float data[256], *in, *out;
    OK(CreateMemoryInfo("Cuda", OrtArenaAllocator, 0, OrtMemTypeDefault, &gpu));
    OK(CreateAllocator(session, gpu, &allocator));
    OK(AllocatorAlloc(allocator, sizeof data, (void **)&in));
    OK(AllocatorAlloc(allocator, sizeof data, (void **)&out));
    OK(CreateIoBinding(session, &binding));
    OK(BindInput(binding, X, tensor(gpu, in, 16, 16)));
    OK(BindOutputToDevice(binding, Y, gpu));
    for (int seed = 0; seed < 3; seed++) {
        fill(data, 16, seed);
        if (copy(in, data, sizeof data)) exit(7);
        if (seed) OK(BindOutput(binding, Y, tensor(gpu, out, 16, 16)));
        OK(RunWithBinding(session, NULL, binding));
    }
    fflush(stdout), _exit(0);
}

static void done(void *signal, OrtValue **outputs, size_t count, OrtStatus *status) {
    check(status);
    sem_post(signal);
}

static void later(void) {
    float data[32];
    sem_t signal;
    fill(data, 2, 7);
    OrtValue *x = tensor(cpu, data, 2, 16), *y = NULL;
    sem_init(&signal, 0, 0);
    OK(RunAsync(session, NULL, &X, (const OrtValue **)&x, 1, &Y, 1, &y, done, &signal));
    sem_wait(&signal);
    api->ReleaseValue(x), api->ReleaseValue(y);
}

static void *busy(void *number) {
    for (int i = 0; i < 100; i++) run(i + 100 * (long)number, 1 + i % 5, NULL);
    bound(20, 0, 0);
    return NULL;
}

static void failing(OrtMemoryInfo *where, int width) {
    float data[32];
    fill(data, 2, 3);
    OrtValue *x = tensor(where, data, 2, width), *y = NULL;
    tolerate(api->Run(session, NULL, &X, (const OrtValue **)&x, 1, &Y, 1, &y));
    api->ReleaseValue(x), api->ReleaseValue(y);
}

static char *content(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    char *bytes = malloc(1 << 20);
    *size = fread(bytes, 1, 1 << 20, file);
    fclose(file);
    return bytes;
}

int main(int count, char **arguments) {
    const char *mode = arguments[1];
#ifdef DLOPEN
    void *library = dlopen(getenv("ORT_LIBRARY"), RTLD_NOW | RTLD_LOCAL);
    if (dlsym(RTLD_DEFAULT, "OrtGetApiBase") || !dlerror()) return 8;
    if (dlsym(library, "OrtNothing") || dlsym(RTLD_NEXT, "puts") != (void *)puts) return 8;
    const OrtApiBase *base = ((const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase"))();
#else
    void *library = RTLD_DEFAULT;
    const OrtApiBase *base = OrtGetApiBase();
#endif
    OrtEnv *environment;
    OrtSessionOptions *first, *options;
    OrtValue *weight = NULL;
    float given[256];
    size_t size, data_size;
    char *bytes = content("model.onnx", &size), *data = NULL;
    api = base->GetApi(16);
    OK(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "app", &environment));
    OK(CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu));
    OK(CreateSessionOptions(&first));
    OK(SetIntraOpNumThreads(first, IS("ways") || IS("async") ? 2 : 1));
    OK(SetSessionGraphOptimizationLevel(first, IS("ways") ? ORT_ENABLE_BASIC : ORT_ENABLE_ALL));
    if (IS("ways")) OK(AddSessionConfigEntry(first, "session.set_denormal_as_zero", "1"));
    OK(CloneSessionOptions(first, &options));
    api->ReleaseSessionOptions(first);

    if (IS("cuda") || IS("gpu")) {
        OrtCUDAProviderOptions cuda = {.gpu_mem_limit = SIZE_MAX};
        tolerate(api->SessionOptionsAppendExecutionProvider_CUDA(options, &cuda));
    }
    if (IS("tensorrt")) {
        const char *keys[] = {"trt_fp16_enable", "use_tf32"}, *values[] = {"1", "0"};
        OrtTensorRTProviderOptionsV2 *tensorrt;
        OrtCUDAProviderOptionsV2 *cuda;
        OK(CreateTensorRTProviderOptions(&tensorrt));
        OK(UpdateTensorRTProviderOptions(tensorrt, keys, values, 1));
        OK(SessionOptionsAppendExecutionProvider_TensorRT_V2(options, tensorrt));
        OK(CreateCUDAProviderOptions(&cuda));
        OK(UpdateCUDAProviderOptions(cuda, keys + 1, values + 1, 1));
        OK(SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda));
    }
    if (IS("device by number")) {
        const OrtEpDevice *const *devices;
        OK(GetEpDevices(environment, &devices, &size));
        OK(SessionOptionsAppendExecutionProvider_V2(options, environment, devices, 1, NULL, NULL, 0));
    }
    if (IS("outside")) {
        OrtStatus *(*append)(OrtSessionOptions *, int);
        append = dlsym(library, "OrtSessionOptionsAppendExecutionProvider_CPU");
        check(append(options, 1));
    }
    if (IS("npu")) OK(SessionOptionsSetEpSelectionPolicy(options, 2));
    if (IS("weights")) {
        fill(given, 16, 5);
        OK(AddInitializer(options, "first", weight = tensor(cpu, given, 16, 16)));
    }
    if (IS("files")) {
        const char *name = "w";
        data = content("other/w", &data_size);
        OK(AddExternalInitializersFromFilesInMemory(options, &name, &data, &data_size, 1));
    }
    if (IS("folder")) {
        const char *key = "session.model_external_initializers_file_folder_path";
        OK(AddSessionConfigEntry(options, key, data = realpath("other", NULL)));
    }
    if (IS("ways") || IS("folder"))
        OK(CreateSessionFromArray(environment, bytes, size, options, &session));
    else
        OK(CreateSession(environment, "model.onnx", options, &session));
    api->ReleaseSessionOptions(options);

    if (IS("ways")) {
        OrtRunOptions *each;
        OK(CreateRunOptions(&each));
        for (int i = 0; i < 3; i++)
            OK(AddRunConfigEntry(each, "memory.enable_memory_arena_shrinkage", i ? "" : "cpu:0"));
        printf("%a\n", run(0, 2, each));
        api->ReleaseRunOptions(each);
        bound(2, 0, 0);
        failing(cpu, 15);
        later();
    } else if (IS("threads")) {
        pthread_t threads[4];
        for (long i = 0; i < 4; i++) pthread_create(&threads[i], NULL, busy, (void *)i);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    } else if (IS("many")) {
        for (int n = 1; n <= 500; n++) run(n, n == 77 ? 3 : n == 300 ? 50000 : 2, NULL);
    } else if (IS("device")) {
        OrtMemoryInfo *gpu;
        OK(CreateMemoryInfo("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault, &gpu));
        dlopen("./libcuda.so.1", RTLD_NOW);
        failing(gpu, 15);
    } else if (IS("gpu")) {
        run(0, 2, NULL);
        on_the_gpu();
    } else if (IS("refills") || IS("overlap")) {
        bound(2, IS("refills"), IS("overlap"));
    } else {
        printf("%a\n", run(0, 2, NULL));
    }
    fflush(stdout);
    if (IS("forks") && !fork()) run(1, 2, NULL), _exit(0);
    if (IS("forks")) wait(NULL), unlink("model.onnx");
    if (IS("killed")) raise(SIGKILL);
    if (IS("daemon") && !fork()) {
        setsid();
        for (char **variable = environ; *variable; variable++) memset(*variable, 0, strlen(*variable));
        for (int file = 0; file < 100; file++) close(file);
        sleep(60), _exit(0);
    }
    api->ReleaseSession(session), api->ReleaseValue(weight);
    api->ReleaseMemoryInfo(cpu), api->ReleaseEnv(environment);
    free(bytes), free(data);
    fprintf(stderr, "the end\n");
    return count > 2 ? atoi(arguments[2]) : 0;
}
