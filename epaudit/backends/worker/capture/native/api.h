// The part of ONNX Runtime's C API that the capture needs, so that it builds without the headers.
//
// The API is one table of functions, which only ever grows. The tests hold each position, and each
// field below, to the real header.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef void *Status;  // NULL, or an error that its receiver must release
typedef const char *Name;
typedef const char *const *Names;
typedef void (*Callback)(void *data, void **outputs, size_t count, Status status);

enum { OLDEST = 16 };  // as in 1.16
enum { TENSOR = 1, SEQUENCE = 2, MAP = 3 };
enum { INT64 = 7, STRING = 8 };

typedef struct {
    void **(*GetApi)(uint32_t release);
    Name (*GetVersionString)(void);
} ApiBase;

// How the older structures of providers' options begin.
typedef struct {
    int device_id, cudnn_conv_algo_search;
} CUDAProviderOptions;

typedef struct {
    int device_id, has_user_compute_stream;
    void *user_compute_stream;
    int trt_max_partition_iterations, trt_min_subgraph_size;
    size_t trt_max_workspace_size;
    int trt_fp16_enable, trt_int8_enable;
    Name trt_int8_calibration_table_name;
    int trt_int8_use_native_calibration_table, trt_dla_enable, trt_dla_core, trt_dump_subgraphs;
    int trt_engine_cache_enable;
    Name trt_engine_cache_path;
} TensorRTProviderOptions;

typedef struct {
    int device_id, migraphx_fp16_enable;
} MIGraphXProviderOptions;

typedef struct {
    Name device_type;
} OpenVINOProviderOptions;

// Each function's position, the release that brought it (16 for all older), and its signature.
#define FUNCTIONS(F) \
    F(2, 16, Name, GetErrorMessage, Status) \
    F(7, 16, Status, CreateSession, void *, Name, void *, void **) \
    F(8, 16, Status, CreateSessionFromArray, void *, const void *, size_t, void *, void **) \
    F(9, 16, Status, Run, void *, void *, Names, void **, size_t, Names, size_t, void **) \
    F(12, 16, Status, CloneSessionOptions, void *, void **) \
    F(13, 16, Status, SetSessionExecutionMode, void *, int) \
    F(16, 16, Status, EnableMemPattern, void *) \
    F(17, 16, Status, DisableMemPattern, void *) \
    F(18, 16, Status, EnableCpuMemArena, void *) \
    F(19, 16, Status, DisableCpuMemArena, void *) \
    F(23, 16, Status, SetSessionGraphOptimizationLevel, void *, int) \
    F(24, 16, Status, SetIntraOpNumThreads, void *, int) \
    F(25, 16, Status, SetInterOpNumThreads, void *, int) \
    F(29, 16, Status, RegisterCustomOpsLibrary, void *, Name, void **) \
    F(30, 16, Status, SessionGetInputCount, void *, size_t *) \
    F(51, 16, Status, GetTensorMutableData, void *, void **) \
    F(60, 16, Status, GetTensorElementType, void *, int *) \
    F(61, 16, Status, GetDimensionsCount, void *, size_t *) \
    F(62, 16, Status, GetDimensions, void *, int64_t *, size_t) \
    F(65, 16, Status, GetTensorTypeAndShape, void *, void **) \
    F(67, 16, Status, GetValueType, void *, int *) \
    F(71, 16, Status, MemoryInfoGetName, void *, Name *) \
    F(76, 16, Status, AllocatorFree, void *, void *) \
    F(78, 16, Status, GetAllocatorWithDefaultOptions, void **) \
    F(80, 16, Status, GetValue, void *, int, void *, void **) \
    F(81, 16, Status, GetValueCount, void *, size_t *) \
    F(93, 16, void, ReleaseStatus, Status) \
    F(95, 16, void, ReleaseSession, void *) \
    F(96, 16, void, ReleaseValue, void *) \
    F(97, 16, void, ReleaseRunOptions, void *) \
    F(99, 16, void, ReleaseTensorTypeAndShapeInfo, void *) \
    F(100, 16, void, ReleaseSessionOptions, void *) \
    F(124, 16, Status, AddFreeDimensionOverrideByName, void *, Name, int64_t) \
    F(127, 16, Status, GetStringTensorElementLength, void *, size_t, size_t *) \
    F(128, 16, Status, GetStringTensorElement, void *, size_t, size_t, void *) \
    F(130, 16, Status, AddSessionConfigEntry, void *, Name, Name) \
    F(133, 16, Status, RunWithBinding, void *, void *, void *) \
    F(134, 16, Status, CreateIoBinding, void *, void **) \
    F(135, 16, void, ReleaseIoBinding, void *) \
    F(136, 16, Status, BindInput, void *, Name, void *) \
    F(139, 16, Status, GetBoundOutputNames, void *, void *, char **, size_t **, size_t *) \
    F(140, 16, Status, GetBoundOutputValues, void *, void *, void ***, size_t *) \
    F(141, 16, void, ClearBoundInputs, void *) \
    F(150, 16, Status, AddInitializer, void *, Name, void *) \
    F(152, 16, Status, SessionOptionsAppendExecutionProvider_CUDA, void *, CUDAProviderOptions *) \
    F(153, 16, Status, SessionOptionsAppendExecutionProvider_ROCM, void *, void *) \
    F(154, 16, Status, SessionOptionsAppendExecutionProvider_OpenVINO, void *, \
      OpenVINOProviderOptions *) \
    F(159, 16, Status, SessionOptionsAppendExecutionProvider_TensorRT, void *, \
      TensorRTProviderOptions *) \
    F(165, 16, Status, AddRunConfigEntry, void *, Name, Name) \
    F(168, 16, Status, CreateSessionWithPrepackedWeightsContainer, void *, Name, void *, void *, \
      void **) \
    F(169, 16, Status, CreateSessionFromArrayWithPrepackedWeightsContainer, void *, const void *, \
      size_t, void *, void *, void **) \
    F(170, 16, Status, SessionOptionsAppendExecutionProvider_TensorRT_V2, void *, void *) \
    F(171, 16, Status, CreateTensorRTProviderOptions, void **) \
    F(172, 16, Status, UpdateTensorRTProviderOptions, void *, Names, Names, size_t) \
    F(173, 16, Status, GetTensorRTProviderOptionsAsString, void *, void *, char **) \
    F(174, 16, void, ReleaseTensorRTProviderOptions, void *) \
    F(192, 16, Status, HasValue, void *, int *) \
    F(194, 16, Status, GetTensorMemoryInfo, void *, void **) \
    F(203, 16, Status, SynchronizeBoundOutputs, void *) \
    F(204, 16, Status, SessionOptionsAppendExecutionProvider_CUDA_V2, void *, void *) \
    F(205, 16, Status, CreateCUDAProviderOptions, void **) \
    F(206, 16, Status, UpdateCUDAProviderOptions, void *, Names, Names, size_t) \
    F(207, 16, Status, GetCUDAProviderOptionsAsString, void *, void *, char **) \
    F(208, 16, void, ReleaseCUDAProviderOptions, void *) \
    F(209, 16, Status, SessionOptionsAppendExecutionProvider_MIGraphX, void *, \
      MIGraphXProviderOptions *) \
    F(210, 16, Status, AddExternalInitializers, void *, Names, void **, size_t) \
    F(216, 16, Status, SessionOptionsAppendExecutionProvider, void *, Name, Names, Names, size_t) \
    F(220, 16, Status, SessionOptionsAppendExecutionProvider_CANN, void *, void *) \
    F(225, 16, void, MemoryInfoGetDeviceType, void *, int *) \
    F(228, 16, Status, RegisterCustomOpsLibrary_V2, void *, Name) \
    F(239, 16, Status, SessionOptionsAppendExecutionProvider_Dnnl, void *, void *) \
    F(260, 16, Status, RunAsync, void *, void *, Names, void **, size_t, Names, size_t, void **, \
      Callback, void *) \
    F(273, 17, Status, SetDeterministicCompute, void *, bool) \
    F(275, 17, Status, SessionOptionsAppendExecutionProvider_OpenVINO_V2, void *, Names, Names, \
      size_t) \
    F(276, 18, Status, SessionOptionsAppendExecutionProvider_VitisAI, void *, Names, Names, \
      size_t) \
    F(279, 18, Status, AddExternalInitializersFromFilesInMemory, void *, Names, Names, \
      const size_t *, size_t) \
    F(283, 20, Status, RunOptionsAddActiveLoraAdapter, void *, void *) \
    F(298, 22, void, GetKeyValuePairs, void *, Names *, Names *, size_t *) \
    F(303, 22, Status, GetEpDevices, void *, void ***, size_t *) \
    F(304, 22, Status, SessionOptionsAppendExecutionProvider_V2, void *, void *, void **, size_t, \
      Names, Names, size_t) \
    F(305, 22, Status, SessionOptionsSetEpSelectionPolicy, void *, int) \
    F(306, 22, Status, SessionOptionsSetEpSelectionPolicyDelegate, void *, void *, void *) \
    F(307, 22, int, HardwareDevice_Type, void *) \
    F(312, 22, Name, EpDevice_EpName, void *) \
    F(314, 22, void *, EpDevice_EpMetadata, void *) \
    F(315, 22, void *, EpDevice_EpOptions, void *) \
    F(316, 22, void *, EpDevice_Device, void *) \
    F(382, 23, Status, SessionGetEpDeviceForInputs, void *, void **, size_t)

// The runtime's own functions, as they were before any was wrapped. NULL where it is too old.
#define FIELD(position, since, Result, name, ...) Result (*name)(__VA_ARGS__);
typedef struct {
    FUNCTIONS(FIELD)
} Functions;

#define POSITION(position, since, Result, name, ...) AT_##name = position,
enum { FUNCTIONS(POSITION) };
