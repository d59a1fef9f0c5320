"""Reads NVIDIA's GPUs and driver from NVML. Never raises: a field holds its reason."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epaudit.records import Gpu


@dataclass(frozen=True)
class Graphics:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None  # the newest that it supports, not one that is installed
    unavailable: dict[str, str] = field(default_factory=dict)

    def capability(self, device: str = "0") -> int | None:
        """As 86 for 8.6, for the GPU with this CUDA `device_id`."""
        gpu = next((gpu for gpu in self.gpus if str(gpu.cuda_device) == device), None)
        known = gpu and gpu.compute_capability
        return int(known.replace(".", "")) if known else None


@contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def read_graphics() -> Graphics:
    import pynvml

    unavailable: dict[str, str] = {}

    def read(name: str, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            value = query(*arguments)
        except (pynvml.NVMLError, UnicodeDecodeError) as error:  # WSL has sent garbled names
            unavailable[name] = f"NVML: {error}"
            return None
        return value.decode() if isinstance(value, bytes) else value

    def describe(nvml: Any, index: int, handle: Any, order: list[str] | None) -> Gpu:
        name = f"gpus[{index}]"
        capability = read(
            f"{name}.compute_capability", nvml.nvmlDeviceGetCudaComputeCapability, handle
        )
        mig = False
        with suppress(pynvml.NVMLError):  # most GPUs have no MIG
            mig = bool(nvml.nvmlDeviceGetMigMode(handle)[0])
        # With MIG, the whole GPU's memory needs privileges, and is not what a process gets.
        part = (
            read(f"{name}.memory", nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, 0)
            if mig
            else handle
        )
        memory = (
            None if part is None else read(f"{name}.memory", nvml.nvmlDeviceGetMemoryInfo, part)
        )
        device: int | None = index
        if order is not None:
            pci = read(f"{name}.cuda_device", nvml.nvmlDeviceGetPciInfo, handle)
            address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            device = order.index(address) if address in order else None
        return Gpu(
            index=index,
            name=read(f"{name}.name", nvml.nvmlDeviceGetName, handle),
            compute_capability=capability and f"{capability[0]}.{capability[1]}",
            memory=memory and memory.total,
            cuda_device=device,
            mig=mig,
        )

    try:
        with _nvml() as nvml:
            driver = read("driver", nvml.nvmlSystemGetDriverVersion)
            cuda = read("driver_cuda", nvml.nvmlSystemGetCudaDriverVersion)
            count = read("gpus", nvml.nvmlDeviceGetCount) or 0
            renumbered = count > 1 or (count and "CUDA_VISIBLE_DEVICES" in os.environ)
            order = cuda_order() if renumbered else None
            handles = [read(f"gpus[{i}]", nvml.nvmlDeviceGetHandleByIndex, i) for i in range(count)]
            gpus = (describe(nvml, i, h, order) for i, h in enumerate(handles) if h is not None)
            newest = cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"
            return Graphics(tuple(gpus), driver, newest, unavailable)
    except pynvml.NVMLError as error:
        return Graphics(unavailable=dict.fromkeys(("driver", "gpus"), f"NVML: {error}"))


def cuda_order() -> list[str]:
    """The PCI addresses of CUDA's devices. Its numbers are not NVML's, so it has to be asked."""
    command = [sys.executable, "-I", str(Path(__file__).with_name("cuda_order.py"))]
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()
    return []


def gpu_memory_freed(pid: int, stop: Callable[[], None]) -> int | None:
    """Stop a worker and return the GPU memory that it held, which its arena never gives back.

    In containers, WSL and Windows NVML cannot say whose memory is whose, so the drop is used.
    """
    import pynvml

    try:
        with _nvml() as nvml:
            handles = [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]
            with suppress(pynvml.NVMLError):
                running = [p for h in handles for p in nvml.nvmlDeviceGetComputeRunningProcesses(h)]
                if held := sum(p.usedGpuMemory or 0 for p in running if p.pid == pid):
                    return int(held)
            before = sum(nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
            stop()
            freed = before - sum(nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
            return int(freed) if freed > 0 else None
    except pynvml.NVMLError:
        return None
    finally:
        stop()
