"""What a target's logits mean for the text: agreement, KL divergence, and the first flip."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from epaudit.backends import OutOfTime, RunFailed, Runner, read_values
from epaudit.base import replace
from epaudit.generation.greedy import continued, with_tokens
from epaudit.generation.loop import Loop
from epaudit.generation.script import Script
from epaudit.judge.case import Case
from epaudit.judge.judgement import Judgement
from epaudit.model.values import Array
from epaudit.records import Curve, Flip, Generation

_SHOWN = 12  # tokens of each continuation


class _Token(NamedTuple):
    """One row of one step."""

    sample: int
    row: int
    expected: int
    got: int  # -1 where the logits give none
    margin: float
    kl: float

    @property
    def differs(self) -> bool:
        return self.got != self.expected


def generation_of(runner: Runner, case: Case, script: Script, seen: Judgement) -> Generation | None:
    """None where no step was answered."""
    if not (tokens := list(_tokens(case, script, seen))):
        return None
    scores, divergences = seen.by_sample, [token.kl for token in tokens]
    flips, is_finite = [t for t in tokens if t.differs], math.isfinite(sum(divergences))
    curves = []
    for number, chain in enumerate(script.chains):
        steps = dict(enumerate(range(number * script.steps, (number + 1) * script.steps), 1))
        known = {step: scores[sample] for step, sample in steps.items() if sample in scores}
        curves.append(
            Curve(
                label=chain.label,
                errors=tuple(score.error for score in known.values()),
                wrong=tuple(step for step, score in known.items() if score.verdict.fault),
                flips=tuple(step for step in known if any(t.sample == steps[step] for t in flips)),
            )
        )
    first = min(flips, key=lambda token: script.lateness(token.sample), default=None)
    return Generation(
        tokens=script.steps,
        compared=len(tokens),
        agreement=1 - len(flips) / len(tokens),
        kl=sum(divergences) / len(tokens) if is_finite else None,
        largest_kl=max(divergences) if is_finite else None,
        first_difference=first
        and _flip(Loop(runner, case.tested, script.wiring), script, seen, first),
        curves=tuple(curves),
    )


def _tokens(case: Case, script: Script, seen: Judgement) -> Iterator[_Token]:
    vocabulary, name = script.writer.vocabulary, script.wiring.logits
    expected = case.answers.by_sample
    for sample, file in seen.run.by_sample.items():
        chain, step = script.place(sample)
        right, got = (np.asarray(read_values(each)[name]) for each in (expected[sample], file))
        for row, prompt in enumerate(chain.rows):
            if step >= len(vocabulary.text_of(prompt.tokens)):
                continue
            ours, theirs = (
                vocabulary.scores(logits[row], prompt.given, prompt.tokens[:step])
                for logits in (right, got if got.shape == right.shape else right * np.nan)
            )
            best, chosen = int(ours.argmax()), int(theirs.argmax())
            if math.isfinite(theirs[chosen]):
                yield _Token(
                    sample, row, best, chosen, ours[best] - ours[chosen], _kl(ours, theirs)
                )
            else:
                yield _Token(sample, row, best, -1, math.nan, math.nan)


def _kl(first: Array, second: Array) -> float:
    with np.errstate(all="ignore"):
        first, second = first - first.max(), second - second.max()
        shares = np.exp(first)
        gap = np.where(shares > 0, shares * (first - second), 0).sum() / shares.sum()
        return max(float(gap + np.log(np.exp(second).sum() / shares.sum())), 0.0)


def _flip(loop: Loop, script: Script, seen: Judgement, token: _Token) -> Flip:
    (chain, step), vocabulary = script.place(token.sample), script.writer.vocabulary
    prompt = chain.rows[token.row]
    before = prompt.tokens[:step]
    right = prompt.tokens[step:] if prompt.tokens[step] == token.expected else (token.expected,)

    def text(tokens: tuple[int, ...]) -> str:
        return vocabulary.decode(vocabulary.text_of(tokens[:_SHOWN]), (*prompt.given[-4:], *before))

    theirs = () if token.got < 0 else _left_alone(loop, script, seen, token)
    return Flip(
        prompt=prompt.label + f" in {chain.label}" * (chain.label != prompt.label),
        step=step + 1,
        margin=float(token.margin) if math.isfinite(token.margin) else None,
        near_tie=not seen.by_sample[token.sample].verdict.fault,
        expected=text(right[:1]),
        got=text(theirs[:1]),
        before=vocabulary.decode(before, prompt.given[-4:]),
        expected_text=text(right),
        got_text=text(theirs),
    )


def _left_alone(loop: Loop, script: Script, seen: Judgement, token: _Token) -> tuple[int, ...]:
    """The target's tokens from its flip on, where it is fed its own."""
    (chain, step), given = script.place(token.sample), seen.run.target
    chain = with_tokens(chain, token.row, (*chain.rows[token.row].tokens[:step], token.got))
    with suppress(RunFailed, OutOfTime):
        stages = loop.stages(replace(given.uncached, is_reference=True, lane=given.spec))
        try:
            steps = min(step + _SHOWN, script.steps)
            chain, _ = continued(loop, stages, script.writer, chain, token.row, steps)
        finally:
            loop.retire(stages)
    return chain.rows[token.row].tokens[step:]
