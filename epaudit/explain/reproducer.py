"""Writes a fault as a folder that runs without epaudit, and runs it before it is offered."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
from onnx import ModelProto

from epaudit.backends import (
    Call,
    Network,
    Run,
    RunFailed,
    Runner,
    Target,
    Workload,
    logs,
    read_values,
)
from epaudit.backends.networks import edited
from epaudit.backends.worker import wire
from epaudit.backends.workers import launch_script
from epaudit.base import EpauditError, replace, shape_text
from epaudit.base.privacy import hide_variables, redact
from epaudit.explain.cuts import FEW
from epaudit.explain.finding import Finding
from epaudit.inputs.saving import write_npz
from epaudit.judge import answered, check
from epaudit.model import graph
from epaudit.model.anonymous import SMALL, Anonymizer, random_like, without_notes
from epaudit.model.cutting import tapped
from epaudit.model.halving import original_name
from epaudit.model.listing import listing
from epaudit.model.values import Array, Values, in_numpy, name_of
from epaudit.model.weights import save_model
from epaudit.records import OutputResult
from epaudit.report.anonymous import impersonal
from epaudit.report.bundle import Reproducer

_ANONYMOUS_TRIES, _PRINTED_LINES = 5, 40
_SLOWEST_START = 10  # seconds that the script may take beyond the audit's own timeout


def build_reproducer(runner: Runner, found: Finding, anonymous: bool) -> Reproducer:
    """With `anonymous`, its weights and inputs are random."""
    try:
        if not found.reproducible:
            raise EpauditError("a fresh session does not show the fault")
        shown, contents = (
            _anonymous(runner, found) if anonymous else (found.smallest, _contents(found))
        )
        wrong, right = shown.target, None
        if found.ruling.side == "reference":
            wrong, right = shown.case.model.reference, found.ruling.values
        # Where another build may pick other kernels, this one's are part of the evidence.
        engines = shown.judgement.run.engines if found.kind == "tactic" else None
        script, written = _write(runner, shown, wrong.on(shown.case.tested), right, engines)
        contents += ", with that build's engine and timings" * bool(engines)
        contents += ", with your engine" * bool(wrong.engine)
        if found.provoked_by and not anonymous:
            whole = read_values(found.provoked_by.call.inputs)
            write_npz(script.with_name("trigger.npz"), [dict(_arrays(whole))])
            contents += ", with the model's inputs that provoke it"
        process = launch_script(runner, wrong, script, answers=False)
        if (code := process.exit_code(4 * _SLOWEST_START + 2 * runner.timeout)) != 1:
            raise EpauditError(f"the script did not show the fault when it was run (exit {code})")
    except (EpauditError, RunFailed) as error:
        return Reproducer(None, f"no model, inputs or script, since {redact(str(error))}")
    lines = logs.plain(process.log()).replace(f"{written.folder}{os.sep}", "").splitlines()
    printed = "\n".join(lines[-_PRINTED_LINES:])
    return replace(written, contents=contents, printed=redact(hide_variables(printed)))


def _contents(found: Finding) -> str:
    case = found.smallest.case
    samples = f"{count} samples" if (count := len(case.workload.samples)) > 1 else "one sample"
    if case.copy:
        nodes = f"{case.copy.nodes} nodes of your copy and {case.model.nodes} of its original"
        return f"{nodes}, with their weights and names, and the values of {samples}"
    if case.model.whole is None:
        return f"your whole model with its weights and names, and the values of {samples}"
    return (
        f"{case.model.nodes} of your model's nodes with their weights and names, and the "
        f"values that go into and out of them for {samples}"
    )


def _anonymous(runner: Runner, found: Finding) -> tuple[Finding, str]:
    source, whole = found.smallest, found.case.model.proto
    network, workload = source.case.model, source.case.workload
    if (
        whole is None
        or source.case.copy
        or source.target.engine
        or found.ruling.side == "reference"
    ):
        raise EpauditError("this fault cannot be checked again with random values")
    private = graph.input_dependents(whole.graph, through_shapes=False)
    given = source.target.backend.untied(source.target)
    given = replace(given, session=impersonal(given.session))  # others can name the user's nodes
    for attempt in range(_ANONYMOUS_TRIES):
        random = np.random.default_rng(attempt)
        anonymizer = Anonymizer(random, keep_scalars=attempt > 0)
        copy, calls = network.of(anonymizer.model(network.graph)), {}
        for call in workload.samples:
            values: Values = {}
            for name, array in _arrays(read_values(call.inputs, _fed(network))).items():
                is_shape = name not in private and array.dtype.kind == "i" and array.size <= SMALL
                values[anonymizer.names[name]] = array if is_shape else random_like(array, random)
            calls[call] = Call((runner.save(values),), call.sample)
        try:
            case = answered(
                runner, copy, replace(workload, calls=tuple(calls[c] for c in workload.calls))
            )
        except RunFailed:
            continue
        seen = check(runner, case, given)
        if seen.against(source.judgement) == "same":
            kinds = "axes, sizes and single numbers" if attempt else "axes and sizes"
            return Finding(case, seen), (
                f"the operator types, attributes and shapes of {copy.nodes} nodes, and "
                f"{anonymizer.kept} small constants ({kinds}); weights and inputs are random, "
                "and names are replaced"
            )
    raise EpauditError("the fault does not survive random weights and inputs")


def _fed(network: Network) -> set[str] | None:
    return {value.name for value in network.proto.graph.input} if network.proto else None


def _arrays(values: Values) -> dict[str, Array]:
    arrays = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and in_numpy(name_of(v))}
    if len(arrays) < len(values):
        raise EpauditError("its inputs or outputs are of a kind that a .npz file cannot hold")
    return arrays


def _write(
    runner: Runner, shown: Finding, wrong: Target, right: Path | None, engines: Path | None
) -> tuple[Path, Reproducer]:
    """`wrong` is how the script runs the model, and `right` is what it should get, if known."""
    case, fault, network = shown.case, shown.judgement, wrong.network
    if wrong.custom_ops:
        raise EpauditError("it would need your custom-op library")
    (folder := runner.store.new_path("")).mkdir()
    model = folder / ("model.onnx" if network.proto else "model.ort")
    text = ""
    if network.proto:
        save_model(run_as := without_notes(edited(runner, wrong)), model)
        worst = next(call for call in case.workload.samples if call.sample == fault.sample)
        (folder / "model.txt").write_text(text := _listing(runner, network, run_as, worst), "utf-8")
    else:
        shutil.copyfile(network.source.file, model)
    if case.copy:
        save_model(without_notes(case.model.graph), folder / "original.onnx")
    files = {call.sample: f"earlier{n}.npz" for n, call in enumerate(case.workload.samples, 1)}
    files[fault.sample] = "inputs.npz"
    for call in case.workload.samples:
        inputs = _arrays(read_values(call.inputs, _fed(network)))
        write_npz(folder / files[call.sample], [dict(inputs)])
    expected = _arrays(read_values(right or case.answers.by_sample[fault.sample]))
    write_npz(folder / "expected.npz", [dict(expected)])
    # The folders that options name are the user's, and mean nothing on another machine.
    options, session = (
        {key: value for key, value in settings.items() if not Path(value).anchor}
        for settings in (wrong.options, wrong.session)
    )
    unknown = wrong.backend.private_keys(runner, wrong)
    session = {key: value for key, value in session.items() if key not in unknown}
    plain = replace(wrong, options=options, session=session)
    raised = fault.failure if fault.symptom == "error" else None
    bad = [o for o in fault.outputs if not o.verdict.clean and o.sample == fault.sample]
    settings = {
        "model": model.name,
        "calls": [files[call.sample] for call in case.workload.calls],
        "concurrency": case.workload.concurrency,
        "raises": raised and [word for word in raised.keywords if redact(word) == word],
        "timeout": runner.timeout + _SLOWEST_START,
        "limits": {output.name: _limit(output, expected[output.name]) for output in bad},
    }
    run = Run(plain, case.workload, engines=engines)
    script = plain.backend.reproducer(runner, folder, run, settings)
    has_one_call = len(case.workload.calls) == 1
    command = _command(plain, model.name) + " --against original.onnx" * bool(case.copy)
    return script, Reproducer(folder, "", graph=text, command=command * has_one_call)


def _limit(output: OutputResult, expected: Array) -> dict[str, object]:
    """What rounding allows; or half of the error, if neither plain norm shows the fault."""
    if output.local:
        return {"at": output.local.index, "max": output.local.allowed}
    error = output.max_error or 0.0
    if expected.dtype.kind != "f":
        differing = (output.relative_error or 0.0) * expected.size
        return {"max": 0.0, "l2": min(output.allowed_l2 or 0.0, (differing / 2) ** 0.5)}
    finite = expected[np.isfinite(expected)].astype(np.float64)
    size = float(np.linalg.norm(finite))
    if output.allowed_max is None:  # the fault is a shape or a NaN, so any close value will do
        return {"max": 0.05 * float(np.abs(finite).max(initial=0)), "l2": 0.05 * size}
    l2 = output.allowed_l2 or size
    if error > output.allowed_max or (output.relative_error or 0.0) * size > l2:
        return {"max": output.allowed_max, "l2": l2}
    return {"max": output.allowed_max, "l2": (output.relative_error or 0.0) * size / 2}


def _listing(runner: Runner, network: Network, run_as: ModelProto, call: Call) -> str:
    """With the shapes that the values have in this call."""
    files = list(call.inputs)
    if (network.nodes or 0) <= FEW:
        files += runner.run(network.rewrite(tapped(network.graph)), Workload((call,))).outputs
    entries = (item for file in reversed(files) for item in wire.manifest(file).items())
    seen = {n: f"{e['dtype']} {shape_text(e['shape'])}" for n, e in entries if e and "shape" in e}
    made = graph.values_of(run_as.graph.node)
    halved = {n: seen[original_name(n)] for n in made - seen.keys() if original_name(n) in seen}
    return listing(run_as, seen | {n: t.replace("float32", "float16") for n, t in halved.items()})


def _command(target: Target, model: str) -> str:
    """That audits the reproducer's own files."""
    precision = "fp32" if target.converts and target.traits.converts else target.precision
    words = ["epaudit", "compare", model, "--inputs", "inputs.npz"]
    flag, name = ("--engine", "model.engine") if target.engine else ("-t", target.traits.name)
    words += [flag, f"{name}:{precision}", *["--binding"] * target.binding]
    for flag, values in (("-O", target.options), ("-S", target.session)):
        words += [part for key, value in values.items() for part in (flag, f"{key}={value}")]
    return shlex.join(words)
