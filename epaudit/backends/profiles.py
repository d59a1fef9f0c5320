"""The range of input shapes that an engine is built for."""

from collections.abc import Sequence

from epaudit.backends.run import Call
from epaudit.backends.target import Profile, Target
from epaudit.backends.values import dynamic_shapes


def profile_of(target: Target, calls: Sequence[Call]) -> Profile:
    """The target's own, where the calls fit it: another profile would have other kernels."""
    seen: dict[str, list[tuple[int, ...]]] = {}
    for call in calls:
        for name, shape in dynamic_shapes(target, call).items():
            seen.setdefault(name, []).append(shape)
    if all(_fits(shape, target.profile.get(n)) for n, shapes in seen.items() for shape in shapes):
        return {name: target.profile[name] for name in seen}
    usual = max(1, sum(not call.variation for call in calls))
    return {
        name: tuple(
            tuple(map(pick, zip(*some, strict=False)))
            for pick, some in ((min, shapes), (max, shapes[:usual]), (max, shapes))
        )
        for name, shapes in seen.items()
    }


def _fits(shape: tuple[int, ...], bounds: Sequence[tuple[int, ...]] | None) -> bool:
    if not bounds or len(bounds[0]) != len(shape):
        return False
    return all(
        low <= size <= high for low, size, high in zip(bounds[0], shape, bounds[-1], strict=True)
    )
