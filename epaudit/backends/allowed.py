"""The settings and packages that a file may ask for. What is not listed here, it may not.

None of them writes a file, loads a library, or is an address in memory.
"""

import json
import re
from collections.abc import Mapping

_WORD = r"[\w+,;:.=()\[\] -]*"  # never a path of two parts
_NAMES = r"[^\0]*"  # of a model's nodes, inputs or dimensions
_THREADS = r"\d{1,4}"


def _each(keys: str, value: str = _WORD) -> dict[str, str]:
    return dict.fromkeys(keys.split(), value)


# Each key is a pattern, and so is its value.
_SESSION = {
    **_each(
        r"""graph_optimization_level execution_mode execution_order enable_cpu_mem_arena
        enable_mem_pattern enable_mem_reuse use_deterministic_compute use_per_session_threads
        log_(severity|verbosity)_level logid disabled_optimizers
        optimization\.(enable_gelu_approximation|enable_cast_chain_elimination)
        optimization\.(disable_specified_optimizers|constant_folding_max_output_size_in_bytes)
        mlas\.(enable_gemm_fastmath_arm64_bfloat16|disable_kleidiai|use_lut_gemm|qnbit\.force_fp32)
        session\.(disable_prepacking|set_denormal_as_zero|dynamic_block_base|force_spinning_stop)
        session\.(disable_quant_qdq|disable_double_qdq_remover|disable_qdq_constant_folding)
        session\.(enable_quant_qdq_cleanup|qdqisint8allowed|x64quantprecision|gqa_value_layout)
        session\.(qdq_matmulnbits_(accuracy_level|block_size)|enable_dq_matmulnbits_fusion)
        session\.(disable_cpu_ep_fallback|disable_aot_function_inlining|load_model_format)
        session\.(strict_shape_type_inference|allow_released_opsets_only|use_env_allocators)
        session\.(use_device_allocator_for_initializers|graph_optimizations_loop_level)
        session\.use_ort_model_bytes_(directly|for_initializers) session\.layer_assignment_settings
        session\.in(tra|ter)_op\.(allow_spinning|spin_duration_us|spin_backoff_max)
        session\.intra_op_thread_affinities run\.memory\.enable_memory_arena_shrinkage
        run\.qnn\.(htp_perf_mode(_post_run)?|rpc_control_latency)"""
    ),
    **_each("in(tra|ter)_op_num_threads", _THREADS),
    **_each(r"free_dimension_overrides session\.name_based_layer_assignment", _NAMES),
}
_OPTIONS = {
    **_each(
        r"""cpu\.\w+ [\w-]+\.(device_id|ep_device)
        cuda\.(use_tf32|gpu_mem_limit|arena_extend_strategy|do_copy_in_default_stream|prefer_nhwc)
        cuda\.cudnn_conv(_algo_search|_use_max_workspace|1d_pad_to_nc1d) cuda\.fuse_conv_bias
        cuda\.(enable_cuda_graph|enable_skip_layer_norm_strict_mode|use_ep_level_unified_stream)
        cuda\.(sdpa_kernel|tunable_op_(enable|tuning_enable|max_tuning_duration_ms))
        tensorrt\.trt_(fp16|bf16|int8|dla|sparsity|cuda_graph|build_heuristics)_enable
        tensorrt\.trt_(max_partition_iterations|min_subgraph_size|max_workspace_size|dla_core)
        tensorrt\.trt_(layer_norm_fp32_fallback|builder_optimization_level|auxiliary_streams)
        tensorrt\.trt_(tactic_sources|op_types_to_exclude|preview_features|engine_hw_compatible)
        tensorrt\.trt_(force_sequential_engine_build|context_memory_sharing_enable)
        tensorrt\.trt_detailed_build_log tensorrt-rtx\.(enable_cuda_graph|nv_op_types_to_exclude)
        tensorrt-rtx\.nv_(max_workspace_size|max_shared_mem_size|detailed_build_log)
        tensorrt-native\.(builderOptimizationLevel|maxAuxStreams|maxTactics|avgTiming|device|fp8)
        tensorrt-native\.(workspace|memPoolSize|tacticSources|preview|sparsity|stronglyTyped|refit)
        tensorrt-native\.(hardwareCompatibilityLevel|precisionConstraints|heuristic|directIO)
        tensorrt-native\.noBuilderCache
        openvino\.(precision|num_streams|model_priority|enable_opencl_throttling|enable_causallm)
        openvino\.(enable_qdq_optimizer|disable_dynamic_shapes)
        webgpu\.(preferredLayout|enableGraphCapture|validationMode|powerPreference|deviceId)
        webgpu\.(storage|uniform|queryResolve|default)BufferCacheMode
        dml\.(disable_metacommands|performance_preference|device_filter|enable_graph_capture)
        coreml\.(ModelFormat|MLComputeUnits|RequireStaticInputShapes|EnableOnSubgraphs)
        coreml\.(SpecializationStrategy|AllowLowPrecisionAccumulationOnGPU)
        qnn\.(enable_htp_fp16_precision|htp_performance_mode|htp_arch|soc_model|vtcm_mb)
        qnn\.(htp_graph_finalization_optimization_mode|offload_graph_io_quantization)
        qnn\.(qnn_context_priority|rpc_control_latency)
        migraphx\.migraphx_((fp16|bf16|fp8|int8)_enable|exhaustive_tune|mem_limit)"""
    ),
    **_each(r"openvino\.num_of_threads xnnpack\.intra_op_num_threads", _THREADS),
    **_each(
        r"""tensorrt(\.trt|-rtx\.nv)_profile_(min|opt|max)_shapes openvino\.(reshape_input|layout)
        tensorrt-native\.((min|opt|max)Shapes|shapes|layerPrecisions|layerOutputTypes)
        webgpu\.forceCpuNodeNames""",
        _NAMES,
    ),
    r"openvino\.device_type": r"((AUTO|HETERO|MULTI):?)?([CGN]PU(\.\d+|_FP\d\d)?,?)*",
    r"qnn\.backend_type": "cpu|gpu|htp",
}
_OPENVINO_PROPERTY = re.compile(
    "INFERENCE_(PRECISION_HINT|NUM_THREADS)|(PERFORMANCE|EXECUTION_MODE)_HINT|NUM_STREAMS"
    "|ENABLE_(CPU_PINNING|HYPER_THREADING)|DYNAMIC_QUANTIZATION_GROUP_SIZE|KV_CACHE_PRECISION"
)
_VERSIONS = r"(([<>=!~]=|[<>])\d+(\.\d+)*(\.\*|\.post\d+)?,?)*"
_REQUIREMENT = re.compile(
    r"onnxruntime(-gpu(\[(cuda|cudnn)(,(cuda|cudnn))?\])?|-openvino|-directml|-qnn"
    rf"|-ep-(webgpu|openvino|nv-tensorrt-rtx-cu1[23]))?{_VERSIONS}"
    r"|numpy<2"  # which epaudit adds by itself to the releases that need it
)
_WRITES = re.compile(
    r"optimized_model|profiling|ep[._]context_|_to_file$|state_file$|\.debug_|dump|_cache"
    r"|[Cc]ache_?[Dd]ir"
)
_NAMESPACES = ("session.", "optimization.", "mlas.", "ep.", "run.memory.", "run.qnn.", "run.nv.")


def allows_session(key: str, value: str) -> bool:
    """As -S takes them."""
    return _is_listed(_SESSION, key, value)


def allows_option(key: str, value: str) -> bool:
    """As -O takes them."""
    if key != "openvino.load_config":
        return _is_listed(_OPTIONS, key, value)
    try:
        return all(
            re.fullmatch("[CGN]PU", device) and all(map(_OPENVINO_PROPERTY.fullmatch, properties))
            for device, properties in json.loads(value).items()
        )
    except (ValueError, TypeError, AttributeError, RecursionError):  # a path, for one
        return False


def allows_requirement(text: str) -> bool:
    """Whether it is a release of one of ONNX Runtime's own packages."""
    return bool(_REQUIREMENT.fullmatch(text))


def writes(key: str) -> bool:
    """Whether a session setting or a provider option is known to have the runtime write files."""
    return bool(_WRITES.search(key)) and not is_foreign(key)


def is_foreign(key: str) -> bool:
    """Whether a session's key is a config entry that no release of the runtime can know."""
    return "." in key and not key.startswith(_NAMESPACES)


def _is_listed(table: dict[str, str], key: str, value: str) -> bool:
    return any(re.fullmatch(k, key) and re.fullmatch(v, value) for k, v in table.items())


def replayed(settings: Mapping[str, str]) -> dict[str, str]:
    """Of a captured session's settings or provider options, those that may be made again.

    Its user has just run that program, so the replay may load what it did. It writes nothing, and
    cannot use an address in the program's memory.
    """
    return {
        key: re.sub(r'("CACHE_DIR"\s*:\s*)"[^"]*"', r'\1""', value)
        for key, value in settings.items()
        if not writes(key) and not re.search("user_compute_stream|gpu_external", key)
    }


def written_by(key: str, value: str) -> list[str]:
    """The paths that a setting has the runtime write to."""
    return [value] if writes(key) else re.findall(r'"CACHE_DIR"\s*:\s*"([^"]*)"', value)
