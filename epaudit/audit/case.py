"""The samples of an audit, each with what the reference makes of it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from epaudit.audit.refusals import rejected
from epaudit.model.inputs.request import InputRequest, listed
from epaudit.model.inputs.samples import Sample, Sampler
from epaudit.model.inputs.sizes import PLANS
from epaudit.model.signature import input_slots
from epaudit.model.values import Array
from epaudit.records import InputInfo
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Session
from epaudit.runtime.subject import Subject
from epaudit.runtime.transport import read_values
from epaudit.verdict.spread import flatten


@dataclass(frozen=True)
class Answered:
    inputs: tuple[Path]
    expected: Path
    label: str = ""


@dataclass
class Case:
    samples: list[Answered]
    inputs: tuple[InputInfo, ...]
    generated: bool = False
    warnings: list[str] = field(default_factory=list)


def sample_case(subject: Subject, session: Session, request: InputRequest) -> Case:
    """Generated sizes follow the first plan that the reference accepts."""
    slots = input_slots(subject.proto) if subject.proto else session.inputs
    sampler = Sampler(subject.proto, slots, request)
    refusals: dict[object, tuple[Sample, Failure]] = {}
    for plan in PLANS:
        samples = sampler.samples(plan)
        first = next(samples)
        if first.inputs in refusals:
            continue
        case = Case([], first.inputs, bool(first.generated))
        dull: dict[str, str] | None = None
        for sample in itertools.chain([first], samples):
            inputs = (subject.bench.save(sample.values),)
            try:
                case.samples.append(Answered(inputs, session.run(inputs), sample.label))
            except Failure as failure:
                if not sample.generated or not session.alive or case.samples:
                    raise rejected(sample, slots, failure) from failure
                refusals[first.inputs] = sample, failure
                break
            dull = _dull_outputs(case.samples[-1].expected, dull)
        else:
            for kind in dict.fromkeys((dull or {}).values()):
                names = listed(name for name, its in (dull or {}).items() if its == kind)
                case.warnings.append(
                    f"the reference's {names} is {kind}, so agreement on it proves little; give "
                    "other --inputs"
                )
            if ignored := sampler.gatherer.ignored:
                case.warnings.append(
                    f"the model has no input for {listed(ignored)}, which was left out"
                )
            return case
    sample, first_failure = next(iter(refusals.values()))
    raise rejected(sample, slots, first_failure)


def _dull_outputs(expected: Path, so_far: dict[str, str] | None) -> dict[str, str]:
    """The outputs that have been empty, constant or all NaN in every sample."""
    kinds = {name: _dullness(flatten(v).array) for name, v in read_values(expected, so_far).items()}
    return {name: kind for name, kind in kinds.items() if kind}


def _dullness(array: Array) -> str:
    flat = array.reshape(-1)
    if not flat.size:
        return "empty"
    if flat[0] != flat[0]:
        return "" if np.any(flat == flat) else "all NaN"
    is_constant = flat.size > 1 and np.all(flat[:1024] == flat[0]) and np.all(flat == flat[0])
    return "constant" if is_constant else ""
