"""What each release of onnxruntime-gpu needs, read from its default wheels."""

import re
from dataclasses import dataclass

Release = tuple[int, ...]

OLDEST = (1, 16)
NEWEST_KNOWN = (1, 32)
MINIMUM_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version


@dataclass(frozen=True)
class Needs:
    cuda: int
    cudnn: int
    tensorrt: int
    kernels: tuple[int, ...]  # the compute capabilities that it has code for, as 86 for 8.6
    ptx: bool  # newer GPUs can compile its PTX

    def runs_on(self, capability: int) -> bool:
        same_family = any(k // 10 == capability // 10 and k <= capability for k in self.kernels)
        return same_family or (self.ptx and capability > max(self.kernels))


_SINCE = {
    (1, 16): Needs(11, 8, 8, (52, 60, 70, 75, 80), ptx=True),
    (1, 18): Needs(11, 8, 10, (52, 60, 70, 75, 80), ptx=True),
    (1, 19): Needs(12, 9, 10, (52, 60, 70, 75, 80), ptx=True),
    (1, 21): Needs(12, 9, 10, (60, 70, 75, 80, 86, 90), ptx=True),
    (1, 27): Needs(13, 9, 10, (75, 80, 86, 89, 90, 100, 120), ptx=True),
    (1, 29): Needs(13, 9, 10, (75, 80, 86, 89, 90, 120), ptx=False),
}


def release_of(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def needs_of(version: str) -> Needs | None:
    """None for a release that the table does not cover."""
    release = release_of(version)
    if not OLDEST <= release <= NEWEST_KNOWN:
        return None
    return _SINCE[max(first for first in _SINCE if first <= release)]


def cuda_requirements(version: str) -> list[str]:
    needs = needs_of(version)
    if needs is None or release_of(version) >= (1, 21):
        return [f"onnxruntime-gpu[cuda,cudnn]=={version}"]
    parts = ("cuda-runtime", "cuda-nvrtc", "cublas", "cufft", "curand")
    cudnn = f"nvidia-cudnn-cu{needs.cuda}=={needs.cudnn}.*"
    return [*(f"nvidia-{part}-cu{needs.cuda}" for part in parts), cudnn]


def tensorrt_requirement(version: str) -> str:
    needs = needs_of(version) or _SINCE[max(_SINCE)]
    if needs.tensorrt < 10:
        return f"tensorrt-libs=={needs.tensorrt}.*"
    return f"tensorrt-cu{needs.cuda}-libs=={needs.tensorrt}.*"
