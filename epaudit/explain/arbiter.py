"""Says which side is wrong, by running the culprit as the ONNX specification defines it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from epaudit.explain.culprit import Cut
from epaudit.model.weights import weight_bytes
from epaudit.records import Rounding, Side, Verdict
from epaudit.runtime.bench import Bench
from epaudit.runtime.process import Failure, Process
from epaudit.verdict.judge import worst_verdict

_SECONDS = 30
_MAX_WEIGHT_BYTES = 256 << 20


@dataclass(frozen=True)
class Ruling:
    side: Side
    words: str
    values: Path | None = None  # the specification's outputs


class Arbiter:
    """Starts at once, so that onnx loads while the search goes on."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._process = self._launch()

    def _launch(self) -> Process:
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        return self.bench.launch(
            [sys.executable, "-P", "-m", "epaudit.explain.evaluator"], variables
        )

    def rule(self, cut: Cut, rounding: Rounding) -> Ruling:
        trial, seen = cut.trial, cut.observation
        if seen.symptom in ("crash", "hang"):
            return Ruling("target", f"a {seen.symptom} is never right")
        if seen.verdict is Verdict.UNSTABLE:
            return Ruling("unknown", "")
        assert trial.subject.proto
        if weight_bytes(trial.subject.proto) > _MAX_WEIGHT_BYTES:
            return Ruling("unknown", "the culprit is too large for onnx.reference")
        if not self._process.alive:
            self._process = self._launch()
        values = self.bench.store.new_path(".values")
        request = {
            "do": "run",
            "model": trial.subject.path,
            "inputs": trial.inputs,
            "output": values,
        }
        try:
            self.bench.ask(self._process, request, "run", _SECONDS)
        except Failure as failure:
            return Ruling(
                "unknown", f"onnx.reference cannot run the culprit ({failure.message[:80]})"
            )

        def agrees(got: Path | None, at: Rounding) -> bool:
            return (
                got is not None
                and worst_verdict(trial.judge.judge(trial.inputs, values, got, at)).clean
            )

        reference, target = agrees(trial.expected, "fp32"), agrees(seen.got, rounding)
        if reference == target:
            return Ruling(
                "unknown", f"onnx.reference agrees with {'both' if target else 'neither'}"
            )
        if reference:
            return Ruling("target", "onnx.reference agrees with the reference", values)
        return Ruling("reference", "onnx.reference agrees with the target", values)
