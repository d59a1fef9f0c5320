"""Why a provider does not start, and the command that fixes it. Each rule is data.

Rules only put words to a failure that a real start has shown. None stops a start from being tried.
"""

import re
from collections.abc import Callable

from msgspec import Struct

from epaudit.backends import logs
from epaudit.backends.environments import is_runtime_package
from epaudit.backends.gpus import Graphics
from epaudit.backends.ort import providers, releases
from epaudit.backends.ort.providers import Provider
from epaudit.backends.run import Failure
from epaudit.base import replace
from epaudit.records import Diagnosis, Fingerprint, Runtime

SEE_THE_LOG = "run `epaudit env` in this environment for the provider's log"

Fields = dict[str, object] | None

_MISSING = re.compile(
    r"(lib[\w+-]+\.so[.\d]*): cannot open shared object"
    r"|depends on \"([\w.-]+\.dll)\" which is missing"
    r"|(?:Unable to load any of \{[^}]*?|dlopen failed for )(libcudnn\w*\.so[.\d]*)"
    r"|Unable to load library: ([\w-]+\.(?:dll|so[.\d]*))"
)
_CHANGES_RESULTS = re.compile(
    r"NVIDIA_TF32_OVERRIDE|ORT_(TENSORRT|MIGRAPHX)_\w+_ENABLE|ORT_DISABLE_\w*ATTENTION"
    r"|ORT_LOAD_CONFIG_FROM_MODEL|(ONEDNN|DNNL)_(DEFAULT_FPMATH_MODE|MAX_CPU_ISA)"
)


class Facts(Struct, frozen=True):
    machine: Fingerprint
    runtime: Runtime
    provider: Provider = providers.CPU
    failure: Failure | None = None  # of the start
    device: str = "0"

    @property
    def text(self) -> str:
        """All that the failed start said."""
        return f"{self.failure.message}\n{self.failure.log}" if self.failure else ""

    @property
    def capability(self) -> int | None:
        return Graphics(self.machine.gpus).capability(self.device)

    @property
    def cuda(self) -> int | None:
        """The major version that this build needs."""
        if self.runtime.cuda_build:
            return int(self.runtime.cuda_build.split(".")[0])
        needs = releases.needs_of(self.runtime.version)
        return needs.cuda if needs else None

    @property
    def missing(self) -> list[str]:
        return list(dict.fromkeys("".join(found) for found in _MISSING.findall(self.text)))

    def installed(self, prefix: str) -> dict[str, str]:
        return {n: v for n, v in self.runtime.packages.items() if re.match(prefix, n)}

    def gpu(self) -> dict[str, object]:
        return {"capability": f"{(self.capability or 0) / 10:.1f}"}


class Rule(Struct, frozen=True):
    name: str
    match: Callable[[Facts], Fields]  # the fields for `cause` and `fix`, or None
    cause: str
    fix: str
    evidence: str
    nvidia: bool = True  # whether it is about NVIDIA's providers only


def _two_packages(facts: Facts) -> Fields:
    names = [
        name
        for name, version in facts.runtime.packages.items()
        if is_runtime_package(name, version)
    ]
    keep = next((name for name in names if name != "onnxruntime"), "")
    return (
        {"names": " ".join(names), "both": " and ".join(names), "keep": keep} if names[1:] else None
    )


def _inherited(facts: Facts) -> Fields:
    found = {n: v for n, v in facts.machine.variables.items() if _CHANGES_RESULTS.fullmatch(n)}
    settings = ", ".join(f"{name}={value}" for name, value in found.items())
    return {"settings": settings, "names": " ".join(found)} if found else None


def _newer(facts: Facts) -> Fields:
    if facts.runtime.is_tensorrt:  # an audit of engines alone
        return None
    return {} if releases.release_of(facts.runtime.version) > releases.NEWEST_KNOWN else None


def _absent(facts: Facts) -> Fields:
    package = facts.provider.package
    absent = facts.failure and facts.failure.kind == "Absent"
    return {"package": package} if package and absent else None


def _switched_off(facts: Facts) -> Fields:
    name = f"ORT_{facts.provider.key.upper()}_UNAVAILABLE"
    return {"name": name} if facts.machine.variables.get(name) else None


def _no_driver(facts: Facts) -> Fields:
    absent = (
        facts.machine.driver is None and not facts.machine.gpus and _stale_driver(facts) is None
    )
    return {} if absent and "Jetson" not in facts.machine.os else None


def _stale_driver(facts: Facts) -> Fields:
    return {} if "version mismatch" in facts.machine.unavailable.get("driver", "") else None


def _unnamed_library(facts: Facts) -> Fields:
    return {} if "LoadLibrary failed with error 126" in facts.text and not facts.missing else None


def _dies(facts: Facts) -> Fields:
    failure = facts.failure
    return {"how": failure.message} if failure and failure.symptom != "error" else None


def _hidden(facts: Facts) -> Fields:
    gpus, chosen = facts.machine.gpus, facts.machine.variables.get("CUDA_VISIBLE_DEVICES")
    hidden = chosen is not None and gpus and all(gpu.cuda_device is None for gpu in gpus)
    return {"value": chosen} if hidden else None


def _old_driver(facts: Facts) -> Fields:
    driver, minimum = facts.machine.driver, releases.MINIMUM_DRIVER.get(facts.cuda or 0)
    if driver and minimum and int(driver.split(".")[0]) < minimum:
        return {"driver": driver, "minimum": minimum, "cuda": facts.cuda}
    return None


def _wheel_lacks_gpu(facts: Facts) -> Fields:
    version, machine, capability = facts.runtime.version, facts.machine, facts.capability
    needs, code = releases.needs_of(version), releases.code_of(version, machine.platform)
    is_default_wheel = needs and needs.cuda == facts.cuda and "arch" not in machine.architecture
    if facts.provider.plugin or not (is_default_wheel and code and capability):
        return None
    other = releases.release_for(capability, machine.platform)
    return facts.gpu() | {"other": other} if other and not code.runs_on(capability) else None


def _tensorrt_lacks_gpu(facts: Facts) -> Fields:
    versions = [facts.runtime.libraries.get("tensorrt"), *facts.installed("tensorrt").values()]
    version = next(filter(None, versions), None)
    if facts.provider.key != "tensorrt" or not (version and facts.capability):
        return None
    first = "10.5" if facts.capability >= 70 else "10.1" if facts.capability >= 60 else "9.0"
    if facts.capability >= 75 or releases.release_of(version) < releases.release_of(first):
        return None
    return facts.gpu() | {"tensorrt": version, "first": first}


def _rtx_lacks_gpu(facts: Facts) -> Fields:
    capability = facts.capability
    refused = capability and capability not in (86, 89) and capability < 120
    return facts.gpu() if facts.provider.key == "tensorrt-rtx" and refused else None


def _wrong_tensorrt(facts: Facts) -> Fields:
    versions = facts.installed(r"tensorrt(?!-rtx)").values()
    newer = [version for version in versions if releases.release_of(version) >= (11,)]
    if facts.provider.key != "tensorrt" or not newer or "tensorrt" in facts.runtime.libraries:
        return None
    return {"found": newer[0], "names": " ".join(facts.installed(r"tensorrt(?!-rtx)"))}


def _wrong_major(facts: Facts) -> Fields:
    for library in facts.missing:
        if match := re.search(r"(cudnn|cublas|cudart)\w*?(?:\.so\.|64_)(\d+)", library):
            name = "cuDNN" if match[1] == "cudnn" else "CUDA"
            installed = facts.installed("nvidia-" + match[1].replace("cudart", "cuda-runtime"))
            majors = {version.split(".")[0] for version in installed.values()}
            if majors and not any(match[2].startswith(major) for major in majors):
                return {"name": name, "needed": match[2], "found": max(majors)}
    return None


def _missing_library(facts: Facts) -> Fields:
    return (
        {"names": facts.missing[0] + " and others" * bool(facts.missing[1:])}
        if facts.missing
        else None
    )


def _no_device(key: str) -> Callable[[Facts], Fields]:
    words = re.compile("offers no|No supported adapters|libvulkan")
    return lambda facts: {} if facts.provider.key == key and words.search(facts.text) else None


_TWO_PACKAGES = Rule(
    "two-packages",
    _two_packages,
    "{both} are installed together, and overwrite each other's files",
    "pip uninstall -y {names} && pip install {keep}",
    "Both wheels write to one folder, and the last installed wins, while pip check passes.",
    nvidia=False,
)
_NEWER = Rule(
    "unknown-release",
    _newer,
    "epaudit does not know what ONNX Runtime {version} needs, and relies on the real start",
    "upgrade epaudit for advice on this release",
    "Each row of the table of releases was read from that release's wheel.",
    nvidia=False,
)
GENERAL = (
    _TWO_PACKAGES,
    Rule(
        "inherited-variables",
        _inherited,
        "inherited variables can change results: {settings}; a target overrides only its own",
        "unset {names}, unless your application runs with the same",
        "cuBLAS, cuDNN, oneDNN and ONNX Runtime read these when they load.",
        nvidia=False,
    ),
    _NEWER,
)
AFTER_FAILED_START = (
    replace(_TWO_PACKAGES, match=lambda facts: _absent(facts) and _two_packages(facts)),
    Rule(
        "not-installed",
        _absent,
        "{provider} is not in {runtime} {version}",
        'add --env "{package}", which leaves this environment alone',
        "get_available_providers() lists what a wheel was built with.",
        nvidia=False,
    ),
    Rule(
        "switched-off",
        _switched_off,
        "{name} is set",
        "unset {name}",
        "onnxruntime_pybind_state.cc skips the provider for any value.",
    ),
    Rule(
        "stale-driver",
        _stale_driver,
        "the NVIDIA driver was upgraded while the old one is still loaded",
        "restart the machine",
        "nvmlInit gives NVML_ERROR_LIB_RM_VERSION_MISMATCH.",
    ),
    Rule(
        "no-driver",
        _no_driver,
        "there is no NVIDIA driver",
        "use a machine with an NVIDIA GPU and driver; start a container with --gpus all",
        "NVML comes with the driver, and nvmlInit fails without it.",
    ),
    Rule(
        "hidden-gpus",
        _hidden,
        "CUDA_VISIBLE_DEVICES={value} hides every GPU",
        "unset CUDA_VISIBLE_DEVICES",
        "CUDA lists no device while NVML, which ignores the variable, does.",
    ),
    Rule(
        "old-driver",
        _old_driver,
        "driver {driver} is too old for CUDA {cuda}, which needs {minimum}",
        "upgrade the driver, or use a release for an older CUDA: onnxruntime-gpu<1.27 is for 12",
        "NVIDIA's table of CUDA minor version compatibility.",
    ),
    Rule(
        "wheel-lacks-gpu",
        _wheel_lacks_gpu,
        "{runtime} {version} has no code for compute capability {capability}",
        'pip install "onnxruntime-gpu[cuda,cudnn]=={other}.*"',
        "The GPU code that is compiled into each release's wheel.",
    ),
    Rule(
        "tensorrt-lacks-gpu",
        _tensorrt_lacks_gpu,
        "TensorRT {first} and later do not support compute capability {capability}, "
        "and this is {tensorrt}",
        'pip install "tensorrt<{first}", or use -t cuda',
        "TensorRT's release notes and support matrix.",
    ),
    Rule(
        "rtx-lacks-gpu",
        _rtx_lacks_gpu,
        "TensorRT RTX needs compute capability 8.6, 8.9, or 12.0 and later, not {capability}",
        "use -t tensorrt or -t cuda on this GPU",
        "The plugin offers no device on any other GPU.",
    ),
    Rule(
        "tensorrt-11",
        _wrong_tensorrt,
        "TensorRT {found} is installed, but ONNX Runtime needs TensorRT 10",
        'pip uninstall -y {names} && pip install "{tensorrt_package}"',
        "Every onnxruntime-gpu from 1.18 to 1.32 links libnvinfer.so.10.",
    ),
    Rule(
        "wrong-major",
        _wrong_major,
        "{runtime} {version} needs {name} {needed}, but {name} {found} is installed",
        "pip install {cuda_packages}",
        "The loader's error names the version, and pip lists another.",
    ),
    Rule(
        "missing-library",
        _missing_library,
        "{names} cannot be found",
        "{install}",
        "The loader's own error, in the worker's log.",
        nvidia=False,
    ),
    Rule(
        "error-126",
        _unnamed_library,
        "a library that the provider needs cannot be found (error 126)",
        "{install}",
        "On Windows, releases up to 1.21 do not name the library.",
        nvidia=False,
    ),
    Rule(
        "openvino-no-device",
        _no_device("openvino"),
        "the OpenVINO plugin offers no such device here; it takes Intel's only",
        "use -t openvino@onnxruntime-openvino, which also runs on AMD processors",
        "The plugin's ov_factory.cc accepts one vendor id.",
        nvidia=False,
    ),
    Rule(
        "webgpu-no-adapter",
        _no_device("webgpu"),
        "WebGPU finds no adapter",
        "install your GPU's Vulkan driver, or set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1",
        "Without the variable, the plugin offers no device on a machine without a GPU.",
        nvidia=False,
    ),
    Rule(
        "dies-on-any-model",
        _dies,
        "it {how} on a one-node model too, so the set-up is at fault, and not the model",
        "install the provider and its libraries again, in a new environment",
        "A real start with a single convolution.",
        nvidia=False,
    ),
    _NEWER,
)


def diagnose(rules: tuple[Rule, ...], facts: Facts) -> list[Diagnosis]:
    """Most decisive first."""
    version = facts.runtime.version
    cuda = " ".join(f'"{item}"' for item in releases.cuda_requirements(version))
    tensorrt = releases.tensorrt_requirement(version)
    install = (
        f'pip install {cuda} "{tensorrt}"'
        if "tensorrt" in facts.provider.libraries
        else f"pip install {cuda}"
    )
    common = {
        "provider": facts.provider.name,
        "runtime": facts.runtime.package,
        "version": version,
        "cuda_packages": cuda,
        "tensorrt_package": tensorrt,
        "install": install
        if facts.provider.libraries
        else "install it, or add its folder to the search path",
    }
    return [
        Diagnosis(rule=rule.name, cause=rule.cause.format_map(f), fix=rule.fix.format_map(f))
        for rule in rules
        if (facts.provider.nvidia or not rule.nvidia) and (found := rule.match(facts)) is not None
        for f in [common | found]
    ]


def why_not_started(facts: Facts) -> tuple[str, str]:
    """A reason and a fix. Where no rule knows, they are ONNX Runtime's own words and no fix."""
    assert facts.failure
    findings = diagnose(AFTER_FAILED_START, facts)
    known = [finding for finding in findings if finding.rule != _NEWER.name]
    if known:
        return ", and ".join(finding.cause for finding in known[:2]), known[0].fix
    said = logs.first_complaint(facts.failure.log) if facts.failure.kind == "NotRunning" else ""
    return "; ".join([said or facts.failure.message, *(f.cause for f in findings)]), ""
