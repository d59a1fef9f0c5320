"""Writes a fault as a folder that runs without epaudit, and runs it before it is offered."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np

from epaudit.case.case import Case
from epaudit.case.cuts import FEW
from epaudit.case.reference import Reference
from epaudit.core.configuration import Configuration
from epaudit.core.run import Call, RunFailed, Workload
from epaudit.core.stored import read_values
from epaudit.errors import EpauditError
from epaudit.explain.investigation import Explanation
from epaudit.explain.triggers import Shown
from epaudit.explain.trtexec import write_trtexec
from epaudit.frozen import replace
from epaudit.inputs.saving import write_npz
from epaudit.model import graph
from epaudit.model.anonymous import SMALL, Anonymizer, random_like, without_notes
from epaudit.model.cutting import tapped
from epaudit.model.halving import original_name
from epaudit.model.listing import listing
from epaudit.model.proto import ModelProto
from epaudit.model.values import Array, Values, in_numpy, name_of
from epaudit.model.weights import save_model
from epaudit.privacy import hide_variables, redact
from epaudit.records import OutputResult
from epaudit.report.anonymous import impersonal
from epaudit.report.bundle import Reproducer
from epaudit.runtime import logs
from epaudit.runtime.launching import SCRIPTS
from epaudit.runtime.settings import dynamic_shapes, settings_of
from epaudit.runtime.vetting import unknown_keys
from epaudit.runtime.workers import launch_script
from epaudit.text import shape_text
from epaudit.worker import wire

_ANONYMOUS_TRIES, _PRINTED_LINES = 5, 40
_SLOWEST_START = 10  # seconds that the script may take beyond the audit's own timeout


def build_reproducer(found: Explanation, anonymous: bool) -> Reproducer:
    """With `anonymous`, its weights and inputs are random."""
    executor = found.shown.case.executor
    try:
        if not found.reproducible:
            raise EpauditError("a fresh session does not show the fault")
        shown, contents = _anonymous(found) if anonymous else (found.smallest, _contents(found))
        wrong = shown.fault.run.configuration.uncached
        if found.ruling.side == "reference":
            wrong = shown.case.reference.prepared(shown.case.reference.configuration)
        right = found.ruling.values if found.ruling.side == "reference" else None
        written = _write(shown, wrong, right)
        assert written.folder
        script = written.folder / "reproduce.py"
        if found.trigger and not anonymous:
            whole = read_values(found.trigger.answered.call.inputs)
            write_npz(script.with_name("trigger.npz"), [dict(_arrays(whole))])
            contents += ", with the model's inputs that provoke it"
        process = launch_script(executor, wrong, script, answers=False)
        if (code := process.exit_code(4 * _SLOWEST_START + 2 * executor.timeout)) != 1:
            raise EpauditError(f"the script did not show the fault when it was run (exit {code})")
    except (EpauditError, RunFailed) as error:
        return Reproducer(None, f"no model, inputs or script, since {redact(str(error))}")
    lines = logs.plain(process.log()).replace(f"{written.folder}{os.sep}", "").splitlines()
    printed = "\n".join(lines[-_PRINTED_LINES:])
    return replace(written, contents=contents, printed=redact(hide_variables(printed)))


def _contents(found: Explanation) -> str:
    case = found.smallest.case
    samples = f"{count} samples" if (count := len(case.workload.samples)) > 1 else "one sample"
    if case.copy:
        nodes = f"{case.copy.nodes} nodes of your copy and {case.reference.nodes} of its original"
        return f"{nodes}, with their weights and names, and the values of {samples}"
    if case.reference.whole is None:
        return f"your whole model with its weights and names, and the values of {samples}"
    return (
        f"{case.reference.nodes} of your model's nodes with their weights and names, and the "
        f"values that go into and out of them for {samples}"
    )


def _anonymous(found: Explanation) -> tuple[Shown, str]:
    source, whole = found.smallest, found.shown.case.reference.proto
    reference, workload = source.case.reference, source.case.workload
    if (
        reference.proto is None
        or whole is None
        or source.case.copy
        or found.ruling.side == "reference"
    ):
        raise EpauditError("this fault cannot be checked again with random values")
    private = graph.input_dependents(whole.graph, through_shapes=False)
    given = source.fault.run.configuration
    # Other settings can name the user's nodes and dimensions.
    options = {key: value for key, value in given.options.items() if "_shapes" not in key}
    given = replace(given, session=impersonal(given.session), options=options, cache=None)
    for attempt in range(_ANONYMOUS_TRIES):
        random = np.random.default_rng(attempt)
        anonymizer = Anonymizer(random, keep_scalars=attempt > 0)
        copy, calls = reference.of(anonymizer.model(reference.proto)), {}
        for call in workload.samples:
            values: Values = {}
            for name, array in _arrays(read_values(call.inputs, _fed(reference))).items():
                is_shape = name not in private and array.dtype.kind == "i" and array.size <= SMALL
                values[anonymizer.names[name]] = array if is_shape else random_like(array, random)
            calls[call] = Call((copy.executor.save(values),), call.sample)
        try:
            case = Case.of(copy, replace(workload, calls=tuple(calls[c] for c in workload.calls)))
        except RunFailed:
            continue
        seen = case.check(given)
        if seen.against(source.fault) == "same":
            kinds = "axes, sizes and single numbers" if attempt else "axes and sizes"
            return Shown(case, seen), (
                f"the operator types, attributes and shapes of {copy.nodes} nodes, and "
                f"{anonymizer.kept} small constants ({kinds}); weights and inputs are random, "
                "and names are replaced"
            )
    raise EpauditError("the fault does not survive random weights and inputs")


def _fed(reference: Reference) -> set[str] | None:
    return {value.name for value in reference.proto.graph.input} if reference.proto else None


def _arrays(values: Values) -> dict[str, Array]:
    arrays = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and in_numpy(name_of(v))}
    if len(arrays) < len(values):
        raise EpauditError("its inputs or outputs are of a kind that a .npz file cannot hold")
    return arrays


def _write(shown: Shown, wrong: Configuration, right: Path | None) -> Reproducer:
    """`wrong` is how the script runs the model, and `right` is what it should get, if known."""
    case, fault = shown.case, shown.fault
    reference, executor = case.tested, case.executor
    if wrong.custom_ops:
        raise EpauditError("it would need your custom-op library")
    (folder := executor.store.new_path("")).mkdir()
    model = folder / ("model.onnx" if reference.proto else "model.ort")
    text = ""
    if reference.proto:
        save_model(run_as := without_notes(reference.edited(wrong)), model)
        worst = next(call for call in case.workload.samples if call.sample == fault.sample)
        (folder / "model.txt").write_text(text := _listing(reference, run_as, worst), "utf-8")
    else:
        shutil.copyfile(wrong.model, model)
    if case.copy:
        save_model(without_notes(case.reference.graph), folder / "original.onnx")
    files = {call.sample: f"earlier{n}.npz" for n, call in enumerate(case.workload.samples, 1)}
    files[fault.sample] = "inputs.npz"
    for call in case.workload.samples:
        inputs = _arrays(read_values(call.inputs, _fed(reference)))
        write_npz(folder / files[call.sample], [dict(inputs)])
        if call.sample == fault.sample and wrong.traits.profiles:
            write_trtexec(folder, wrong, inputs, dynamic_shapes(wrong, call))
    expected = _arrays(read_values(right or case.expected.by_sample[fault.sample]))
    write_npz(folder / "expected.npz", [dict(expected)])
    # The folders that options name are the user's, and mean nothing on another machine.
    options, session = (
        {key: value for key, value in settings.items() if not Path(value).anchor}
        for settings in (wrong.options, wrong.session)
    )
    unknown = unknown_keys(executor, [wrong])
    session = {key: value for key, value in session.items() if key not in unknown}
    plain = replace(wrong, options=options, session=session)
    raised = fault.failure if fault.symptom == "error" else None
    bad = [o for o in fault.outputs if not o.verdict.clean and o.sample == fault.sample]
    settings = {
        "model": model.name,
        **settings_of(plain, executor.installed(plain), case.workload.samples),
        "variables": wrong.variables,
        "libraries": wrong.traits.libraries,
        "calls": [files[call.sample] for call in case.workload.calls],
        "concurrency": case.workload.concurrency,
        "raises": raised and [word for word in raised.keywords if redact(word) == word],
        "timeout": executor.timeout + _SLOWEST_START,
        "limits": {output.name: _limit(output, expected[output.name]) for output in bad},
    }
    (folder / "case.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    for name in ("reproduce.py", "session.py", "libraries.py", "stack.py"):
        shutil.copyfile(SCRIPTS / name, folder / name)
    has_one_call = len(case.workload.calls) == 1
    command = _command(plain, model.name) + " --against original.onnx" * bool(case.copy)
    return Reproducer(folder, "", graph=text, command=command * has_one_call)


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


def _listing(reference: Reference, run_as: ModelProto, call: Call) -> str:
    """With the shapes that the values have in this call."""
    files = list(call.inputs)
    if reference.proto and (reference.nodes or 0) <= FEW:
        every = reference.rewrite(tapped(reference.proto))
        files += reference.executor.execute(every, Workload((call,))).outputs
    entries = (item for file in reversed(files) for item in wire.manifest(file).items())
    seen = {n: f"{e['dtype']} {shape_text(e['shape'])}" for n, e in entries if e and "shape" in e}
    made = graph.values_of(run_as.graph.node)
    halved = {n: seen[original_name(n)] for n in made - seen.keys() if original_name(n) in seen}
    return listing(run_as, seen | {n: t.replace("float32", "float16") for n, t in halved.items()})


def _command(configuration: Configuration, model: str) -> str:
    """That audits the reproducer's own files."""
    precision = "fp32" if configuration.converts else configuration.precision
    words = ["epaudit", "compare", model, "--inputs", "inputs.npz"]
    words += [
        "-t",
        f"{configuration.traits.key}:{precision}",
        *["--binding"] * configuration.binding,
    ]
    for flag, values in (("-O", configuration.options), ("-S", configuration.session)):
        words += [part for key, value in values.items() for part in (flag, f"{key}={value}")]
    return shlex.join(words)
