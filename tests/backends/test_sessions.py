"""Sessions as users configure and call them: -S, --binding, --concurrency and CUDA graphs."""

import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import graphs
import numpy as np
import pytest

import epaudit
from epaudit.backends import Runner
from epaudit.backends.ort.settings import UNOPTIMISED
from epaudit.base.threads import Lanes
from epaudit.model.examples import normalisation

APPROXIMATION = "optimization.enable_gelu_approximation"
GELU = graphs.model(
    """(float[4, 64] x) => (float[4, 64] y) {
        m = MatMul(x, w) a = Add(m, bias) b = Div(a, root) c = Erf(b) d = Add(c, one)
        e = Mul(a, d) y = Mul(e, half) }""",
    w=graphs.normal(64, 64) / 8,
    bias=graphs.normal(64),
    root=np.float32(2**0.5),
    one=np.float32(1),
    half=np.float32(0.5),
)


@pytest.mark.parametrize(
    ("session", "is_spared"), [({}, True), ({"enable_mem_pattern": "0"}, False)]
)
def test_an_experiment_is_only_spared_where_it_is_the_references_own_run(
    monkeypatch, session, is_spared
):
    sessions, run = [], Runner.run

    def watched(self, target, workload):
        sessions.extend([target.session] * (not target.is_reference))
        return run(self, target, workload)

    monkeypatch.setattr(Runner, "run", watched)
    (result,) = epaudit.compare(normalisation(), targets="cpu", samples=1, session=session).results
    assert result.faults[0].cause.kind == "optimizer"
    assert ({**session, **UNOPTIMISED} not in sessions) == is_spared


def test_the_fix_that_is_printed_can_be_applied(cli, tmp_path):
    model = normalisation()
    remedy = epaudit.compare(model, targets="cpu").results[0].faults[0].remedy
    assert list(remedy.session) == ["disabled_optimizers"]
    audit = epaudit.compare(model, targets=remedy.target, session=remedy.session)
    assert (audit.exit_code, audit.warnings) == (0, ())
    shown = cli("compare", graphs.saved(tmp_path, model), "-t", "cpu").stdout
    assert cli("compare", "model.onnx", *shown.split("flags")[1].split()[:4]).returncode == 0


def test_a_setting_is_a_cause_and_goes_into_reports_and_scripts(tmp_path):
    session = {APPROXIMATION: True, "intra_op_num_threads": 1}
    audit = epaudit.compare(GELU, targets="cpu", session=session, bundle=tmp_path / "b.zip")
    (result,) = audit.results
    assert (result.verdict, result.cause.kind) == ("diverged", "option")
    assert f"{APPROXIMATION}=1" in result.cause.summary
    assert result.faults[0].remedy.session == {"intra_op_num_threads": "1"}
    assert all("intra_op_num_threads=1" in epaudit.render(audit, f) for f in ("markdown", "html"))
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    script, case = [sys.executable, tmp_path / "reproduce.py"], tmp_path / "case.json"
    assert subprocess.run(script, capture_output=True).returncode == 1
    case.write_text(json.dumps(json.loads(case.read_text()) | {"session": {}}))
    assert subprocess.run(script, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("session", "words"),
    [
        ({"intra_op_threads": 1}, "did you mean intra_op_num_threads"),
        ({"intra_op_num_threads": "many"}, "a whole number"),
        ({"graph_optimization_level": "none"}, "ORT_DISABLE_ALL"),
        ({"optimized_model_filepath": "a.onnx"}, "write files"),
    ],
)
def test_a_setting_that_cannot_be_made_is_an_error(layers, session, words):
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.compare(layers, targets="cpu", session=session)


@pytest.mark.parametrize(
    ("session", "words"),
    [
        ({"session.disable_prepaking": 1}, "did you mean session.disable_prepacking"),
        ({"session.disable_prepacking": "true"}, "write 1 or 0"),
        ({"disabled_optimizers": ["PadFusion"]}, "did you mean Pad_Fusion"),
        ({"free_dimension_overrides": {"n": 2}}, "the model has 'batch'"),
    ],
)
def test_what_the_runtime_ignores_in_silence_is_said(layers, session, words):
    (warning,) = epaudit.compare(layers, targets="cpu", session=session).warnings
    assert words in warning


def test_bound_and_concurrent_calls_of_changing_shapes_are_clean(layers):
    audit = epaudit.compare(
        layers, targets="cpu", binding=True, concurrency=3, dims={"batch": [1, 5]}, samples=2
    )
    assert (audit.exit_code, audit.results[0].repeatable) == (0, True)


def test_an_output_whose_size_depends_on_values_can_be_bound():
    model = graphs.model("(float[9] x) => (int64[1, n] y) { a = Relu(x) y = NonZero(a) }")
    assert epaudit.compare(model, targets="cpu", binding=True, samples=6).exit_code == 0


def test_a_cuda_graph_runs_on_bound_buffers(layers, standin):
    keywords = {"options": {"cuda.enable_cuda_graph": 1}, "dims": {"batch": [1, 5]}, "samples": 2}
    (result,) = epaudit.compare(layers, targets="cuda:fp32", env=standin(), **keywords).results
    assert (result.verdict.clean, result.binding) == (True, True)


def test_a_value_that_cannot_be_bound_is_one_message():
    model = graphs.model("(string[2] x) => (string[2] y) { y = Identity(x) }")
    with pytest.raises(epaudit.EpauditError, match="cannot be bound"):
        epaudit.compare(model, targets="cpu", binding=True)


def test_a_thread_waits_for_a_free_lane_and_takes_the_lowest():
    lanes = Lanes()

    def take():
        with lanes.one_of(2) as lane:
            return lane

    with ThreadPoolExecutor(1) as pool, lanes.one_of(2) as first:
        with lanes.one_of(2) as second:
            third = pool.submit(take)
            assert not wait([third], 0.05).done
        assert (first, second, third.result()) == (0, 1, 1)
    assert take() == 0
