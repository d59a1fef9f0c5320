"""Reads NVIDIA's GPUs and driver from NVML and CUDA. Never raises: a field holds its reason."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pynvml
from msgspec import Struct

from epaudit.base import replace
from epaudit.records import Gpu

Variables = tuple[tuple[str, str | None], ...]  # None removes one

_NUMBERING = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class Graphics(Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None  # the newest that it supports, not one that is installed
    unavailable: dict[str, str] = {}

    def capability(self, device: str = "0", variables: Variables = ()) -> int | None:
        """As 86 for 8.6, for the GPU with this CUDA `device_id`.

        `variables` are those in which a process differs from this one, and may number them anew.
        """
        gpus = self.gpus
        if renumbering := tuple(each for each in variables if each[0] in _NUMBERING):
            gpus = tuple(itertools.starmap(_from_cuda, enumerate(_devices_under(renumbering))))
        gpu = next((gpu for gpu in gpus if str(gpu.cuda_device) == device), None)
        known = gpu and gpu.compute_capability
        return int(known.replace(".", "")) if known else None


@contextmanager
def _nvml() -> Iterator[Any]:
    pynvml.nvmlInit()
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


class CudaDevice(NamedTuple):
    """One device as CUDA sees it. With MIG, its memory is that of the slice."""

    address: str
    name: str
    capability: str
    memory: int


def read_graphics() -> Graphics:
    """NVML's answers, with CUDA's where NVML has none."""
    unavailable: dict[str, str] = {}

    def read(name: str, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            value = query(*arguments)
        except (pynvml.NVMLError, UnicodeDecodeError) as error:  # WSL has sent garbled names
            unavailable[name] = f"NVML: {error}"
            return None
        return value.decode() if isinstance(value, bytes) else value

    def describe(nvml: Any, index: int, handle: Any, count: int) -> Gpu:
        field, mig = f"gpus[{index}]", False
        with suppress(pynvml.NVMLError):  # most GPUs have no MIG
            mig = bool(nvml.nvmlDeviceGetMigMode(handle)[0])
        name = read(f"{field}.name", nvml.nvmlDeviceGetName, handle)
        pair = read(f"{field}.compute_capability", nvml.nvmlDeviceGetCudaComputeCapability, handle)
        # With MIG, the whole GPU's memory needs privileges, and is not what a process gets.
        memory = None if mig else read(f"{field}.memory", nvml.nvmlDeviceGetMemoryInfo, handle)
        gpu = Gpu(
            index=index,
            name=name,
            compute_capability=pair and f"{pair[0]}.{pair[1]}",
            memory=memory and memory.total,
            cuda_device=0,
            mig=mig,
        )
        if count == 1 and name and pair and memory and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return gpu
        addresses = [device.address for device in devices()]
        if count > 1:  # a lone GPU needs no address, and Jetson's has none
            pci = read(f"{field}.cuda_device", nvml.nvmlDeviceGetPciInfo, handle)
            address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
        else:
            address = next(iter(addresses), None)
        if address not in addresses:
            return replace(gpu, cuda_device=None)
        seen = devices()[number := addresses.index(address)]
        for part in ("name", "compute_capability", "memory"):
            unavailable.pop(f"{field}.{part}", None)
        return replace(_from_cuda(number, seen), index=index, name=name or seen.name, mig=mig)

    devices = cache(cuda_devices)
    try:
        with _nvml() as nvml:
            driver = read("driver", nvml.nvmlSystemGetDriverVersion)
            cuda = read("driver_cuda", nvml.nvmlSystemGetCudaDriverVersion)
            count = read("gpus", nvml.nvmlDeviceGetCount) or 0
            handles = [read(f"gpus[{i}]", nvml.nvmlDeviceGetHandleByIndex, i) for i in range(count)]
            gpus = (describe(nvml, i, h, count) for i, h in enumerate(handles) if h is not None)
            newest = cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"
            return Graphics(tuple(gpus), driver, newest, unavailable)
    except pynvml.NVMLError as error:  # Jetson before JetPack 6 has CUDA, and no NVML
        found = tuple(itertools.starmap(_from_cuda, enumerate(devices())))
        missing = ["driver"] if found else ["driver", "gpus"]
        return Graphics(found, unavailable=dict.fromkeys(missing, f"NVML: {error}"))


def _from_cuda(number: int, device: CudaDevice) -> Gpu:
    return Gpu(
        index=number,
        name=device.name,
        compute_capability=device.capability,
        memory=device.memory,
        cuda_device=number,
    )


@cache
def _devices_under(variables: Variables) -> list[CudaDevice]:
    changed = {**os.environ, **dict(variables)}
    return cuda_devices({name: value for name, value in changed.items() if value is not None})


def cuda_devices(variables: Mapping[str, str] | None = None) -> list[CudaDevice]:
    """In CUDA's order, which is not NVML's, and without those that a variable hides."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_devices.py"))]
    with suppress(subprocess.TimeoutExpired, ValueError):
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, env=variables
        )
        return [CudaDevice(*device) for device in json.loads(done.stdout)]
    return []


def gpu_memory_freed(pid: int, index: int | None, stop: Callable[[], None]) -> int | None:
    """Close a worker's session with `stop`, and return the memory that it held on that GPU.

    In containers, WSL and Windows NVML cannot say whose memory is whose, so the drop is used.
    """
    try:
        if index is None:
            return None
        with _nvml() as nvml:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            with suppress(pynvml.NVMLError):
                running = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                if held := sum(p.usedGpuMemory or 0 for p in running if p.pid == pid):
                    return int(held)
            before = nvml.nvmlDeviceGetMemoryInfo(handle).used
            stop()
            freed = before - nvml.nvmlDeviceGetMemoryInfo(handle).used
            return int(freed) if freed > 0 else None
    except pynvml.NVMLError:
        return None
    finally:
        stop()
