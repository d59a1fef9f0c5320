"""The work follows from the model, the flags and the seed: not from the clock, or the cores."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import epaudit
from epaudit.backends import Runner


def calls_of(env):
    return Counter(Path(env, "calls.txt").read_text().split())


def test_a_fault_of_every_fourth_call_is_found_however_slow_the_target(layers, standin):
    fast, slow = (
        standin(fault="races", op="Softsign", every=4, factor=1.03, sleeps=pause, records=True)
        for pause in (0, 0.1)
    )
    one, other = (
        epaudit.compare(layers, targets="cuda", env=env, samples=1, explain=False).results[0]
        for env in (fast, slow)
    )
    assert (one.verdict, one.outputs) == ("diverged", other.outputs)
    assert calls_of(fast) == calls_of(slow)


@pytest.mark.parametrize("fault", [{}, {"fault": "is wrong", "op": "Softsign", "factor": 1.2}])
@pytest.mark.parametrize("heavy", ["judge.draws._HEAVY_ANSWER", "backends.target._HEAVY_BYTES"])
def test_one_core_and_many_give_the_same(layers, standin, monkeypatch, fault, heavy):
    monkeypatch.setattr(f"epaudit.{heavy}", 0)
    monkeypatch.setattr("epaudit.backends.runner._WORKER_BYTES", 1)

    def on(cores):
        monkeypatch.setattr("epaudit.backends.runner._cores", lambda: cores)
        asked = {"targets": ["cuda:fp16", "cuda:fp32"], "samples": 5, "env": standin(**fault)}
        results = epaudit.compare(layers, **asked).results
        return [(r.verdict, r.outputs, r.samples, r.cause, r.culprit, r.builds) for r in results]

    assert (alone := on(1)) == on(32)
    assert alone[0][1][0].basis == "envelope"


def test_a_budget_binds_only_its_own_thread_and_the_jobs_that_it_starts():
    with Runner(60) as runner, ThreadPoolExecutor(1) as other, runner.within(5):
        assert runner.start(lambda: runner.seconds_left).result() <= 5
        assert other.submit(lambda: runner.seconds_left).result() == float("inf")


def test_a_build_may_take_longer_than_every_budget(layers, standin):
    env = standin(builds_in=1.5)
    audit = epaudit.compare(layers, targets=["tensorrt", "cuda"], env=env, explain_budget=0.1)
    assert (audit.exit_code, {r.verdict for r in audit.results}) == (0, {"identical"})


def test_each_result_counts_its_builds(layers, standin):
    env = standin(fault="is wrong", op="Softsign")
    right, wrong = epaudit.compare(layers, targets=["cpu", "cuda"], env=env).results
    started = len(env.sessions)
    assert right.builds == 1
    assert 1 < wrong.culprit.probes < wrong.builds <= started
