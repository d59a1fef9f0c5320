"""What each provider needs: one entry each. One without an entry runs with its defaults."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from epaudit.backends.environments import is_runtime_package
from epaudit.backends.ort.releases import Release, release_of
from epaudit.backends.target import TF32, Traits, Variables
from epaudit.records import Precision, Runtime


class Installation(Struct, frozen=True):
    """What an environment says that it has. It proves nothing about what will start."""

    runtime: Runtime
    providers: tuple[str, ...]
    plugins: tuple[str, ...]
    folder: Path = Path()  # of the onnxruntime package
    lacks_ir: bool = False  # its OpenVINO writes a cache for the CPU, and cannot read it back

    @property
    def release(self) -> Release:
        return release_of(self.runtime.version)


def installation_of(hello: Mapping[str, Any]) -> Installation:
    """From a worker's first reply."""
    names = [name for name, v in hello["packages"].items() if is_runtime_package(name, v)]
    same = [name for name in names if hello["packages"][name] == hello["version"]]
    runtime = Runtime(
        python=hello["python"],
        package=same[0] if len(same) == 1 else hello["package"] or "onnxruntime",
        version=hello["version"],
        numpy=hello["numpy"],
        cuda_build=hello["cuda_build"],
        packages=hello["packages"],
    )
    offered = tuple(hello["providers"]), tuple(hello["plugins"])
    return Installation(runtime, *offered, Path(hello["folder"]), hello["lacks_ir"])


class Request(Struct, frozen=True):
    """What a provider's options are made from."""

    precision: Precision
    release: Release
    as_plugin: bool
    given: Mapping[str, str]  # the user's options, which are laid over the result
    cache: str = ""


class Provider(Struct, frozen=True, dict=True):
    """What epaudit knows about one execution provider. `Traits` explains the shared fields."""

    key: str
    name: str
    package: str = ""  # what to install to get it
    plugin: str = ""
    precisions: tuple[Precision, ...] = ("fp32",)
    converts: bool = False
    narrow_sums: bool = False
    hinted: tuple[Precision, ...] = ()  # only requests, so a run must show that they were met
    since: Mapping[Precision, Release] = {}  # that can be asked for it
    nvidia: bool = False
    libraries: tuple[str, ...] = ()
    behind: str = ""  # the provider that takes the nodes it leaves, before the CPU
    profiles: str = ""  # the option for shape profiles, with {} for min, opt and max
    cache_suffix: str = ""
    rejects_unknown: bool = False  # options; the others ignore them without a word
    options: Callable[[Request], dict[str, str]] = lambda request: {}
    variables: Callable[[Precision], Variables] = lambda precision: {}
    session: Mapping[str, str] = {}  # settings that it needs
    switches: tuple[tuple[str, str], ...] = ()  # options worth trying against a fault
    excludes_types: str = ""  # the option that keeps operator types off it
    excludes_names: str = ""  # and the one for single nodes
    compiles: bool = False

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            self.key,
            "" if self in _KNOWN else self.name,
            self.precisions,
            "nvidia" if self.nvidia else "any" if self.key in ("webgpu", "dml") else "",
            is_cpu=self is CPU,
            converts=self.converts,
            narrow_sums=self.narrow_sums,
            picks_kernels=bool(self.profiles),
            lacks_float64=bool(self.profiles),
            compiles=self.compiles,
            tunes=bool(self.profiles),
            cache_suffix=self.cache_suffix,
        )


def _tf32_variable(precision: Precision) -> Variables:
    # The variable beats every option, and is TensorRT's only switch. 0 is its only defined value.
    return {TF32: None if precision == "tf32" else "0"}


def _cuda(request: Request) -> dict[str, str]:
    if request.release < (1, 18):
        return {}
    return {"use_tf32": "1" if request.precision == "tf32" else "0"}


def _tensorrt(request: Request) -> dict[str, str]:
    # Booleans must be words. Any option at all also turns the ORT_TENSORRT_* variables off.
    options = {"trt_fp16_enable": str(request.precision == "fp16")}
    if request.precision == "bf16":
        options["trt_bf16_enable"] = "True"
    if request.cache:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": request.cache}
        options["trt_timing_cache_enable"] = "True"  # kept in the same folder
    return options


def openvino_device(given: Mapping[str, str]) -> str:
    return given.get("device_type", "CPU").split("_")[0]


def _openvino(request: Request) -> dict[str, str]:
    device = openvino_device(request.given)
    properties = {"INFERENCE_PRECISION_HINT": request.precision.replace("fp", "f")}
    if request.as_plugin:  # it reads only load_config, and its default is bf16 where there is any
        properties |= {"CACHE_DIR": request.cache} if request.cache else {}
        return {"load_config": json.dumps({device: properties})}
    options = {"device_type": "CPU_FP32" if request.release < (1, 18) else "CPU"}
    if request.release >= (1, 23):
        options["load_config"] = json.dumps({device: properties})
    elif request.release >= (1, 18):
        options["precision"] = "FP16" if request.precision == "fp16" else "FP32"
    return options | ({"cache_dir": request.cache} if request.cache else {})


def _migraphx(request: Request) -> dict[str, str]:
    on = "True" if request.release <= (1, 22) else "1"
    return {} if request.precision == "fp32" else {f"migraphx_{request.precision}_enable": on}


def _migraphx_variables(precision: Precision) -> Variables:
    # A cached program's name leaves out its precision.
    caches = "MODEL_CACHE_PATH", "LOAD_COMPILED_MODEL", "SAVE_COMPILED_MODEL"
    switches = (f"{kind}_ENABLE" for kind in ("FP16", "BF16", "FP8", "INT8"))
    return {f"ORT_MIGRAPHX_{name}": None for name in (*switches, *caches)}


CPU = Provider("cpu", "CPUExecutionProvider", precisions=("fp32", "fp16"), converts=True)
_KNOWN = (
    CPU,
    Provider(
        "cuda",
        "CUDAExecutionProvider",
        package="onnxruntime-gpu[cuda,cudnn]",
        precisions=("fp32", "tf32", "fp16"),
        converts=True,
        nvidia=True,
        libraries=("cuda",),
        rejects_unknown=True,
        options=_cuda,
        variables=_tf32_variable,
        switches=(
            ("cudnn_conv_algo_search", "HEURISTIC"),
            ("cudnn_conv_algo_search", "DEFAULT"),
            ("cudnn_conv_use_max_workspace", "0"),
            ("prefer_nhwc", "0"),
        ),
    ),
    Provider(
        "tensorrt",
        "TensorrtExecutionProvider",
        package="onnxruntime-gpu[cuda,cudnn]",
        precisions=("fp32", "tf32", "fp16", "bf16"),
        nvidia=True,
        libraries=("cuda", "tensorrt"),
        behind="cuda",
        since={"bf16": (1, 23)},
        compiles=True,
        profiles="trt_profile_{}_shapes",
        excludes_types="trt_op_types_to_exclude",
        cache_suffix=".engine",
        rejects_unknown=True,
        options=_tensorrt,
        variables=_tf32_variable,
        switches=(
            ("trt_layer_norm_fp32_fallback", "True"),
            ("trt_builder_optimization_level", "2"),
            ("trt_builder_optimization_level", "0"),
        ),
    ),
    Provider(
        "tensorrt-rtx",
        "NvTensorRTRTXExecutionProvider",
        package="onnxruntime-ep-nv-tensorrt-rtx-cu13",
        plugin="onnxruntime_ep_nv_tensorrt_rtx",
        precisions=("fp32", "tf32", "fp16"),
        converts=True,
        nvidia=True,
        compiles=True,
        profiles="nv_profile_{}_shapes",
        excludes_types="nv_op_types_to_exclude",
        rejects_unknown=True,
        variables=_tf32_variable,
    ),
    Provider(
        "openvino",
        "OpenVINOExecutionProvider",
        package="onnxruntime-openvino",
        plugin="onnxruntime_ep_openvino",
        precisions=("fp32", "fp16", "bf16"),
        hinted=("fp16", "bf16"),
        compiles=True,
        cache_suffix=".blob",
        rejects_unknown=True,
        options=_openvino,
    ),
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        package="onnxruntime-ep-webgpu",
        plugin="onnxruntime_ep_webgpu",
        precisions=("fp32", "fp16"),
        converts=True,
        narrow_sums=True,
        excludes_names="forceCpuNodeNames",
        switches=(("preferredLayout", "NCHW"),),
    ),
    Provider(
        "dml",
        "DmlExecutionProvider",
        package="onnxruntime-directml",
        precisions=("fp32", "fp16"),
        converts=True,
        session={"enable_mem_pattern": "0"},
        switches=(("disable_metacommands", "True"),),
    ),
    Provider(
        "coreml",
        "CoreMLExecutionProvider",
        compiles=True,
        precisions=("fp32", "fp16"),
        rejects_unknown=True,
        since={"fp32": (1, 21)},  # before that, ModelFormat is ignored
        # Its default format, NeuralNetwork, computes in fp16 on the GPU and the Neural Engine.
        options=lambda r: {"ModelFormat": "MLProgram"} if r.precision == "fp32" else {},
        switches=(("MLComputeUnits", "CPUOnly"),),
    ),
    Provider(
        "qnn",
        "QNNExecutionProvider",
        compiles=True,
        package="onnxruntime-qnn",
        plugin="onnxruntime_qnn",
        precisions=("fp16", "fp32"),
        hinted=("fp32",),  # from SDK 2.35, the NPU computes in fp16 whatever the option says
        options=lambda r: {"enable_htp_fp16_precision": str(int(r.precision == "fp16"))},
    ),
    Provider(
        "migraphx",
        "MIGraphXExecutionProvider",
        compiles=True,
        precisions=("fp32", "fp16", "bf16"),
        options=_migraphx,
        variables=_migraphx_variables,
    ),
    # It converts the float32 layers of CNNs and transformers, and has no option against that.
    Provider("vitisai", "VitisAIExecutionProvider", compiles=True, precisions=("bf16",)),
    Provider("xnnpack", "XnnpackExecutionProvider"),
)
_ALIASES = {"trt": "tensorrt", "directml": "dml", "ov": "openvino"}
RUNS_NO_NODES = {"AzureExecutionProvider"}  # it only calls remote endpoints


def _key(name: str) -> str:
    return re.sub(r"^onnxruntime_(ep_)?|executionprovider$|[-_]", "", name.lower())


def known_provider(name: str) -> Provider | None:
    key = _ALIASES.get(_key(name), _key(name))
    return next((p for p in _KNOWN if key in (_key(p.key), _key(p.name))), None)


@cache
def provider_named(name: str) -> Provider:
    """The table's entry, or one with the defaults. `name` may be a plugin's module."""
    plugin = name if name.startswith("onnxruntime_ep_") else ""
    return known_provider(name) or Provider(_key(name), name, plugin=plugin)


def known_keys() -> list[str]:
    """What -t takes on any machine."""
    return [provider.key for provider in _KNOWN]


def offered_providers(installed: Installation) -> list[Provider]:
    """In the table's order, and then those that it lacks."""
    names = (n for n in (*installed.providers, *installed.plugins) if n not in RUNS_NO_NODES)
    found = {provider.key: provider for provider in map(provider_named, names)}
    return [found[key] for key in dict.fromkeys([*known_keys(), *found]) if key in found]


def plugin_module(provider: Provider, installed: Installation) -> str:
    """Empty where the provider is built in, or absent."""
    if provider.name in installed.providers:
        return ""
    return next((name for name in installed.plugins if _key(name) == _key(provider.name)), "")
