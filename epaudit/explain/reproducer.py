"""Writes a fault as a folder that runs without epaudit, and runs it before it is offered."""

import json
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from epaudit.errors import EpauditError
from epaudit.explain.culprit import Cut
from epaudit.explain.investigation import Investigation
from epaudit.explain.lab import Trial
from epaudit.model import graph
from epaudit.model.anonymous import SMALL, Anonymizer, random_like, without_notes
from epaudit.model.inputs.saving import write_npz
from epaudit.model.values import Array, Values, in_numpy, name_of, shape_text
from epaudit.model.weights import save_model
from epaudit.records import OutputResult
from epaudit.runtime.process import Failure
from epaudit.runtime.setups import Setup
from epaudit.runtime.subject import Subject
from epaudit.runtime.transport import read_values
from epaudit.verdict.judge import Judge

_ANONYMOUS_TRIES = 5
_SLOWEST_START = 10  # seconds that the script may take beyond the audit's own timeout


@dataclass(frozen=True)
class Reproducer:
    folder: Path | None  # None if nothing can be offered
    contents: str  # what of the user's is in it, or why there is none


def build_reproducer(found: Investigation, anonymous: bool) -> Reproducer:
    try:
        if not found.reproducible:
            raise EpauditError("a fresh session does not show the fault")
        cut, contents = _anonymous(found) if anonymous else (found.cut, _contents(found.cut))
        folder = _write(found, cut)
        runner = found.lab.runner(_wrong_setup(found))
        code = runner.run_script(
            folder / "reproduce.py", 2 * _SLOWEST_START + found.lab.bench.timeout
        )
        if code != 1:
            raise EpauditError(f"the script did not show the fault when it was run (exit {code})")
    except (EpauditError, Failure) as error:
        return Reproducer(None, f"no model, inputs or script, since {error}")
    return Reproducer(folder, contents)


def _wrong_setup(found: Investigation) -> Setup:
    return found.trial.subject.reference.setup if found.ruling.side == "reference" else found.setup


def _contents(cut: Cut) -> str:
    subject = cut.trial.subject
    if subject.whole is None:
        return "your whole model with its weights and names, one sample's inputs, and its outputs"
    return (
        f"{subject.nodes} of your model's nodes with their weights and names, and the values that "
        "go into and out of them for one sample"
    )


def _anonymous(found: Investigation) -> tuple[Cut, str]:
    source, whole = found.cut.trial, found.trial.subject.proto
    if source.subject.proto is None or whole is None or found.ruling.side == "reference":
        raise EpauditError("this fault cannot be checked again with random values")
    private = graph.dependents(whole.graph, graph.fed_names(whole.graph), through_shapes=False)
    bench, given = found.lab.bench, _arrays(read_values(source.inputs, _fed(source.subject)))
    for attempt in range(_ANONYMOUS_TRIES):
        random = np.random.default_rng(attempt)
        anonymizer = Anonymizer(random, keep_scalars=attempt > 0)
        subject = Subject(source.subject.reference, anonymizer.model(source.subject.proto))
        values: Values = {}
        for name, array in given.items():
            is_shape = name not in private and array.dtype.kind == "i" and array.size <= SMALL
            values[anonymizer.names[name]] = array if is_shape else random_like(array, random)
        inputs = [bench.save(values)]
        try:
            trial = Trial(subject, Judge(subject), inputs, subject.expect(inputs))
        except Failure:
            continue
        seen = found.lab.observe(trial, found.setup)
        if seen.against(found.fault) == "same":
            kinds = "axes, sizes and single numbers" if attempt else "axes and sizes"
            return Cut((), trial, seen), (
                f"the operator types, attributes and shapes of {subject.nodes} nodes, and "
                f"{anonymizer.kept} small constants ({kinds}); weights and inputs are random, "
                "and names are replaced"
            )
    raise EpauditError("the fault does not survive random weights and inputs")


def _fed(subject: Subject) -> set[str] | None:
    return {value.name for value in subject.proto.graph.input} if subject.proto else None


def _arrays(values: Values) -> dict[str, Array]:
    arrays = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and in_numpy(name_of(v))}
    if len(arrays) < len(values):
        raise EpauditError("its inputs or outputs are of a kind that a .npz file cannot hold")
    return arrays


def _write(found: Investigation, cut: Cut) -> Path:
    trial, setup, bench = cut.trial, _wrong_setup(found), found.lab.bench
    if bench.custom_ops:
        raise EpauditError("it would need your custom-op library")
    folder = bench.store.new_path("")
    folder.mkdir()
    subject, name = trial.subject, "model.onnx" if trial.subject.proto else "model.ort"
    if subject.proto:
        save_model(
            without_notes(subject.in_fp16() if setup.converts else subject.proto), folder / name
        )
    else:
        shutil.copyfile(subject.path, folder / name)
    inputs = _arrays(read_values(trial.inputs, _fed(subject)))
    right = found.ruling.values if found.ruling.side == "reference" else None
    expected = _arrays(read_values(right or trial.expected))
    write_npz(folder / "inputs.npz", [dict(inputs)])
    write_npz(folder / "expected.npz", [dict(expected)])
    # The folders that options name are the user's, and mean nothing on another machine.
    plain = replace(setup, options={k: v for k, v in setup.options.items() if not Path(v).anchor})
    settings = plain.settings(found.lab.runner(setup).offer, [subject.dynamic_shapes(trial.inputs)])
    wrong = [output for output in cut.observation.outputs if not output.verdict.clean]
    case = {
        "model": name,
        **{key: value for key, value in settings.items() if key not in ("disabled", "dims")},
        "variables": setup.variables,
        "nvidia": setup.provider.nvidia,
        "raises": cut.observation.symptom == "error",
        "timeout": bench.timeout + _SLOWEST_START,
        "limits": {output.name: _limit(output, expected[output.name]) for output in wrong},
    }
    (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n", encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name("reproduce.py"), folder / "reproduce.py")
    if setup.provider.profiles:
        _write_trtexec(folder, setup, inputs, subject.dynamic_shapes(trial.inputs))
    return folder


def _limit(output: OutputResult, expected: Array) -> dict[str, float]:
    """What rounding allows; or half of the error, if neither plain norm shows the fault."""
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


def _write_trtexec(
    folder: Path, setup: Setup, inputs: dict[str, Array], dynamic: dict[str, tuple[int, ...]]
) -> None:
    def spec(name: str, value: str) -> str:
        return f"'{name}':{value}" if ":" in name else f"{name}:{value}"

    command = ["trtexec", "--onnx=model.onnx", "--exportOutput=outputs.json"]
    command += {"fp32": ["--noTF32"], "tf32": []}.get(
        setup.precision, ["--noTF32", f"--{setup.precision}"]
    )
    if dynamic:
        command.append("--shapes=" + ",".join(spec(n, shape_text(s)) for n, s in dynamic.items()))
    for number, array in enumerate(inputs.values()):
        (folder / f"input_{number}.bin").write_bytes(array.tobytes())
    command.append(
        "--loadInputs=" + ",".join(spec(n, f"input_{i}.bin") for i, n in enumerate(inputs))
    )
    (folder / "trtexec.txt").write_text(shlex.join(command) + "\n", encoding="utf-8")
