"""Counts the nodes that each provider took."""

from collections import Counter
from collections.abc import Iterable, Sequence

from epaudit.frozen import replace
from epaudit.model.halving import is_added_cast
from epaudit.records import Placement


def placement_of(nodes: Iterable[Sequence[str]], provider: str, from_log: bool) -> Placement:
    """`nodes` are provider, operator and name. In a log, a compiled partition is one of them."""
    # Copies and casts around a node on the CPU do not mean that the provider computed anything.
    real = [
        (p, op, name) for p, op, name in nodes if "Memcpy" not in op and not is_added_cast(name)
    ]
    counts = Counter(owner for owner, _, _ in real)
    return Placement(
        share=counts[provider] / counts.total() if counts else 0.0,
        nodes=dict(counts),
        elsewhere=tuple(sorted({op for owner, op, _ in real if owner != provider and op})),
        estimated=from_log and any(_is_partition(op, name, provider) for _, op, name in real),
    )


def _is_partition(op: str, name: str, provider: str) -> bool:
    return name.startswith(provider) or any(each.startswith("DmlFusedNode") for each in (op, name))


def out_of(placement: Placement, provider: str, total: int | None) -> Placement:
    """With the nodes that were not counted one by one, of the model's `total`, as its own."""
    if not total or not placement.share or (placement.nodes and not placement.estimated):
        return replace(placement, estimated=False)
    counts = Counter(placement.nodes)
    counts[provider] = max(counts[provider], total - (counts.total() - counts[provider]))
    return replace(placement, share=counts[provider] / counts.total(), nodes=dict(counts))
