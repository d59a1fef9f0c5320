"""What each release of onnxruntime-gpu needs, read from its default wheels."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

T = TypeVar("T")

Release = tuple[int, ...]

OLDEST = (1, 16)
NEWEST_KNOWN = (1, 32)
MINIMUM_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version


class Needs(Struct, frozen=True):
    """Major versions."""

    cuda: int
    cudnn: int
    tensorrt: int


class Code(Struct, frozen=True):
    """What a wheel holds for GPUs, by compute capability, as 86 for 8.6."""

    kernels: tuple[int, ...]
    ptx: int | None = None  # the driver compiles it for this capability and later ones

    def runs_on(self, capability: int) -> bool:
        same_family = any(k // 10 == capability // 10 and k <= capability for k in self.kernels)
        return same_family or (self.ptx is not None and capability >= self.ptx)


# Each row holds from its release on.
_NEEDS = {
    (1, 16): Needs(11, 8, 8),
    (1, 18): Needs(11, 8, 10),
    (1, 19): Needs(12, 9, 10),
    (1, 27): Needs(13, 9, 10),
}
_CODE: dict[str, dict[Release, Code | None]] = {  # of the x86-64 wheels; None where it was not read
    "Linux": {
        (1, 16): Code((52, 60, 70, 75, 80), 80),
        (1, 21): Code((60, 70, 75, 80, 86, 90), 90),
        (1, 27): Code((75, 80, 86, 89, 90, 100, 120), 120),
        (1, 29): Code((75, 80, 86, 89, 90, 120)),
    },
    "Windows": {
        (1, 16): None,
        (1, 21): Code((52, 61, 75, 86, 89), 90),
        (1, 27): Code((75, 80, 86, 89, 90, 100, 120), 120),
        (1, 29): None,
        (1, 31): Code((75, 80, 86, 89, 90, 120), 120),
        (1, 32): Code((75, 80, 86, 89, 120), 120),
    },
}


def release_of(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def needs_of(version: str) -> Needs | None:
    """None for a release that the table does not cover."""
    return _row(_NEEDS, release_of(version))


def code_of(version: str, platform: str) -> Code | None:
    """None where it is not known."""
    return _row(_CODE.get(platform, {}), release_of(version))


def release_for(capability: int, platform: str) -> str | None:
    """The newest that is known to run on such a GPU."""
    versions = (f"1.{minor}" for minor in range(NEWEST_KNOWN[1], OLDEST[1] - 1, -1))
    return next(
        (v for v in versions if (c := code_of(v, platform)) and c.runs_on(capability)), None
    )


def _row(table: Mapping[Any, T], release: Release) -> T | None:
    firsts = [first for first in table if first <= release <= NEWEST_KNOWN]
    return table[max(firsts)] if firsts else None


def cuda_requirements(version: str) -> list[str]:
    needs = needs_of(version)
    if needs is None or release_of(version) >= (1, 21):
        return [f"onnxruntime-gpu[cuda,cudnn]=={version}"]
    parts = ("cuda-runtime", "cuda-nvrtc", "cublas", "cufft", "curand")
    cudnn = f"nvidia-cudnn-cu{needs.cuda}=={needs.cudnn}.*"
    return [*(f"nvidia-{part}-cu{needs.cuda}" for part in parts), cudnn]


def tensorrt_requirement(version: str) -> str:
    needs = needs_of(version) or _NEEDS[max(_NEEDS)]
    if needs.tensorrt < 10:
        return f"tensorrt-libs=={needs.tensorrt}.*"
    return f"tensorrt-cu{needs.cuda}-libs=={needs.tensorrt}.*"
