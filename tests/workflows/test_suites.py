"""Suites, known faults, the limit on latency, and the report on an upgrade."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import graphs
import numpy as np
import pytest

import epaudit
from epaudit import EpauditError
from epaudit.options import KnownFault
from epaudit.records import Culprit, Fault, TargetResult, Verdict
from epaudit.workflows.batch.suites import read_suite
from epaudit.workflows.summary.known import with_known

TWO = """
targets = ["cpu"]
samples = 1
session = {intra_op_num_threads = 1}

[[model]]
path = 'a\\model.onnx'
inputs = "x=samples/three.npy"
session.optimization.enable_gelu_approximation = 1

[[model]]
path = "b/model.onnx"  # é
dims = {batch = 5}
"""
KNOWN = """
env = '{env}'
targets = ["cpu", "cuda:fp32"]
samples = 1
[[model]]
path = "a/model.onnx"
[[model.known]]
target = "cuda:fp32"
reason = "reported upstream"
"""


@pytest.fixture
def team(tmp_path):
    for seed, name in enumerate(("a", "b", "samples")):
        (tmp_path / "team" / name).mkdir(parents=True)
        graphs.saved(tmp_path / "team" / name, graphs.layers(seed))
    np.save(tmp_path / "team/samples/three.npy", graphs.normal(3, 16))
    return tmp_path / "team"


def written(team, text, encoding="utf-8"):
    (team / "suite.toml").write_bytes(text.encode(encoding))
    return team / "suite.toml"


def test_each_model_has_its_own_inputs_and_settings(team):
    first, second = found = epaudit.compare(written(team, TWO))
    assert (found.exit_code, first.name, second.name) == (0, "a/model.onnx", "b/model.onnx")
    assert [audit.inputs[0].shape for audit in found] == [(3, 16), (5, 16)]
    assert [len(result.session) for result in found.results] == [2, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_that_was_saved_on_windows_is_the_same(team, encoding):
    clean = read_suite(written(team, TWO))
    assert read_suite(written(team, TWO.replace("\n", "\r\n"), encoding)) == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dims =", "dim =", r"line 13 \(model 2\).*'dim'.*did you mean dims"),
        ("targets =", "target =", r"line 2: .*did you mean targets"),
        ("samples = 1", 'samples = "1"', "line 3: samples has the wrong type.*whole number"),
        ('["cpu"]', '["cdua"]', "line 2.*did you mean cuda"),
        ('"b/model.onnx"', r'"b\model.onnx"', "line 12.*single quotes"),
        ('"b/model.onnx"', r'"b\new.onnx"', "line 12.*backslash"),
        ('path = "b/model.onnx"', "", r"\(model 2\): it has no path"),
        ("dims = {batch = 5}", "max_slowdown = 0.3", "line 13.*a factor"),
        ("dims = {batch = 5}", '[[model.known]]\ntarget = "cpu"', "has no reason"),
        ("dims = {batch = 5}", '[[model.known]]\ntarget = "cpu"\nreson = ""', "line 15.*reason"),
    ],
)
def test_a_mistake_is_placed_before_anything_runs(team, old, new, words):
    steps = []
    with pytest.raises(EpauditError, match=words):
        epaudit.compare(written(team, TWO.replace(old, new)), progress=steps.append)
    assert steps == []


def test_a_known_fault_is_accepted_until_it_changes_or_goes(team, standin):
    env = standin(fault="is wrong", op="Softsign")
    suite = written(team, KNOWN.format(env=env))

    def state(found):
        return found.exit_code, found.results[1].known.state

    recorded = epaudit.record(suite)
    assert state(recorded) == state(epaudit.verify(suite)) == (0, "present")
    assert recorded.results[1].culprit.nodes == ("d",) and "reported upstream" in epaudit.render(
        recorded
    )
    env.configure(fault="is wrong", op="Tanh")
    assert state(epaudit.verify(suite)) == state(epaudit.compare(suite)) == (1, "other")
    env.configure()
    assert state(gone := epaudit.verify(suite)) == (0, "gone") and "is gone" in gone[0].conclusion


@pytest.mark.parametrize(
    ("culprits", "nodes", "state"),
    [
        ("a", [""], "present"),
        ("ab", [""], "other"),
        ("ab", ["", "a"], "present"),
        ("a", ["b"], "other"),
    ],
)
def test_an_entry_stands_for_one_fault(culprits, nodes, state):
    found = (
        Culprit(nodes=(n,), optimizers=(), wrong_side="target", minimal=True) for n in culprits
    )
    faults = tuple(
        Fault(inputs="given", trigger="", cause=None, culprit=c, remedy=None) for c in found
    )
    result = TargetResult(
        target="cuda:fp16", verdict=Verdict.DIVERGED, reason="", outputs=(), faults=faults
    )
    entries = [KnownFault("cuda", "why", tuple(names)) for names in nodes]
    assert with_known(result, entries).known.state == state


def test_latency_is_held_to_that_of_the_recorded_release(layers, standin, tmp_path):
    before, baseline = standin(sleeps=0.004), tmp_path / "b.epaudit"
    epaudit.record(layers, baseline, env=before, targets="cuda:fp32", samples=1, max_slowdown=3)
    audit = epaudit.verify(baseline, env=standin(sleeps=0.1, version="1.99.0"), recorded_env=before)
    assert (audit.exit_code, audit.results[0].history.too_slow) == (1, True)
    assert "<failure" in epaudit.render(audit, "junit") and len(before.sessions) == 2
    assert epaudit.verify(baseline, env=before).results[0].history.slowdown == 1


def test_the_upgrade_report_opens_with_the_answer(team, standin, cli, tmp_path):
    suite = written(team, TWO + '[[model]]\npath = "absent.onnx"')
    assert cli("record", suite, "-o", "kept", "--env", standin(version="1.30.0")).returncode == 2
    reports = ["--markdown", "a.md", "--junit", "a.xml", "--json", "a.json"]
    assert cli("verify", "kept", "--env", standin(version="1.31.0"), *reports).returncode == 0
    heading, table = (tmp_path / "a.md").read_text().split("\n\n")[:2]
    assert heading.startswith("### Safe: from ") and "1.30.0 to " in heading and "1.31.0" in heading
    assert table.count("| safe") == 2 and "do not differ" not in (tmp_path / "a.md").read_text()
    assert len({each.get("name") for each in ElementTree.parse(tmp_path / "a.xml").getroot()}) == 2
    done = cli("verify", suite, "--baselines", "kept", "--json", "b.json")
    assert (done.returncode, "Not safe" in done.stdout) == (2, True)
    checks = [
        cli("report", *words).returncode
        for words in (["a.json", "--check"], ["b.json", "--check"], ["b.json"])
    ]
    assert checks == [0, 2, 0]


def test_each_model_of_a_folder_is_audited(team, cli):
    (team / "samples/model.onnx").write_text("<html>")
    done = cli("compare", team, "-t", "cpu", "--samples", "1", "--json", "-")
    assert (done.returncode, [each["name"] for each in json.loads(done.stdout)]) == (
        2,
        ["a/model.onnx", "b/model.onnx"],
    )


def test_pytest_makes_a_test_of_each_model_and_target(team, standin):
    env = standin(fault="is wrong", op="Softsign")
    suite = written(
        team, "explain = false" + KNOWN.format(env=env) + '[[model]]\npath = "b/model.onnx"'
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-p",
        "no:epaudit",
        "-p",
        "epaudit.pytest_plugin",
        suite.name,
    ]
    lines = subprocess.run(command, cwd=team, capture_output=True, text=True).stdout.splitlines()
    assert [line.split()[:2] for line in lines if line.startswith("suite.toml::")] == [
        ["suite.toml::a/model.onnx::cpu", "PASSED"],
        ["suite.toml::a/model.onnx::cuda:fp32", "XFAIL"],
        ["suite.toml::b/model.onnx::cpu", "PASSED"],
        ["suite.toml::b/model.onnx::cuda:fp32", "FAILED"],
    ]
