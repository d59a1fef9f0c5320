import json
import subprocess
import zipfile

import graphs
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import epaudit
from epaudit.backends import read_values
from epaudit.backends.spec.evaluator import Evaluator
from epaudit.backends.worker import wire
from epaudit.explain.cuts import FEW
from epaudit.judge.draws import GraphDraws
from epaudit.model.examples import variance
from epaudit.model.rounding import Step, rounded
from epaudit.model.values import dtype_of


def explained(model, env, target="cuda:fp32", **keywords):
    return epaudit.compare(model, targets=target, env=env, **keywords).results[0]


def reproduce(bundle, python):
    zipfile.ZipFile(bundle).extractall(folder := bundle.with_suffix(""))
    return subprocess.run([python, folder / "reproduce.py"], capture_output=True).returncode


@pytest.mark.parametrize("fault", ["is wrong", "crashes", "cannot load"])
def test_an_unnamed_node_is_found_and_its_script_tracks_the_fault(tmp_path, layers, standin, fault):
    env, bundle = standin(fault=fault, op="Softsign"), tmp_path / "fault.zip"
    culprit = explained(layers, env, bundle=bundle).culprit
    assert (culprit.nodes, culprit.wrong_side, culprit.minimal) == (("d",), "target", True)
    assert reproduce(bundle, env.python) == 1
    assert reproduce(bundle, env.configure().python) == 0
    assert reproduce(bundle, env.configure(providers=[], fault="falls back").python) == 2


def chain(length, softsign):
    steps = [f"v{i + 1} = {'Softsign' if i == softsign else 'Neg'}(v{i})" for i in range(length)]
    return graphs.model(f"(float[8] v0) => (float[8] v{length}) {{ {' '.join(steps)} }}")


def test_probes_grow_with_the_logarithm_of_the_nodes(standin):
    culprit = explained(chain(2000, 1234), standin(fault="is wrong", op="Softsign")).culprit
    assert culprit.nodes == ("v1235",)
    assert culprit.probes < 40


def test_the_large_cuts_of_a_gross_fault_take_no_rounded_runs(standin, monkeypatch):
    sizes = []

    def noted(model, *more):
        sizes.append(len(model.graph.node))
        return rounded(model, *more)

    monkeypatch.setattr("epaudit.judge.draws.rounded", noted)
    culprit = explained(chain(400, 321), standin(fault="is wrong", op="Softsign")).culprit
    assert culprit.nodes == ("v322",)
    assert {size for size in sizes if size > FEW} == {400}


@pytest.fixture
def rounded_steps(monkeypatch):
    """Those that the whole model was run with."""
    seen, run = [], GraphDraws._run

    def noted(graph, call, rounding, steps):
        seen.extend(() if graph.network.whole else steps)
        return run(graph, call, rounding, steps)

    monkeypatch.setattr(GraphDraws, "_run", noted)
    return seen


def test_the_one_rounded_run_of_a_gross_fault_is_repeated_while_it_is_explained(
    standin, rounded_steps
):
    model = graphs.model(
        """(float[8, 4096] x) => (float[8, 128] y) {
            a = MatMul(x, w) b = Add(a, big) c = Sub(b, big) y = Softsign(c) }""",
        w=graphs.normal(4096, 128) / 64,
        big=np.float32(64),
    )
    assert explained(model, standin(fault="is wrong", op="Softsign")).culprit.nodes == ("y",)
    assert rounded_steps.count(Step(0)) == 2


def wrongly_fused(length, before, width=8):
    """A chain that holds a layer norm whose Sub is turned round."""
    steps = [f"v{i + 1} = {'Softsign' if i < 2 else 'Neg'}(v{i})" for i in range(length)]
    steps[before] = f"""m = ReduceMean<axes=[-1]>(v{before}) c = Sub(m, v{before}) s = Pow(c, two)
        v = ReduceMean<axes=[-1]>(s) e = Add(v, tiny) d = Sqrt(e) n = Div(c, d) g = Mul(n, gain)
        v{before + 1} = Add(g, bias)"""
    return graphs.model(
        f"(float[4, {width}] v0) => (float[4, {width}] v{length}) {{ {' '.join(steps)} }}",
        two=np.float32(2),
        tiny=np.float32(1e-5),
        gain=graphs.normal(width),
        bias=graphs.normal(width, seed=1),
    )


def test_a_cure_on_the_cpu_that_is_within_the_floors_takes_no_rounded_run(rounded_steps):
    result = explained(wrongly_fused(4, 2, width=1 << 17), None, "cpu", samples=1)
    assert "LayerNormFusion" in result.faults[0].remedy.session["disabled_optimizers"]
    assert rounded_steps == [Step(0)]


@pytest.mark.parametrize("before", [0, 146, 150, 391])
def test_a_wrong_fusion_is_found_in_a_long_graph_wherever_the_taps_fall(before):
    """With 146 nodes before it, a tap falls inside it, and so hides it."""
    culprit = explained(wrongly_fused(392, before), None, "cpu").culprit
    assert (culprit.nodes, culprit.minimal) == ((*"mcsvedng", f"v{before + 1}"), True)


def test_a_wrong_guess_does_not_lose_the_culprit(standin, monkeypatch):
    monkeypatch.setattr("epaudit.explain.culprit._Search._narrowed", lambda _, nodes: [nodes[:30]])
    culprit = explained(chain(400, 321), standin(fault="is wrong", op="Softsign")).culprit
    assert (culprit.nodes, culprit.minimal) == (("v322",), True)


def test_a_culprit_is_found_inside_the_branch_that_is_taken(standin):
    model = graphs.model(
        """(float[8] x) => (float[8] y) { a = Neg(x) b = Tanh(a) c = If<
            then_branch = t () => (float[8] p) { p = Softsign(b) },
            else_branch = e () => (float[8] q) { q = Abs(a) }>(yes) y = Neg(c) }""",
        yes=True,
    )
    assert explained(model, standin(fault="is wrong", op="Softsign")).culprit.nodes == ("p",)


def test_a_switch_is_only_offered_once_it_has_worked(layers, standin):
    cure = {"trt_builder_optimization_level": "0"}
    cause = explained(
        layers, standin(fault="is wrong", op="Softsign", cure=cure), "tensorrt:fp32"
    ).cause
    assert json.dumps(cure) in cause.fix
    assert [e.outcome for e in cause.experiments] == ["same"] * 4 + ["cured"]
    cause = explained(layers, standin(fault="is wrong", op="Softsign"), "tensorrt:fp32").cause
    assert (cause.kind, cause.fix) == ("unknown", "")
    assert "none of the changes" in cause.summary


def test_a_change_that_only_ends_the_failure_is_told_but_is_no_fix(layers, standin):
    cure = {"trt_builder_optimization_level": "0"}
    env = standin(fault="cannot load", op="Softsign", cure=cure, once_cured="is wrong")
    cause = explained(layers, env, "tensorrt:fp32").cause
    assert (cause.kind, cause.fix) == ("unknown", "")
    assert '"trt_builder_optimization_level=0" it runs, but is diverged' in cause.summary


def test_a_sweep_says_where_a_fault_begins(layers, standin):
    env = standin(fault="is wrong", from_size=256)
    assert explained(layers, env, dims={"batch": [4, 8, 16, 32]}).cause.onset == "batch=16"


def test_the_end_of_the_budget_is_said_and_keeps_the_verdict(layers, standin):
    result = explained(layers, standin(fault="hangs", op="Softsign"), timeout=3, explain_budget=0.5)
    assert (result.verdict, result.culprit) == ("failed", None)
    assert "ran out of time" in result.notes[-1]


def test_a_weight_out_of_range_is_named_and_the_fix_works(tmp_path):
    model = variance()
    cause = explained(model, None, "cpu:fp16").cause
    assert (cause.kind, cause.tensor) == ("range", "running_variance")
    assert "keep=['norm']" in cause.fix
    epaudit.convert_to_fp16(model, tmp_path / "fixed.onnx", keep=["norm"])
    weights = {t.name: t.data_type for t in onnx.load(tmp_path / "fixed.onnx").graph.initializer}
    assert weights["running_variance"] == onnx.TensorProto.FLOAT
    assert onnx.TensorProto.FLOAT16 in weights.values()
    epaudit.convert_to_fp32(tmp_path / "fixed.onnx", tmp_path / "wide.onnx")
    assert {t.data_type for t in onnx.load(tmp_path / "wide.onnx").graph.initializer} == {1}


@pytest.mark.parametrize(("use", "named"), [("Div", True), ("Min", False)])
def test_a_second_fault_does_not_hide_a_harmful_weight(standin, use, named):
    model = graphs.model(
        f"(float[4, 64] x) => (float[4, 64] y, float[4, 64] z) "
        f"{{ y = Softsign(x) wide = Mul(x, gain) z = {use}(wide, huge) }}",
        gain=np.float32([1000]),
        huge=np.float32([1e6]),
    )
    result = explained(model, standin(fault="is wrong", op="Softsign"), "cuda:fp16")
    assert result.verdict == "diverged"
    found = {fault.culprit.nodes: fault.cause.tensor for fault in result.faults}
    assert found == {("y",): None} | ({("z",): "huge"} if named else {})


def test_a_remedy_holds_for_every_sample(tmp_path):
    model = graphs.model(
        """(float[64] a, float[64] b) => (float[64] y, float[64] z) {
            p = Mul(a, gain) q = Concat<axis=0>(p, a) r = Gather(q, order) y = Div(r, gain)
            s = Mul(b, gain) t = Concat<axis=0>(s, b) u = Gather(t, order) z = Div(u, gain) }""",
        gain=np.float32([1000]),
        order=np.arange(64),
    )
    small = graphs.normal(64)
    samples = [{"a": 500 * small, "b": small}, {"a": small, "b": 500 * small}]
    result = explained(model, None, "cpu:fp16", inputs=samples)
    assert {fault.cause.tensor for fault in result.faults} == {"p", "s"}
    keep = result.faults[0].remedy.keep
    assert f"keep={list(keep)}" in result.cause.fix
    epaudit.convert_to_fp16(model, tmp_path / "fixed.onnx", keep=keep)
    for sample in samples:
        y, z = ReferenceEvaluator(str(tmp_path / "fixed.onnx")).run(None, sample)
        np.testing.assert_allclose([y, z], [sample["a"], sample["b"]], rtol=2e-3)


@pytest.mark.parametrize(
    ("fault", "used", "trigger", "kind"),
    [
        ("is wrong later", {}, "the second call on a session", "unknown"),
        ("is wrong when bound", {"binding": True}, "", "binding"),
        ("is wrong in company", {"concurrency": 3}, "calls from 3 threads at once", "concurrency"),
    ],
)
def test_a_fault_in_the_way_of_calling_has_a_culprit_and_a_script(
    tmp_path, layers, standin, fault, used, trigger, kind
):
    env, bundle = standin(fault=fault, op="Softsign"), tmp_path / "fault.zip"
    (found,) = explained(layers, env, bundle=bundle, **used).faults
    assert (found.trigger, found.cause.kind, found.culprit.nodes) == (trigger, kind, ("d",))
    assert reproduce(bundle, env.python) == 1
    assert reproduce(bundle, env.configure().python) == 0


@pytest.mark.parametrize(
    ("fault", "lost"),
    [("is wrong", "inputs.npz"), ("is wrong", "case.json"), ("cannot load", "model.onnx")],
)
def test_a_script_that_cannot_run_proves_nothing(tmp_path, layers, standin, fault, lost):
    env = standin(fault=fault, op="Softsign")
    explained(layers, env, bundle=tmp_path / "b.zip", explain=False)
    zipfile.ZipFile(tmp_path / "b.zip").extractall(folder := tmp_path / "b")
    (folder / lost).unlink()
    done = subprocess.run([env.python, folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "FAULT" in done.stdout) == (2, False)


def test_a_fault_that_does_not_reach_an_output_is_not_seen(standin):
    model = graphs.model("(float[64] x) => (float[64] y) { a = Softsign(x) y = Sign(a) }")
    assert explained(model, standin(fault="is wrong", op="Softsign")).verdict == "identical"


def test_the_first_tensor_to_overflow_is_named():
    model = graphs.model(
        """(float[4, 64] x) => (float[8, 64] y) {
            big = MatMul(x, w) both = Concat<axis=0>(big, x)
            turned = Gather(both, order) y = MatMul(turned, v) }""",
        w=graphs.normal(64, 64) * 9000,
        v=graphs.normal(64, 64) / 99,
        order=np.arange(8)[::-1],
    )
    cause = explained(model, None, "cpu:fp16").cause
    assert (cause.kind, cause.tensor) == ("range", "big")


def test_a_tensorrt_bundle_has_raw_inputs_and_the_trtexec_line(tmp_path, layers, standin):
    explained(
        layers, standin(fault="is wrong", op="Softsign"), "tensorrt:fp32", bundle=tmp_path / "b.zip"
    )
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert (
            "--noTF32 --stronglyTyped --exportOutput=outputs.json --shapes=c:2x16 "
            "--loadInputs=c:input_0.bin" in bundle.read("trtexec.txt").decode()
        )
        assert bundle.read("input_0.bin") == np.load(bundle.open("inputs.npz"))["c"].tobytes()


class TestAnonymize:
    def bundle(self, tmp_path, env):
        weights = graphs.normal(16, 16)
        model = graphs.model(
            "(float[secret_dim, 16] secret_in) => (float[secret_dim, 16] secret_out) "
            "{ secret_out = Gemm(secret_in, secret_w) }",
            secret_w=weights,
        )
        model.graph.node[0].name = model.doc_string = model.graph.node[0].doc_string = "secret"
        path, x = graphs.saved(tmp_path, model, "secret.onnx"), graphs.normal(64, 16)
        audit = epaudit.compare(
            path,
            {"secret_in": x},
            targets="tensorrt:fp32",
            env=env,
            bundle=tmp_path / "b.zip",
            anonymize=True,
            command="secret",
        )
        with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
            files = {name: bundle.read(name) for name in bundle.namelist()}
        everything = b"".join(files.values()) + epaudit.render(audit, "html").encode()
        assert not any(
            part in everything for part in (b"secret", weights[0].tobytes(), x[0].tobytes())
        )
        return audit, files

    def test_a_fault_that_survives_is_shared_without_names_or_values(self, tmp_path, standin):
        env = standin(fault="is wrong", op="Gemm")
        audit, _ = self.bundle(tmp_path, env)
        assert "weights and inputs are random" in audit.bundle
        assert reproduce(tmp_path / "b.zip", env.python) == 1

    def test_one_that_does_not_leaves_the_model_out(self, tmp_path, standin):
        audit, files = self.bundle(tmp_path, standin(fault="is wrong", op="secret_w"))
        assert "does not survive" in audit.bundle
        assert sorted(files) == ["audit.json", "report.md"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("body", "right"),
    [
        ("y = ReduceMean<keepdims=0>(x)", 1),
        ("y = ReduceLogSum<keepdims=0>(x)", np.log(1 << 18)),
        ("y = ReduceL2<keepdims=0>(x)", 512),
        (
            """c = Constant<value=bool {1}>() y = If(c) <
                then_branch=a() => (p) { p = ReduceLogSum<keepdims=0>(x) },
                else_branch=b() => (q) { q = ReduceMax<keepdims=0>(x) }>""",
            np.log(1 << 18),
        ),
    ],
)
def test_the_arbiter_does_not_share_an_overflow_inside_a_sum(tmp_path, dtype, body, right):
    onnx.save(graphs.model(f"({dtype}[512, 512] x) => ({dtype} y) {{ {body} }}"), tmp_path / "m")
    wire.write(tmp_path / "x", {"x": np.ones((512, 512), dtype_of(dtype))})
    Evaluator().run(str(tmp_path / "m"), [str(tmp_path / "x")], str(tmp_path / "y"))
    got = read_values(tmp_path / "y")["y"]
    assert (got.dtype.name, float(got)) == (dtype, pytest.approx(right, rel=1e-2))


def test_no_side_is_blamed_for_an_operator_without_a_specification(standin):
    model = graphs.model("(float[4, 8] x) => (float[4, 8] y) { y = com.microsoft.Gelu(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    culprit = explained(model, standin(fault="is wrong", op="Gelu")).culprit
    assert culprit.wrong_side == "unknown"
    assert culprit.arbiter.endswith("'Gelu' from domain 'com.microsoft' is unknown)")
