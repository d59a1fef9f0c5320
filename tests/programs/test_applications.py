"""`epaudit run` and `epaudit.capture`, on small programs."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epaudit
from epaudit.backends.environments import find_environment
from epaudit.backends.worker.capture.choosing import Chooser

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
FAULTS = graphs.DATA / "faults"


def test_every_way_of_calling_is_seen_and_the_program_is_untouched(cli, app, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("MARK = 'kept'")
    command = app("""
        import sitecustomize, threading
        options = ort.SessionOptions()
        options.intra_op_num_threads = 2
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        s = ort.InferenceSession(open("model.onnx", "rb").read(), sess_options=options)
        s.run(output_names=["y"], input_feed={"x": x(0).tolist()})
        s.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x(1))})
        b, held = s.io_binding(), x(2)
        b.bind_input("x", "cpu", 0, np.float32, buffer_ptr=held.ctypes.data, shape=held.shape)
        b.bind_output("y")
        s.run_with_iobinding(b)
        done, feed = threading.Event(), {"x": x(3)}
        s.run_async(None, feed, lambda results, data, error: data.set(), done)
        done.wait()
        print(sitecustomize.MARK, sys.argv[1:], any("capture" in p for p in sys.path))
    """)
    flags = ["--json", "a.json", "-q", "--"]
    done = cli("run", *flags, *command, "-t", "--json", variables={"PYTHONPATH": "theirs"})
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "kept ['-t', '--json'] False")
    (audit,) = epaudit.load_audits(tmp_path / "a.json")
    assert (audit.samples, len(audit.application.ways), audit.application.blame) == (4, 4, "none")
    settings = {"intra_op_num_threads": "2", "session.set_denormal_as_zero": "1"}
    assert [(r.target, r.session) for r in audit.results] == [
        ("application", settings),
        ("cpu:fp32", settings),
    ]
    assert audit.command.endswith("app.py ...")


def test_children_are_followed_and_their_baselines_verify(cli, app, tmp_path):
    model = graphs.layers(1)
    (tmp_path / "gone").mkdir()
    onnx.save(model, "gone/model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    command = app("""
        import shutil, subprocess
        s = ort.InferenceSession(sys.argv[1])
        s.run(None, {"x": x(0)})
        if "gone" in sys.argv[1]:
            del s
            shutil.rmtree("gone")
        else:
            variables = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
            subprocess.run([sys.executable, "app.py", "gone/model.onnx"], env=variables)
    """)
    found = epaudit.run([*command, "model.onnx"], output="kept", keep="kept")
    assert (found.exit_code, len({a.application.process for a in found.audits})) == (0, 2)
    assert np.load("kept/model-2.inputs.npz")["x"].shape == (2, 16)
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o077 for path in Path("kept").rglob("*"))
    done = cli("verify", "kept")
    assert (done.returncode, done.stdout.count("safe: cpu")) == (0, 2)
    with pytest.raises(epaudit.EpauditError, match="already"):
        epaudit.run(command, output="kept")


def test_a_fault_of_the_provider_is_explained(only, app):
    folder = FAULTS / "layernorm-reversed-sub"
    audit = only(
        app(f"""
        s = ort.InferenceSession({str(folder / "model.onnx")!r})
        s.run(None, dict(np.load({str(folder / "inputs.npz")!r})))
        """)
    )
    own = audit.results[0]
    assert (audit.exit_code, audit.application.blame) == (1, "provider")
    assert (own.cause.kind, "disabled_optimizers" in own.cause.fix) == ("optimizer", True)


def test_an_option_of_the_application_is_named(only, app, tmp_path):
    text = """(float[n, 16] x) => (float[n, 16] y) {
        a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }"""
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = graphs.model(text.replace("a = Div(x, root)", "m = MatMul(x, w) a = Div(m, root)")
        .replace("Mul(x, c)", "Mul(m, c)"), w=graphs.normal(16, 16) / 4, **constants)  # fmt: skip
    graphs.saved(tmp_path, model)
    audit = only(
        app("""
        options = ort.SessionOptions()
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        ort.InferenceSession("model.onnx", options).run(None, {"x": x(0, 64)})
        """)
    )
    assert audit.application.blame == "option"
    assert audit.results[0].cause.fix == "leave optimization.enable_gelu_approximation out"


CALLING = {
    "rebound": """
        s = ort.InferenceSession("model.onnx", providers=[(CUDA, {"enable_cuda_graph": "1"})])
        b, held = s.io_binding(), [ort.OrtValue.ortvalue_from_numpy(x(n)) for n in range(3)]
        b.bind_output("y")
        for value in held:
            b.bind_ortvalue_input("x", value)
            s.run_with_iobinding(b)
    """,
    "stale-result": """
        s = ort.InferenceSession("model.onnx", providers=[CUDA])
        b, held = s.io_binding(), x(0)
        b.bind_cpu_input("x", held)
        b.bind_output("y")
        for n in range(3):
            held[:] = x(n)
            s.run_with_iobinding(b)
    """,
}


@pytest.mark.parametrize("kind", CALLING)
def test_a_wrong_way_of_calling_is_told_from_the_provider(only, app, standin, kind):
    audit = only(app(CALLING[kind], standin()))
    own, replay = audit.results
    assert (own.verdict, replay.verdict.clean, own.cause.kind) == ("diverged", True, kind)
    assert "got the result of call 1" in own.cause.summary and own.cause.fix
    assert (audit.exit_code, audit.application.blame) == (1, "calling")


def test_an_output_that_overlaps_an_input_is_named(only, app, tmp_path):
    model = graphs.model("(float[16, 16] x) => (float[16, 16] y) { y = Transpose(x) }")
    graphs.saved(tmp_path, model)
    audit = only(
        app("""
        s, value = ort.InferenceSession("model.onnx"), ort.OrtValue.ortvalue_from_numpy(x(0, 16))
        b = s.io_binding()
        b.bind_ortvalue_input("x", value)
        b.bind_ortvalue_output("y", value)
        s.run_with_iobinding(b)
        """)
    )
    assert audit.results[0].cause.kind == "overlap"


def test_a_stale_engine_cache_is_named(only, app, tmp_path, standin):
    (tmp_path / "engines").mkdir()
    graphs.saved(tmp_path / "engines", graphs.layers(seed=5), "model.engine")
    text = """
        options = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": "engines"}
        s = ort.InferenceSession("model.onnx", providers=[("TensorrtExecutionProvider", options)])
        s.run(None, {"x": x(0)})
    """
    audit = only(app(text, standin()))
    assert (audit.results[0].cause.kind, audit.application.blame) == ("stale-cache", "calling")


@pytest.mark.parametrize(
    ("providers", "config", "words"),
    [
        ("[CUDA, CPU]", {"refuses": "libcudnn.so.9: cannot open shared object"}, "libcudnn.so.9"),
        ("[(CUDA, {'nonsense': '1'})]", {}, "refuses nonsense=1"),
        ("[CPU, CUDA]", {}, "listed before it"),
    ],
)
def test_a_provider_that_did_not_run_is_no_pass(only, app, standin, providers, config, words):
    text = f"ort.InferenceSession('model.onnx', providers={providers}).run(None, {{'x': x(0)}})"
    audit = only(app(text, standin(**config)))
    assert (audit.exit_code, audit.application.blame) == (3, "fallback")
    assert words in audit.results[-1].reason


def test_further_targets_get_the_applications_calls(only, app, standin):
    env = standin(fault="is wrong", op="Softsign")
    text = "ort.InferenceSession('model.onnx', providers=[CPU]).run(None, {'x': x(0)})"
    audit = only(app(text, env), targets=["cuda:fp32"], explain=False)
    assert [r.verdict.clean for r in audit.results] == [True, True, False]


def test_inputs_that_look_wrong_are_pointed_out(tmp_path):
    import onnxruntime as ort

    text = "(float[1, 3, 48, 64] x) => (float[1, 4, 46, 62] y) { y = Conv(x, w) }"
    path = graphs.saved(tmp_path, graphs.model(text, w=graphs.normal(4, 3, 3, 3) / 4))
    ys, xs = np.mgrid[:48, :64]
    photo = np.stack([ys / 48, xs / 64, np.sin(xs / 9 + ys / 7) ** 2], -1).astype(np.float32)
    right = photo.transpose(2, 0, 1)[None].copy()
    feeds = {
        "none": [right, right / 2, right / 3],
        "unchanging": [right] * 3,
        "zero": [right * 0],
        "nan": [right, right + np.nan],
        "scale": [right * 255],
        "layout": [photo.reshape(1, 3, 48, 64)],
    }
    before = ort.InferenceSession(path), ort.InferenceSession.run, dict(os.environ)
    with epaudit.capture(pictures=True) as captured:
        for number, arrays in enumerate(feeds.values()):
            overrides = {"disabled_optimizers": [f"Other{number}"]}
            session = ort.InferenceSession(path, **overrides) if number else before[0]
            for array in arrays:
                session.run(None, {"x": array})
    assert (ort.InferenceSession.run, dict(os.environ)) == before[1:]
    kinds = [[each.kind for each in audit.application.suspects] for audit in captured.audits]
    assert (captured.exit_code, kinds) == (0, [[kind] for kind in feeds])
    assert epaudit.render(captured.audits[-1], "html").count("unscrambled") == 2


@posix
@pytest.mark.parametrize(("number", "to_group"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_a_server_that_is_stopped_is_audited_and_hears_it_once(app, tmp_path, number, to_group):
    command = app("""
        import signal, time
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        ort.InferenceSession("model.onnx").run(None, {"x": x(0)})
        open("ready", "w").close()
        while not heard:
            time.sleep(0.01)
        time.sleep(0.6)
        sys.exit(len(heard) - 1)
    """)
    (scratch := tmp_path / "scratch").mkdir()
    main = subprocess.Popen(
        [sys.executable, "-m", "epaudit", "run", "--json", "-", "--", *command],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    while not Path("ready").exists():
        assert main.poll() is None
        time.sleep(0.02)
    (os.killpg if to_group else os.kill)(main.pid, number)
    (audit,) = json.loads(main.communicate(timeout=60)[0])
    assert (main.returncode, audit["application"]["calls"]) == (0, 1)
    assert not list(scratch.glob("epaudit-*"))


def test_a_failing_program_is_never_exit_0(only, app):
    audit = only(app("ort.InferenceSession('model.onnx').run(None, {'x': x(0)}); os._exit(7)"))
    assert (audit.exit_code, audit.application.status) == (3, 7)
    assert audit.results[0].verdict.clean and "status 7" in audit.conclusion


@posix
def test_a_crash_inside_a_call_is_replayed(only, app, standin):
    text = "ort.InferenceSession('model.onnx', providers=[CUDA]).run(None, {'x': x(0)})"
    audit = only(app(text, standin(fault="segfaults", op="Softsign")), explain=False)
    assert [r.symptom for r in audit.results] == ["crash", "crash"]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [([], "pass", "never imported"), (["-I"], "pass", "python -I"), ([], "1/0", "status 1")],
)
def test_a_program_without_a_session_is_told_why(flags, code, words):
    found = epaudit.run([sys.executable, *flags, "-c", code])
    assert (found.exit_code, words in found.conclusion) == (3, True)


def test_a_broken_capture_leaves_the_program_alone_and_is_no_pass(app):
    command = app("""
        import shutil
        s = ort.InferenceSession("model.onnx")
        s.run(None, {"x": x(0)})
        sys.modules["_epaudit.wire"].write = None
        assert s.run(None, {"x": x(1)})[0].shape == (2, 16)
    """)
    found = epaudit.run(command)
    assert (found.status, found.exit_code, "missed something" in found.conclusion) == (0, 3, True)


def test_the_capture_is_bounded_and_says_what_it_left_out(only, app):
    command = app("""
        s = ort.InferenceSession("model.onnx")
        for n in range(1, 501):
            s.run(None, {"x": x(n, {77: 3, 300: 50_000}.get(n, 2))})
    """)
    audit = only(command, max_calls=16, max_megabytes=1)
    kept = [int(sample.label.split()[1]) for sample in audit.results[0].samples]
    assert {1, 2, 77} <= set(kept) and max(kept) > 250 and 300 not in kept
    assert audit.coverage.not_checked[:2] == (
        f"{500 - len(kept)} of 500 calls",
        "1 for lack of room (raise --max-megabytes)",
    )


@given(st.integers(1, 80), st.integers(1, 2000), st.integers(1, 90))
def test_the_chooser_keeps_within_its_bound_and_reaches_the_end(most, calls, shapes):
    chooser, kept = Chooser(most), set()
    for number in range(1, calls + 1):
        keeps, dropped = chooser.keeps(number, number % shapes)
        kept = kept - set(dropped) | ({number} if keeps else set())
        assert len(kept) <= most
    assert 1 in kept and (most < 16 or max(kept) >= calls // 2)


def test_a_bare_interpreter_starts_in_silence(cli, tmp_path):
    venv.create(tmp_path / "bare", symlinks=os.name != "nt")
    for packages in (tmp_path / "bare").rglob("site-packages"):
        (packages / "sitecustomize.py").write_text("print('theirs')")
    done = cli("run", "-q", "--", find_environment(str(tmp_path / "bare"), []).python, "-c", "")
    assert (done.returncode, done.stderr, done.stdout.split()[0]) == (3, "", "theirs")
    assert "never imported onnxruntime" in done.stdout
