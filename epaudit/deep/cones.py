"""Divides a graph at its tapped values into groups of nodes that can be run apart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from epaudit.model.cutting import Cutter


class Cone(Struct, frozen=True):
    """A node with tapped outputs, and all that lies between it and the taps before it."""

    nodes: tuple[int, ...]  # positions in the cutter's; the last is that node
    gives: tuple[str, ...]
    reads: frozenset[str]  # tapped values


def cones_of(cutter: Cutter, taps: Iterable[str]) -> list[Cone]:
    """In the order of the graph."""
    tapped, cones = set(taps), []
    for last in sorted({cutter.made_by[name] for name in tapped}):
        behind = cutter.upstream(
            cutter.reads[last], lambda n: n in cutter.variable and n not in tapped
        )
        nodes = tuple(sorted({*behind, last}))
        gives = tuple(name for name in cutter.nodes[last].output if name in tapped)
        cones.append(Cone(nodes, gives, frozenset(tapped.intersection(cutter.needs(nodes)))))
    return cones


def pieces(cones: Iterable[Cone], sizes: Mapping[str, int], most: int) -> Iterator[list[Cone]]:
    """Runs of cones whose tapped values have about `most` elements in all."""
    piece: list[Cone] = []
    held: set[str] = set()
    total = 0
    for cone in cones:
        if piece and total + sum(sizes[name] for name in cone.gives) > most:
            yield piece
            piece, held, total = [], set(), 0
        total += sum(sizes[name] for name in {*cone.gives, *cone.reads} - held)
        held.update(cone.gives, cone.reads)
        piece.append(cone)
    if piece:
        yield piece


def independent(cutter: Cutter, cones: Sequence[Cone]) -> list[list[Cone]]:
    """A few sets, in none of which one cone feeds another. Each is then one cut of the graph."""
    sets: list[tuple[list[Cone], set[str], set[str]]] = []
    for cone in cones:
        made = {name for index in cone.nodes for name in cutter.nodes[index].output}
        fitting = (s for s in sets if cone.reads.isdisjoint(s[1]) and made.isdisjoint(s[2]))
        if (chosen := next(fitting, None)) is None:
            sets.append(chosen := ([], set(), set()))
        chosen[0].append(cone)
        chosen[1].update(made)
        chosen[2].update(cone.reads)
    return [members for members, _, _ in sets]
