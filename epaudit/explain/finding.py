"""What is known of one fault, and of one target."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import Struct
from onnx import NodeProto

from epaudit.backends import Cure, Run, Target
from epaudit.base import replace
from epaudit.judge import Case, Judgement
from epaudit.judge.varier import Answered
from epaudit.model import graph
from epaudit.records import (
    CacheUse,
    Cause,
    Culprit,
    CulpritNode,
    Experiment,
    NodeError,
    SourceLine,
    Verdict,
)

Source = Literal[
    "outputs", "nodes", "search", "extreme", "converter", "reference", "overflow", "randomness"
]
_DRAWN_NODES = 40


class Ruling(Struct, frozen=True):
    """Which side is wrong, and why that is thought."""

    side: Literal["target", "reference", "unknown"] = "unknown"
    words: str = ""
    values: Path | None = None  # the specification's outputs


class Finding(Struct, frozen=True):
    """One fault. It begins as a case and a judgement, and its explanation adds the rest."""

    case: Case  # with the fewest calls that are known to show it
    judgement: Judgement
    source: Source = "outputs"  # where it was noticed. An extreme input leaves the verdict alone
    noticed: Judgement | None = None  # how, once `judgement` is of fewer calls

    trigger: str = ""  # what it takes, beyond one call with the sample
    nearby: str = ""  # an input like the trigger that was run, and is clean
    provoked_by: Answered | None = None  # where that is one of epaudit's own inputs
    reproducible: bool = True

    nodes: tuple[NodeProto, ...] = ()
    culprit: Culprit | None = None  # their record
    cut: "Finding | None" = None  # the same fault, on those nodes alone
    ruling: Ruling = Ruling()

    cure: Cure | None = None
    blunter: Cure | None = None  # what cured the whole model, before `cure` was narrowed from it
    experiments: tuple[Experiment, ...] = ()
    remedy: Run | None = None  # a clean run of the whole workload
    advice: str = ""  # what to change, where no run of a target can show that
    line: SourceLine | None = None  # of the model that the graph was exported from
    notes: tuple[str, ...] = ()  # on why the explanation is unfinished

    @property
    def first(self) -> Judgement:
        """As it was noticed."""
        return self.noticed or self.judgement

    @property
    def target(self) -> Target:
        """The one that shows it, for further runs."""
        return self.judgement.run.target.uncached

    @property
    def smallest(self) -> "Finding":
        """The least that shows it."""
        return self.cut or self

    @property
    def kind(self) -> str:
        return self.cure.kind if self.cure else ""

    @property
    def values(self) -> frozenset[str]:
        """What its culprit makes."""
        return graph.values_of(self.nodes)

    def shown_by(self, case: Case, judgement: Judgement, trigger: str = "") -> Self:
        return replace(self, case=case, judgement=judgement, noticed=self.first, trigger=trigger)

    def at(self, nodes: Iterable[NodeProto], cut: "Finding | None" = None, **more: Any) -> Self:
        """With its culprit. `more` are fields of that record."""
        nodes = tuple(nodes)
        named = [node for node in nodes if node.op_type != "Constant"]
        made_by = {name: graph.label(n) for n in named[:_DRAWN_NODES] for name in n.output if name}
        drawn = (
            CulpritNode(
                name=graph.label(node),
                op=node.op_type,
                after=tuple(dict.fromkeys(made_by[n] for n in graph.reads(node) if n in made_by)),
            )
            for node in named[:_DRAWN_NODES]
        )
        labels, more = tuple(map(graph.label, named)), {"minimal": False, **more}
        culprit = Culprit(
            nodes=labels, optimizers=(), wrong_side="unknown", graph=(*drawn,), **more
        )
        return replace(self, nodes=nodes, culprit=culprit, cut=cut)


class Check(Struct, frozen=True):
    """One target, with all that is known of it so far."""

    target: Target  # as it was asked for
    judgement: Judgement
    findings: tuple[Finding, ...] = ()
    is_given: bool = False  # its outputs were made elsewhere, so it cannot be run again
    cache: CacheUse | None = None
    cause: Cause | None = None  # of an error that is no fault of a provider
    culprit: Culprit | None = None  # where that is the reference's
    nodes_checked: float | None = None  # the share of them, at any depth
    node_errors: tuple[NodeError, ...] = ()
    magnifiers: tuple[tuple[NodeProto, float], ...] = ()  # each with its factor on the error
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """A wrong node is a fault, even where the outputs hide it. So is an ordinary find."""
        found = [each.first.verdict for each in self.findings if each.source != "extreme"]
        return max([self.judgement.verdict, *found], key=lambda verdict: verdict.severity)

    @property
    def can_run(self) -> bool:
        """Whether it has answered its workload, and can be given other graphs."""
        return not (self.judgement.failure or self.is_given) and self.target.traits.takes_edits

    def plus(self, *findings: Finding) -> Self:
        return replace(self, findings=(*self.findings, *findings))

    def faults(self, case: Case) -> list[Finding]:
        """Each once, and one even where nothing more is known than that there is one."""
        sources, verdict = {each.source for each in self.findings}, self.judgement.verdict
        is_open = verdict.fault and not case.copy and sources.isdisjoint(["outputs", "reference"])
        is_open = is_open or (verdict.needs_explaining and sources <= {"extreme"})
        found, blamed = [Finding(case, self.judgement)] * is_open, set[str]()
        has_fault = any(f.first.verdict.fault for f in self.findings if f.source != "extreme")
        for each in sorted(self.findings, key=lambda each: each.source == "extreme"):
            is_new = each.source in ("outputs", "reference") or blamed.isdisjoint(each.values)
            if is_new and (each.first.verdict.fault or not has_fault):
                found.append(each)
            blamed |= each.values
        return found


@dataclass
class Gaps:
    """What was covered beyond a case's own workload, and what was not."""

    covered: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about the reference, which nothing settles
    warnings: list[str] = field(default_factory=list)
    convicted: list[NodeProto] = field(default_factory=list)  # the reference has these wrong


IsNews = Callable[[Check], bool]  # it leaves out the faults that were explained before
OUT_OF_TIME = "the explanation ran out of time, so this is the best so far; raise --explain-budget"
