"""Adds patterns and pictures to the worst outputs of a judgement."""

from msgspec.structs import replace

from epaudit.core.run import Run
from epaudit.core.stored import read_values
from epaudit.records import OutputResult, Verdict, badness
from epaudit.verdict.judge import Judgement
from epaudit.verdict.patterns import find_patterns
from epaudit.verdict.pictures import pictures_of
from epaudit.verdict.spread import flatten

_DESCRIBED = 8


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
        )
    return tuple(results.values())
