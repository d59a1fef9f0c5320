"""Runs ONNX's own node tests, and checks every alarm against the suite's expected values."""

import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from closeness import TOLERANCES, all_close
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

from epaudit import EpauditError, Verdict
from epaudit.backends import Call, RunFailed, Runner, Workload, read_values
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.backends.spec.backend import is_gap, mended
from epaudit.backends.worker import wire
from epaudit.base import replace
from epaudit.explain.finding import Check
from epaudit.judge import Case, answered
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.workflows.audit import audit
from epaudit.workflows.subject import compared

COLUMNS = ("ran", "clean", "unstable", "failed", "real", "false", *map(str, TOLERANCES))
_BATCH = 60
# To confirm a fault, an error must pass the suite's tolerance by this share of the largest value.
# Some cases expect exact zeros, and none allows for a precision below float32.
_SLIGHT, _GROSS = 1e-5, 0.05
_DOUBLE = 1e-11  # the suite's tolerance would pass float64 that was computed in float32

Counted = tuple[str, list[str], str]  # the target, the columns that it counts in, and a remark


@dataclass(frozen=True)
class NodeTest:
    name: str
    folder: Path
    rtol: float
    atol: float


def run(
    options: Options, cases: Path | None, only: str, jobs: int, isolate: bool
) -> Iterator[list[object]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(jobs) as pool:
        tests = list(_written(Path(folder), only, cases))
        is_slow = any("tensorrt" in target for target in options.targets)
        count = jobs if is_slow else -(-len(tests) // _BATCH)
        batches = [tests[start::count] for start in range(count)]
        for target, columns, remark in chain.from_iterable(
            pool.map(_batch, batches, repeat(options), repeat(isolate))
        ):
            counts[target].update(columns)
            if remark:
                print(
                    f"{columns[1]:9}{target.partition('@')[0]:14} {remark[:150]}", file=sys.stderr
                )
    print(f"{cases or f'onnx {onnx.__version__}'} has {len(tests)} cases\n")
    return ([target, *(some[column] for column in COLUMNS)] for target, some in counts.items())


def plain(value: Any) -> Any:
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _stored(folder: Path) -> Iterator[TestCase]:
    """The cases of tensors in an older onnx package's `backend/test/data/node`."""
    for file in sorted(folder.glob("*/model.onnx")):
        model, data = onnx.load(file), file.with_name("test_data_set_0")
        sides = {"input": model.graph.input, "output": model.graph.output}
        if all(value.type.HasField("tensor_type") for value in chain(*sides.values())):
            inputs, outputs = (
                [onnx.load_tensor(data / f"{side}_{n}.pb") for n in range(len(values))]
                for side, values in sides.items()
            )
            name, sets = file.parent.name, [(inputs, outputs)]
            yield TestCase(name, name, None, None, model, sets, "node", rtol=1e-3, atol=1e-7)


def _written(folder: Path, only: str, stored: Path | None = None) -> Iterator[NodeTest]:
    with warnings.catch_warnings(action="ignore"):
        cases = _stored(stored) if stored else collect_testcases(None)
    for case in cases:
        if case.model and case.data_sets and re.search(only, case.name):
            (place := folder / case.name).mkdir(exist_ok=True)
            onnx.save(case.model, place / "model.onnx")
            graph = case.model.graph
            for file, declared, values in zip(
                ("inputs", "expected"), (graph.input, graph.output), case.data_sets[0], strict=True
            ):
                wire.write(
                    place / file, {d.name: plain(v) for d, v in zip(declared, values, strict=True)}
                )
            yield NodeTest(case.name, place, case.rtol, case.atol)


def _batch(tests: list[NodeTest], options: Options, isolate: bool) -> list[Counted]:
    """Clean cases share their workers. Anything else is audited again, alone, as a user would;
    but not on TensorRT, whose workers are slow to start.
    """
    findings: list[Counted] = []
    with Runner(options.timeout) as runner:
        for test in tests:
            try:
                case = _case(runner, test, options)
            except RunFailed:
                continue  # the reference cannot run it
            again, targets = [], plan_targets(runner, case.model, options)
            for each in audit(runner, case, targets, options).checks:
                if isolate or (each.verdict.needs_explaining and not each.target.traits.tunes):
                    again.append(each.target.label)
                else:
                    findings.append(_classified(test, case, each))
            if again:
                findings += _alone(test, replace(options, targets=again, fp16=False))
    return findings


def _case(runner: Runner, test: NodeTest, options: Options) -> Case:
    network = plan_network(runner, load_model(test.folder / "model.onnx"), options)
    workload = Workload((Call((test.folder / "inputs",)),))
    try:
        return answered(runner, network, workload)
    except RunFailed as error:
        if not is_gap(network, error.failure):
            raise
    return answered(runner, mended(network), workload)


def _alone(test: NodeTest, options: Options) -> list[Counted]:
    options = replace(options, inputs=[v] if (v := read_values(test.folder / "inputs")) else [])
    try:
        with Runner(options.timeout) as runner:
            audited = compared(runner, load_model(test.folder / "model.onnx"), options)
            return [_classified(test, audited.case, c) for c in audited.checks]
    except EpauditError as error:
        return [(target, ["", "refused"], f"{test.name}: {error}") for target in options.targets]


def _classified(test: NodeTest, case: Case, each: Check) -> Counted:
    target, seen = each.target, each.judgement
    if seen.verdict is Verdict.SKIPPED:
        return target.label, [], ""
    if seen.failure:
        return target.label, ["ran", "failed"], f"{test.name}: {seen.failure.message}"
    assert seen.got
    suite, ours, theirs = map(
        read_values, (test.folder / "expected", case.answers.outputs[0], seen.got)
    )
    slack = _SLIGHT if target.precision == "fp32" else _GROSS
    right = all_close(suite, ours, test.rtol, test.atol, _SLIGHT) and all_close(
        suite, theirs, test.rtol, test.atol, slack
    )
    is_double = all(getattr(value, "dtype", None) == np.float64 for value in suite.values())
    if is_double and not target.traits.lacks_float64:
        is_exact = [all_close(suite, each, _DOUBLE, _DOUBLE) for each in (ours, theirs)]
        right &= is_exact != [True, False]
    rejected = [str(t) for t in TOLERANCES if right and not all_close(ours, theirs, t, t)]
    if each.verdict.clean:
        return target.label, ["ran", "clean", *rejected], ""
    seen = seen if each.verdict is seen.verdict else each.findings[0].first
    right &= seen.symptom != "shape"  # of a node, which broadcasting can hide in the outputs
    kind = "unstable" if seen.verdict is Verdict.UNSTABLE else "false" if right else "real"
    reason = next(output.reason for output in seen.outputs if output.verdict is seen.verdict)
    return target.label, ["ran", kind, *rejected], f"{test.name}: {reason}"
