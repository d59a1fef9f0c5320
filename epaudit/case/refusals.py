"""Words for a model or a sample that the reference cannot run."""

import re

from epaudit.case.reference import Reference
from epaudit.core.run import Failure
from epaudit.errors import EpauditError
from epaudit.inputs.samples import Sample, dimension_names
from epaudit.model import graph
from epaudit.model.signature import Slot
from epaudit.runtime.probe import start_failure
from epaudit.system import rules
from epaudit.system.machine import describe_machine
from epaudit.text import shape_text

_NEWER = "export it for an older one, or give a newer runtime with --env"
_LOAD_ADVICE = (
    (r"Unsupported model IR version", f"its IR version is too new; {_NEWER}"),
    (
        r"[Oo]pset \d+ is under development|official released onnx opset",
        f"its opset, {{opset}}, is too new; {_NEWER}",
    ),
    (r"TRT\b.* is not a registered", "it is a TensorRT plugin; give --reference tensorrt"),
    (
        r"not a registered function/op|No Op registered",
        "give the operator's library with --custom-ops",
    ),
    (r"Could not find an implementation|Failed to find kernel|Kernel not found", None),
    (r"two nodes with same node name", "give each node its own name, or none"),
    (
        r"complex|not currently registered or supported",
        "ONNX Runtime has no such type; export it without",
    ),
)


def unusable(reference: Reference, failure: Failure, name: str) -> EpauditError:
    """For a reference that does not open the model `name`."""
    executor, configuration = reference.executor, reference.configuration
    if broken := start_failure(executor, configuration):
        machine = describe_machine(executor.graphics(), None)
        runtime = executor.installed(configuration).runtime
        reason, fix = rules.why_not_started(
            rules.Facts(machine, runtime, configuration.traits, broken)
        )
        fix = "check the --custom-ops library" if configuration.custom_ops else fix
        return EpauditError(f"the reference does not start: {reason}; {fix or rules.SEE_THE_LOG}")
    if failure.kind == "Idle":
        return EpauditError(
            f"--reference {configuration.traits.key} takes no node of this model; pick another"
        )
    opset = graph.opset(reference.proto) if reference.proto else None
    advice = "fix the model, or try another release with --env"
    for pattern, words in _LOAD_ADVICE:
        if re.search(pattern, failure.message):
            advice = (words or "").format(opset=opset) or (
                f"opset {opset} is too old; convert it with onnx.version_converter"
                if opset and opset < 7
                else "the reference has no kernel for it; pick one that has, as in --reference cuda"
            )
            break
    said = re.sub(r"ONNX Runtime only \*guarantees.*(?=Current official)", "", failure.message)
    return EpauditError(f"the reference cannot load {name}: {said.rstrip('.')}. {_capital(advice)}")


def rejected(sample: Sample, slots: list[Slot], failure: Failure) -> EpauditError:
    """For a sample that the reference does not run."""
    shapes = ", ".join(f"{info.name} {shape_text(info.shape)}" for info in sample.inputs)
    generated = [slot for slot in slots if slot.name in sample.generated]
    flags = []
    if names := dimension_names(generated):
        flags.append(f"--dim {names[-1]}=N")
    flags += [f"--shape {slot.name}=AxB" for slot in generated if slot.dynamic][:1]
    flags += [f"--range {slot.name}=LO:HI" for slot in generated if "int" in slot.dtype][:2]
    if failure.kind == "Unwrappable":
        advice = "cast that output to float32 in the model"
    elif failure.symptom == "crash":
        advice = "audit this release against another, as in --env onnxruntime==1.32.0 -t cpu@ENV"
    elif generated:
        advice = f"give {', '.join(flags)}{' or ' if flags else ''}real inputs with --inputs"
    else:
        advice = "check the inputs' shapes and values"
    if failure.symptom == "hang":
        advice += ", or raise --timeout"
    kind = "generated" if generated else "given"
    return EpauditError(
        f"the reference cannot run the {kind} inputs ({shapes}): {failure.message.rstrip('.')}. "
        f"{_capital(advice)}"
    )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
