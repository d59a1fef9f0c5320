"""Picks, of a large dataset, the batches on which a copy is looked into.

Every batch is judged against the original. To tell the converter from the provider, the reference
must run the copy too, and round it, which would take several times as long on them all.
"""

from collections.abc import Sequence

from epaudit.backends import Run
from epaudit.base import replace
from epaudit.explain.finding import Check
from epaudit.judge import Case

_ALL_UP_TO, _FURTHEST, _SPREAD = 16, 4, 4


def telling_case(case: Case, checks: Sequence[Check]) -> Case:
    """With those on which each target is furthest off, and some from all over the dataset."""
    samples, is_a_dataset = case.samples, case.dataset and case.dataset.counts_rows
    is_plain = case.workload.concurrency == 1 and not any(c.verdict.fault for c in checks)
    if not (is_a_dataset and is_plain and len(samples) > _ALL_UP_TO):
        return case
    chosen = {call.sample for call in (*samples[:: len(samples) // _SPREAD + 1], samples[-1])}
    for each in checks:
        scores = each.judgement.by_sample
        chosen.add(each.judgement.sample)
        chosen.update(sorted(scores, key=lambda n: -(scores[n].error or 0))[:_FURTHEST])
    return case.on(c for c in case.workload.calls if c.variation or c.sample in chosen)


def part_of(run: Run, case: Case) -> Run:
    """With its calls of the case's samples alone."""
    wanted = {call.sample for call in case.workload.calls}
    if run.failure or wanted >= run.by_sample.keys():
        return run
    pairs = [p for p in zip(run.workload.calls, run.outputs, strict=True) if p[0].sample in wanted]
    calls, outputs = zip(*pairs, strict=True)
    return replace(run, workload=replace(run.workload, calls=calls), outputs=outputs)
