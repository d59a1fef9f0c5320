"""The audit of an export. The loop gives the verdict, and single steps of it the explanation."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from epaudit.audit.checking import Announce, Check
from epaudit.audit.explaining import explained
from epaudit.audit.pipeline import Amend, Audited, IsNews, Pipeline
from epaudit.audit.searching import Search
from epaudit.audit.subject import Subject, plan_subject
from epaudit.audit.targets import Target
from epaudit.case.case import Case
from epaudit.core.run import Run, Workload
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.generation import consistency
from epaudit.generation.agreement import generation_of
from epaudit.generation.case import LoopCase
from epaudit.generation.consistency import Consistency
from epaudit.generation.export import Export
from epaudit.generation.generating import generated
from epaudit.generation.loop import Loop
from epaudit.generation.prompts import Prompts, plan_prompts, with_another
from epaudit.generation.records import with_generation, with_prompts
from epaudit.generation.script import Script, Writer
from epaudit.generation.steps import Examination
from epaudit.generation.vocabulary import Vocabulary
from epaudit.generation.wiring import Wiring
from epaudit.options import Options, spellings
from epaudit.records import Coverage, Generation, TargetResult, Verdict
from epaudit.runtime.executor import Executor
from epaudit.text import some_of
from epaudit.threads import outcome
from epaudit.verdict.limits import Limits

_FOR_ONE_GRAPH = (
    *("shapes", "dims", "ranges", "samples", "variation", "save_inputs", "outputs"),
    *("concurrency", "engine_cache"),
)


def loop_pipeline(
    executor: Executor, model: Export, original: Export | None, options: Options
) -> "LoopPipeline":
    """Of an export, or of a copy of one."""
    _check(model, original, options)
    wiring = Wiring(original or model)
    parts = {
        role: plan_subject(executor, part, original.parts[role] if original else None, options)
        for role, part in model.parts.items()
    }
    reference = Loop({role: part.reference for role, part in parts.items()}, wiring)
    tested = Loop({role: p.tested for role, p in parts.items()}, wiring) if original else reference
    warnings = tuple(warning for part in parts.values() for warning in part.warnings)
    return LoopPipeline(Subject(model, reference, tested, original, warnings), options)


def _check(model: Export, original: Export | None, options: Options) -> None:
    for name in (
        each for each in _FOR_ONE_GRAPH if getattr(options, each) not in (1, None, (), {})
    ):
        flag = spellings(Options, "compare")[name].flag.split()[0]
        raise EpauditError(
            f"{flag} is for one graph, and {model.path.name} is run as a loop; leave it out, or "
            "give one of the .onnx files"
        )
    if original and original.parts.keys() != model.parts.keys():
        ours, theirs = (", ".join(each.info.graphs) for each in (model, original))
        raise EpauditError(f"the copy has {ours}, and the original {theirs}; export both alike")


@dataclass
class LoopPipeline(Pipeline):
    """The check of the export runs beside the targets."""

    adds_a_prompt: bool = False  # one that a repair has not been made for
    _consistency: Future[Consistency] = field(default_factory=Future)
    _generations: dict[str, Future[Generation | None]] = field(default_factory=dict)

    @cached_property
    def loop(self) -> Loop:
        """The reference's."""
        assert isinstance(self.subject.reference, Loop)
        return self.subject.reference

    @cached_property
    def writer(self) -> Writer:
        """A copy that pads on the other side than its original gets no batch."""
        wiring, model = self.loop.wiring, self.subject.model
        assert isinstance(model, Export)
        own = Wiring(model) if self.subject.original else wiring
        pads = wiring.pads * (own.pads == wiring.pads and own.takes_batches)
        return Writer(self.loop.executor, wiring, Vocabulary(wiring.export), pads)

    @property
    def consistency(self) -> Consistency:
        """What the check of the export has found, once there is a case."""
        return outcome(self._consistency)

    def targets(self) -> list[Target]:
        """On NVIDIA's providers, IO binding keeps the cache on the device."""
        targets = super().targets()
        if any(target.configuration.replays for target in targets):
            raise EpauditError("a CUDA graph needs a cache of fixed size; leave the option out")
        return [
            replace(t, configuration=replace(t.configuration, binding=True))
            if t.configuration.traits.nvidia
            else t
            for t in targets
        ]

    def sampled(self, announce: Announce) -> Case:
        """The reference generates, and every target is fed its tokens."""
        writer = self.writer
        prompts = plan_prompts(writer.wiring, writer.vocabulary, self.options)
        prompts = with_another(prompts) if self.adds_a_prompt else prompts
        script, expected = generated(self.loop, writer, prompts, announce)
        case = self._case(script, expected)
        self._consistency = case.executor.start(consistency.check_export, case, expected)
        return case

    def recorded(self, prompts: Prompts, logits: Sequence[Path]) -> Case:
        """A baseline's case, from its tokens and the reference's logits at each step."""
        script = Script(self.writer, prompts)
        if len(logits) != len(script.calls):
            raise EpauditError("the baseline has other steps than this model takes; record again")
        case = self._case(
            script, Run(self.loop.configuration, Workload(script.calls), tuple(logits))
        )
        self._consistency = case.executor.start(
            lambda: consistency.check_export(case, case.answered_again())
        )
        return case

    def _case(self, script: Script, expected: Run) -> LoopCase:
        (limits := Limits(self.options.atol, self.options.rtol, logits=True)).check(
            [self.loop.wiring.logits]
        )
        return LoopCase.made(self.loop, script, expected, limits)

    def looked_into(
        self,
        case: Case,
        checks: Sequence[Check],
        is_news: IsNews = lambda check: True,
        cuts: Case | None = None,
    ) -> tuple[list[Check], Search]:
        """A broken export is a fault of every target that ran."""
        assert isinstance(case, LoopCase)
        options, executor = self.options, case.executor
        for check in checks:
            self._generations[check.target.label] = executor.start(
                generation_of, case, check.judgement
            )
        found = self.consistency
        for job in self._generations.values():  # before any budget begins
            outcome(job)
        suspects = [
            c for c in checks if c.verdict.needs_explaining and options.explain and is_news(c)
        ]
        examination = Examination(
            cuts if isinstance(cuts, LoopCase) else case, self.subject, options
        )
        checks = examination.of(checks, suspects)
        checks = explained(case, checks, options, lambda check: False)
        if found.fault:
            with executor.within(options.explain_budget):
                lead = consistency.explained(found.fault, options.explain)
            checks = [
                c if c.verdict is Verdict.SKIPPED else replace(c, leads=(*c.leads, lead))
                for c in checks
            ]
        examination.search.warnings += [found.warning] * bool(found.warning)
        return checks, examination.search

    def with_meaning(self, result: TargetResult, case: Case, check: Check) -> TargetResult:
        """With its tokens."""
        assert isinstance(case, LoopCase)
        return with_generation(result, case, check, outcome(self._generations[check.target.label]))

    def finished(
        self,
        case: Case,
        checks: Sequence[Check],
        search: Search,
        amend: Amend = lambda check, result: result,
    ) -> Audited:
        """With the prompts as its samples."""
        assert isinstance(case, LoopCase)
        audited = super().finished(case, checks, search, amend)
        return replace(audited, audit=with_prompts(audited.audit, case.script))

    def coverage(self, case: Case, checks: Sequence[Check], search: Search) -> Coverage:
        """Of the loop."""
        assert isinstance(case, LoopCase)
        script, unchecked = case.script, self.consistency.unchecked
        covered = [f"{script.steps} steps of each"]
        batch = "a batch" if self.loop.wiring.hears else f"a batch with {self.writer.pads} padding"
        covered += [
            batch if c.width else c.label for c in script.chains if c.width or c.rows[0].long
        ]
        covered += [consistency.CHECKED] * (not unchecked)
        missed = [
            *self._missed(script),
            *[f"{consistency.CHECKED} ({unchecked})"] * bool(unchecked),
        ]
        return Coverage(variations=tuple(covered), not_checked=tuple(missed))

    def _missed(self, script: Script) -> Iterator[str]:
        wiring, model = self.loop.wiring, self.subject.model
        assert isinstance(model, Export)
        if script.prompts.built_in:
            yield "real speech" if wiring.hears else "your own prompts"
        if not script.chains[-1].width:
            yield "a padded batch"
        longest = max(len(prompt.given) for prompt in script.prompts.each) + script.steps - 1
        if wiring.window and longest <= wiring.window:
            yield f"lengths past the window of {wiring.window:,}"
        if model.others:
            yield some_of(model.others, 3)
        if not self.options.deep:
            yield "what --deep adds"
