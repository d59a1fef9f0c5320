"""Explains one fault within a budget, and keeps the best that it has when the budget ends."""

import json
from dataclasses import replace

from msgspec.structs import replace as changed

from epaudit.explain.arbiter import Arbiter, Ruling
from epaudit.explain.causes import Causes
from epaudit.explain.culprit import Cut, Search, node_labels
from epaudit.explain.lab import Lab, Observation, Trial
from epaudit.explain.optimizers import guilty_optimizers
from epaudit.explain.ranges import harmful_weight
from epaudit.model import graph
from epaudit.records import Cause, Culprit, CulpritNode, Verdict
from epaudit.runtime.bench import OutOfTime
from epaudit.runtime.process import Failure
from epaudit.runtime.setups import Setup

_DRAWN_NODES = 40


class Investigation:
    def __init__(self, lab: Lab, trial: Trial, setup: Setup, fault: Observation) -> None:
        self.lab, self.trial, self.fault = lab, trial, fault
        self.setup = replace(setup, cache=None)
        self.cut = Cut((), trial, fault)  # the smallest graph that is known to show the fault
        self.ruling = Ruling("unknown", "")
        self.cause: Cause | None = None
        self.culprit: Culprit | None = None
        self.notes: list[str] = []
        self.reproducible = True
        self._causes = Causes(lab, trial, self.setup, fault)
        self._optimizers: tuple[str, ...] = ()

    def run(self, seconds: float, arbiter: Arbiter, *, cached: bool, settled: bool) -> None:
        """`cached`: the run used a user's engine. `settled`: it is known to repeat itself."""
        search, probes = None, self.lab.probes
        try:
            with self.lab.bench.within(seconds):
                if (settled and not cached) or self._shows_again(cached):
                    self.cause = self._causes.find()
                    if self.trial.subject.proto:
                        self.lab.bench.say("  cutting the graph")
                        search = Search(self.lab, self.trial, self.setup, self.fault)
                        search.run()
                        self.cut = search.best
                    self._name_optimizers()
                    if search:
                        self.ruling = arbiter.rule(self.cut, self.setup.rounding)
                        self._note_overflow(search)
        except OutOfTime:
            self.notes.append(
                "the explanation ran out of time, so this is the best so far; raise "
                "--explain-budget"
            )
        except Failure as failure:
            self.notes.append(
                f"the explanation stopped, as the reference failed: {failure.message}"
            )
        if search and (search.best.trial is not self.trial or search.minimal):
            self.cut = search.best
            self.culprit = self._culprit(search, self.lab.probes - probes)
        self._conclude()

    def _shows_again(self, cached: bool) -> bool:
        change = "a fresh build" if cached else "the same run again"
        if not self._causes.cures(change, self.setup):
            return True
        self.reproducible = False
        if cached:
            summary = "the engine cache is stale: a fresh build of this model is right"
            self.cause = Cause(
                kind="stale-cache",
                summary=summary,
                fix="empty the cache folder, or use one for each model and set of options",
            )
        else:
            self.cause = Cause(
                kind="intermittent", summary="a new session did not show it again", fix=""
            )
        return False

    def _name_optimizers(self) -> None:
        if not self.cause or self.cause.kind != "optimizer":
            return
        names = guilty_optimizers(self.lab, self.cut.trial, self.setup)
        if self.cut.trial is not self.trial:
            without = replace(self.setup, disabled=names)
            if not names or not self._causes.cures(f"without {', '.join(names)}", without):
                names = guilty_optimizers(self.lab, self.trial, self.setup)
        if names:
            self._optimizers = names
            self.cause = Cause(
                kind="optimizer",
                summary=f"the graph optimiser{'s' if names[1:] else ''} {', '.join(names)}",
                fix=f"ort.InferenceSession(..., disabled_optimizers={json.dumps(names)})",
            )

    def _note_overflow(self, search: Search) -> None:
        named = self.cause and self.cause.kind == "range"
        if named or self.setup.precision != "fp16" or self.fault.failure:
            return
        if weight := harmful_weight(search):
            self.notes.append(f"{weight}; the nodes that use it spoil the outputs on their own")

    def _culprit(self, search: Search, probes: int) -> Culprit:
        nodes = [node for node in self.cut.nodes if node.op_type != "Constant"][:_DRAWN_NODES]
        made_by = {name: graph.label(node) for node in nodes for name in node.output if name}
        drawn = (
            CulpritNode(
                name=graph.label(node),
                op=node.op_type,
                after=tuple(dict.fromkeys(made_by[n] for n in graph.reads(node) if n in made_by)),
            )
            for node in nodes
        )
        return Culprit(
            nodes=tuple(node_labels(self.cut)),
            optimizers=self._optimizers,
            wrong_side=self.ruling.side,
            minimal=search.minimal,
            arbiter=self.ruling.words,
            graph=tuple(drawn),
            probes=probes,
        )

    def _conclude(self) -> None:
        cause, experiments = self.cause, tuple(self._causes.experiments)
        # What made the target agree with a wrong reference is no fix. An overflow that the CPU
        # provider hides is the model's own, whatever the specification says of it.
        if self.ruling.side == "reference" and not (cause and cause.kind == "range"):
            runtime = self.trial.subject.reference.runner.offer.runtime
            summary = (
                f"the reference, {runtime.package} {runtime.version}, is wrong here, not the target"
            )
            cause = Cause(kind="reference", summary=summary, fix="")
        elif cause is None and self.fault.verdict is Verdict.UNSTABLE:
            summary = f"the model itself magnifies {self.setup.precision} rounding on these inputs"
            cause = Cause(kind="sensitive", summary=summary, fix="")
        elif cause is None and experiments:
            cause = self._causes.unknown()
        self.cause = cause and changed(cause, experiments=experiments)
