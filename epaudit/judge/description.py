"""Adds patterns, pictures and values to the worst outputs of a judgement."""

import numpy as np

from epaudit.backends import Run, read_values
from epaudit.base import replace
from epaudit.judge.judgement import Judgement
from epaudit.judge.patterns import find_patterns
from epaudit.judge.pictures import pictures_of
from epaudit.judge.spread import flatten
from epaudit.model.values import Array
from epaudit.records import OutputResult, Verdict, WrongValue, badness

_DESCRIBED, _VALUES = 8, 5


def described(reference: Run, judgement: Judgement, pictures: bool) -> tuple[OutputResult, ...]:
    """Each output at its worst. `pictures` asks for them of noise too."""
    results = {result.name: result for result in judgement.outputs}
    for result in sorted(judgement.outputs, key=badness, reverse=True)[:_DESCRIBED]:
        if result.verdict.clean and not (pictures and result.verdict is Verdict.NOISE):
            continue
        name = result.name
        files = reference.by_sample[result.sample], judgement.run.outputs[judgement.calls[name]]
        expected, got = (flatten(read_values(file, {name}).get(name)).array for file in files)
        # A user's limit can be exceeded by pure rounding, which has no pattern.
        is_fault = result.verdict is Verdict.DIVERGED and result.basis != "limit"
        results[name] = replace(
            result,
            patterns=find_patterns(expected, got, result) if is_fault else (),
            pictures=pictures_of(expected, got, result.worst_index),
            values=() if result.verdict.clean else _worst_values(expected, got, result),
        )
    return tuple(results.values())


def _worst_values(expected: Array, got: Array, result: OutputResult) -> tuple[WrongValue, ...]:
    if expected.shape != got.shape or result.reordered:
        return ()
    first, second = expected.reshape(-1), got.reshape(-1)
    found = np.flatnonzero((first != second) & ((first == first) | (second == second)))
    if first.dtype.kind != "O" and found.size > _VALUES:
        with np.errstate(all="ignore"):
            wide = np.result_type(np.float32, first.dtype if first.dtype.kind != "V" else "f4")
            errors = np.nan_to_num(np.abs(second[found].astype(wide) - first[found]), nan=np.inf)
        largest = np.argpartition(errors, -_VALUES)[-_VALUES:]
        found = found[largest[np.argsort(-errors[largest], kind="stable")]]
    places = [tuple(map(int, np.unravel_index(n, expected.shape))) for n in found[:_VALUES]]
    places = [result.local.index] if result.local else places
    return tuple(
        WrongValue(index=at, expected=str(expected[at])[:80], got=str(got[at])[:80])
        for at in places
    )
