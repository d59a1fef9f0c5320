"""Counts the nodes that each provider took."""

from collections import Counter
from collections.abc import Iterable, Sequence

from epaudit.model.halving import is_added_cast
from epaudit.records import Placement


def placement_of(nodes: Iterable[Sequence[str]], provider: str, total: int | None) -> Placement:
    """`nodes` are provider, operator and name.

    `total`, the model's nodes, is given when a compiled partition may stand for many of them.
    """
    # Copies and casts around a node on the CPU do not mean that the provider computed anything.
    real = [
        (p, op, name) for p, op, name in nodes if "Memcpy" not in op and not is_added_cast(name)
    ]
    counts = Counter(owner for owner, _, _ in real)
    compiled = any(name.startswith(provider) for _, _, name in real)
    estimated = bool(total and compiled)
    if total and compiled:
        counts[provider] = max(counts[provider], total - (counts.total() - counts[provider]))
    return Placement(
        share=counts[provider] / counts.total() if counts else 0.0,
        nodes=dict(counts),
        elsewhere=tuple(sorted({op for owner, op, _ in real if owner != provider and op})),
        estimated=estimated,
    )
