"""Gathers one target's verdicts over the samples, and describes its worst outputs."""

from pathlib import Path

from msgspec.structs import replace

from epaudit.audit.case import Case
from epaudit.explain.lab import Observation, judged
from epaudit.records import OutputResult, Rounding, SampleResult, Verdict, badness
from epaudit.runtime.transport import read_values
from epaudit.verdict.judge import Judge
from epaudit.verdict.patterns import find_patterns
from epaudit.verdict.pictures import pictures_of
from epaudit.verdict.spread import flatten

_DESCRIBED = 8  # outputs that get patterns and pictures


class Tally:
    def __init__(self, case: Case, judge: Judge, rounding: Rounding, keep_all: bool) -> None:
        self.case, self.judge, self.rounding, self.keep_all = case, judge, rounding, keep_all
        self.files: dict[int, Path] = {}
        self.samples: list[SampleResult] = []
        self.worst = Observation(Verdict.IDENTICAL)
        self.worst_sample = 0
        self._outputs: dict[str, tuple[OutputResult, Path]] = {}

    def add(self, number: int, got: Path, names: set[str] | None = None) -> None:
        """A sample may be added twice, when a target does not repeat itself."""
        sample = self.case.samples[number]
        outputs = self.judge.judge(sample.inputs, sample.expected, got, self.rounding)
        outputs = tuple(
            replace(o, sample=number) for o in outputs if names is None or o.name in names
        )
        seen = judged(outputs, got)
        if not self.worst.outputs or max(map(badness, outputs)) > max(
            map(badness, self.worst.outputs)
        ):
            self.worst, self.worst_sample = seen, number
        for output in outputs:
            if output.name not in self._outputs or badness(output) > badness(
                self._outputs[output.name][0]
            ):
                self._outputs[output.name] = output, got
        if number == len(self.samples):
            self.files[number] = got
            self.samples.append(
                SampleResult(label=sample.label, verdict=seen.verdict, relative_error=seen.error)
            )
            needed = got in (self.worst.got, *(file for _, file in self._outputs.values()))
            if 0 < number < len(self.case.samples) - 1 and not needed and not self.keep_all:
                self.files.pop(number).unlink()

    def outputs(self, pictures: bool) -> tuple[OutputResult, ...]:
        """Each output at its worst."""
        results = {name: result for name, (result, _) in self._outputs.items()}
        for result in sorted(results.values(), key=badness, reverse=True)[:_DESCRIBED]:
            if result.verdict.clean and not (pictures and result.verdict is Verdict.NOISE):
                continue
            files = (self.case.samples[result.sample].expected, self._outputs[result.name][1])
            expected, got = (
                flatten(read_values(f, {result.name}).get(result.name)).array for f in files
            )
            # A user's limit can be passed by pure rounding, which has no pattern.
            is_fault = result.verdict is Verdict.DIVERGED and result.basis != "limit"
            results[result.name] = replace(
                result,
                patterns=find_patterns(expected, got, result) if is_fault else (),
                pictures=pictures_of(expected, got, result.worst_index),
            )
        return tuple(results.values())

    def reason(self) -> str:
        worst = max(self.worst.outputs, key=badness)
        if self.worst.verdict is Verdict.IDENTICAL:
            return "bit for bit the reference"
        label = self.case.samples[self.worst_sample].label or f"sample {self.worst_sample}"
        where = f" ({label})" if len(self.case.samples) > 1 and not worst.verdict.clean else ""
        return worst.reason if worst.verdict.clean else f"{worst.name}: {worst.reason}{where}"

    def notes(self) -> list[str]:
        if all(result.basis != "fallback" for result, _ in self._outputs.values()):
            return []
        problem = self.judge.envelope.problem or "every rounded run changed the output's shape"
        return [
            f"no envelope could be built ({problem}), so a fixed tolerance for {self.rounding} "
            "was used"
        ]
