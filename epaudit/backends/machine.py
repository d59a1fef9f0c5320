"""The fingerprint of this machine. It holds no host name, user name or serial number."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from epaudit.backends.gpus import Graphics
from epaudit.base.version import __version__
from epaudit.records import SCHEMA, Fingerprint, Runtime

_RELEVANT = re.compile(
    r"(ORT|CUBLAS|CUBLASLT|CUDNN|TRT|OV|ONEDNN|DNNL)_\w+|NVIDIA_TF32_OVERRIDE|OMP_NUM_THREADS"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MODULE_LOADING|LAUNCH_BLOCKING|FORCE_PTX_JIT)"
)
_UNRELATED = re.compile(r"TELEMETRY|KEY|TOKEN|SECRET|PASS|AUTH|CRED|URL|HOST|USER|_VERSION$")


def relevant_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Inherited variables that can change which kernels run."""
    names = (n for n in variables if _RELEVANT.fullmatch(n) and not _UNRELATED.search(n))
    return {name: os.fsencode(variables[name]).decode(errors="replace") for name in sorted(names)}


def describe_machine(graphics: Graphics, runtime: Runtime | None) -> Fingerprint:
    cpu = _processor()
    return Fingerprint(
        schema=SCHEMA,
        epaudit=__version__,
        platform=platform.system(),
        os=_operating_system(),
        architecture=platform.machine(),
        cpu=cpu,
        container=_in_container(),
        gpus=graphics.gpus,
        driver=graphics.driver,
        driver_cuda=graphics.driver_cuda,
        runtime=runtime,
        variables=relevant_variables(),
        unavailable=graphics.unavailable | ({} if cpu else {"cpu": "the system does not name it"}),
    )


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _operating_system() -> str:
    if sys.platform == "win32":
        return f"Windows {platform.release()} ({platform.version()})"
    if sys.platform == "darwin":
        return f"macOS {platform.mac_ver()[0]}"
    name = platform.system()
    with suppress(OSError):
        name = platform.freedesktop_os_release().get("PRETTY_NAME", name)
    if "microsoft" in platform.release().lower():
        name += ", WSL"
    if tegra := re.match(r"# R(\d+).*?REVISION: ([\d.]+)", _text("/etc/nv_tegra_release")):
        name += f", Jetson Linux {tegra[1]}.{tegra[2]}"
    return name


def _processor() -> str | None:
    """With the instruction sets that select kernels, where the system lists them."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    info = _text("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", info, re.M)
    name = (
        match[1] if match else _text("/proc/device-tree/model").strip("\0") or platform.processor()
    )
    sets = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "sve", "bf16")
    words = set(info.split())
    present = [word for word in sets if word in words]
    return f"{name} ({', '.join(present)})".strip() if present else name or None


def _in_container() -> bool:
    return (
        any(Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv"))
        or any(name in os.environ for name in ("KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER"))
        or bool(re.search("docker|kubepods|containerd|lxc", _text("/proc/1/cgroup")))
    )
