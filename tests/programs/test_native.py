"""`epaudit run` on real programs in C, C++ and JavaScript.

EPAUDIT_TEST_NATIVE names a folder with conda-forge's onnxruntime-cpp in cpp/, and with
onnxruntime-node in node_modules/. `.ci/run` makes one.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import graphs
import numpy as np
import onnx
import psutil
import pytest
from standins import nvidia_stubs

import epaudit
from epaudit.backends import read_values
from epaudit.backends.worker.capture.choosing import Chooser
from epaudit.backends.worker.capture.imports import with_capture
from epaudit.programs.captured import noted, read_sessions
from epaudit.programs.native import SOURCES, native_library
from epaudit.programs.replay import options_given

HERE = Path(__file__).with_name("native")
NEEDS = Path(os.environ.get("EPAUDIT_TEST_NATIVE", "absent")).absolute()
HEADERS = NEEDS / "cpp/include/onnxruntime/core/session"
WHEEL = Path(np.__file__).parents[1] / "onnxruntime/capi"

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    if not HEADERS.exists():
        pytest.skip("needs onnxruntime-cpp in $EPAUDIT_TEST_NATIVE/cpp")

    @functools.cache
    def build(source, *flags):
        libraries, program = NEEDS / "cpp/lib", tmp_path_factory.mktemp("built") / "app"
        links = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
        command = ["c++" if source.endswith("pp") else "cc", HERE / source, f"-I{HEADERS}", *flags]
        command += ["-o", program, "-lm", "-ldl", "-pthread", *links * ("-DDLOPEN" not in flags)]
        subprocess.run(command, check=True)
        return program

    return build


@pytest.fixture
def program(built, layers, tmp_path, monkeypatch):
    """app.c, which opens the library of epaudit's own release, so that none must be installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_LIBRARY", str(next(WHEEL.glob("libonnxruntime.so*"))))
    return built("app.c", "-DDLOPEN")


def captured(folder, *command, library=None, calls=64, **variables):
    """The sessions, without their audit."""
    (folder := folder / "capture").mkdir()
    setting, library = f"{calls},1000000,{folder}", str(library or native_library())
    variables = with_capture(os.environ | variables, setting, library)
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr, noted(folder, "problems")) == (0, "the end\n", [])
    return read_sessions(folder)


def test_the_positions_and_fields_are_those_of_the_real_header(built, tmp_path):
    ours = (SOURCES / "api.h").read_text()
    functions = re.findall(r"F\((\d+), \d+, [^,]+, (\w+),", ours)
    checks = [f"offsetof(OrtApi, {name}) == {place} * sizeof(void *)" for place, name in functions]
    for body, kind in re.findall(r"typedef struct \{([^{]*?)\} (\w+ProviderOptions);", ours):
        fields = re.findall(r"(\w+)[,;]", body)
        checks += [f"offsetof(Ort{kind}, {each}) == offsetof({kind}, {each})" for each in fields]
    lines = ["#include <onnxruntime_c_api.h>", '#include "api.h"']
    lines += [f'_Static_assert({check}, "{check}");' for check in checks]
    assert len(functions) == ours.count("\n    F(") and len(checks) > len(functions) + 15
    command = ["cc", "-fsyntax-only", f"-I{HEADERS}", f"-I{SOURCES}", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_every_way_of_calling_is_seen_and_the_program_is_untouched(cli, program, tmp_path):
    alone = subprocess.run([program, "ways"], capture_output=True, text=True)
    done = cli("run", "-q", "--json", "a.json", "--", program, "ways")
    assert (done.returncode, done.stderr) == (0, alone.stderr)
    assert done.stdout.startswith(alone.stdout) and "refused" in alone.stdout
    (audit,) = epaudit.load_audits(tmp_path / "a.json")
    used = audit.application
    assert (audit.samples, used.calls, used.ways) == (4, 5, ("Run", "RunWithBinding", "RunAsync"))
    assert audit.results[1].session == {
        "intra_op_num_threads": "2",
        "graph_optimization_level": "ORT_ENABLE_BASIC",
        "session.set_denormal_as_zero": "1",
        "run.memory.enable_memory_arena_shrinkage": "",
    }
    assert [warning[:13] for warning in audit.warnings] == ["call 4 raised"]


@pytest.mark.parametrize("flags", [(), ("-fno-plt", "-O2"), ("-fsanitize=address",)])
def test_a_program_that_links_the_runtime_is_seen(built, program, tmp_path, flags):
    (session,) = captured(
        tmp_path, built("app.c", *flags), "outside", ASAN_OPTIONS="detect_leaks=0"
    )
    assert (session.opening.asked, session.total) == ([("CPUExecutionProvider", {})], 1)


@pytest.mark.packages
def test_a_cpp_program_is_replayed_on_its_own_release(only, built, release, tmp_path, monkeypatch):
    version = max((NEEDS / "cpp/lib").glob("libonnxruntime.so.*.*")).name.partition("so.")[2]
    release(f"onnxruntime=={version}")
    model = graphs.model("""(string[3] words, float[2, 2] x)
        => (string[3] same, seq(map(int64, float)) scores) {
        same = Identity(words)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 9]>(x) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    graphs.saved(tmp_path, model)
    monkeypatch.chdir(tmp_path)
    audit = only([built("app.cpp")], quick=True, keep="kept")
    assert (audit.exit_code, audit.results[1].runtime.version) == (0, version)
    assert [output.verdict for output in audit.results[0].outputs] == ["identical"] * 2
    assert np.load("kept/model.inputs.npz")["words"].tolist() == ['café "\\\n', "", "🙂"]


def test_a_release_that_cannot_be_installed_is_said(only, built, program, monkeypatch):
    def refuse(*_):
        raise epaudit.EpauditError("there is no index")

    monkeypatch.setattr("epaudit.programs.runtimes.find_environment", refuse)
    audit = only([built("app.c"), "plain"], quick=True)
    assert audit.results[0].verdict.clean and "cannot be installed" in audit.warnings[0]


@pytest.mark.packages
def test_a_node_program_that_scrambles_its_pixels_is_told_from_python(app, tmp_path, monkeypatch):
    if not (shutil.which("node") and (NEEDS / "node_modules/onnxruntime-node").exists()):
        pytest.skip("needs node, and onnxruntime-node in $EPAUDIT_TEST_NATIVE/node_modules")
    monkeypatch.setenv("NODE_PATH", str(NEEDS / "node_modules"))
    text = "(float[1, 3, 48, 64] x) => (float[1, 4, 46, 62] y) { y = Conv(x, w) }"
    graphs.saved(tmp_path, graphs.model(text, w=graphs.normal(4, 3, 3, 3)))
    np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8).tofile("pixels.rgb")
    python = app("""
        pixels = np.fromfile("pixels.rgb", np.uint8).reshape(1, 48, 64, 3).transpose(0, 3, 1, 2)
        ort.InferenceSession("model.onnx").run(None, {"x": pixels.astype("f") / 255})
    """)
    assert epaudit.run(python, keep="good", quick=True).exit_code == 0
    for word, code, kinds in (("right", 0, []), ("scrambled", 1, ["layout"])):
        (audit,) = epaudit.run(["node", HERE / "app.js", word], against="good", quick=True).audits
        assert (audit.exit_code, [each.kind for each in audit.inputs_differ]) == (code, kinds)


@pytest.mark.parametrize("mode", ["weights", "files", "folder"])
def test_the_weights_are_those_that_the_program_gave(only, program, mode):
    Path("other").mkdir()
    for seed, path in enumerate(("other/model.onnx", "model.onnx")):
        onnx.save(graphs.layers(seed * 5), path, save_as_external_data=True, location="w")
    audit = only([program, mode], quick=True)
    assert audit.exit_code == 0
    assert audit.model.sha256 != epaudit.model.load.load_model(Path("model.onnx")).info.sha256


@pytest.mark.parametrize(("mode", "asked"), [("cuda", "cuda"), ("npu", "PREFER_NPU")])
def test_a_provider_that_did_not_run_is_no_pass(only, program, monkeypatch, mode, asked):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    used = (audit := only([program, mode], quick=True)).application
    assert (audit.exit_code, used.blame, used.asked, used.ran) == (
        3,
        "fallback",
        (asked,),
        ("cpu",),
    )


@pytest.mark.skipif(not nvidia_stubs.PROVIDERS[0].exists(), reason="needs onnxruntime-gpu")
def test_the_options_of_nvidias_real_providers_are_read(program, tmp_path):
    for library, functions in nvidia_stubs.wanted().items():
        nvidia_stubs.build(tmp_path / "system", library, functions)
    (tmp_path / "capture").mkdir()
    variables = with_capture(os.environ, f"1,1,{tmp_path / 'capture'}", str(native_library()))
    subprocess.run([program, "tensorrt"], env=variables | {"LD_LIBRARY_PATH": "system"})
    (session,) = read_sessions(tmp_path / "capture")  # which the stubs do not let open
    assert [options_given(session.opening, name) for name, _ in session.opening.asked] == [
        {"trt_fp16_enable": "True"},
        {"use_tf32": "0"},
    ]


def test_a_device_that_was_picked_is_known(program, tmp_path):
    (session,) = captured(tmp_path, program, "device by number")
    (number,) = session.opening.chosen
    assert session.opening.devices[number].provider == session.opening.ran[0]


def test_mistakes_in_binding_are_named(only, program, tmp_path):
    assert "it was freed" in only([program, "refills"], quick=True).warnings[0]
    model = graphs.model("(float[16, 16] x) => (float[16, 16] y) { y = Transpose(x) }")
    graphs.saved(tmp_path, model)
    assert only([program, "overlap"], quick=True).results[0].cause.kind == "overlap"


def test_a_fork_is_followed_and_a_deleted_model_is_kept(program):
    found = epaudit.run([program, "forks"], quick=True)
    assert (found.exit_code, len({audit.application.process for audit in found.audits})) == (0, 2)


@pytest.mark.parametrize(("arguments", "status"), [(["plain", "7"], 7), (["killed"], -9)])
def test_the_programs_end_is_its_own_and_its_calls_outlast_it(only, program, arguments, status):
    audit = only([program, *arguments], quick=True)
    assert (audit.exit_code, audit.application.status, audit.samples) == (3, status, 1)


def test_a_daemon_that_hides_its_variables_is_no_pass(only, program, monkeypatch):
    monkeypatch.setattr("epaudit.programs.survivors._GRACE_SECONDS", 0.2)
    audit = only([program, "daemon"], quick=True)
    psutil.Process(int(re.search(r"left app \((\d+)\) running", audit.conclusion)[1])).kill()
    assert audit.exit_code == 3


@pytest.mark.parametrize("most", [1, 5, 16, 64])
def test_it_keeps_the_calls_that_python_would(program, tmp_path, most):
    (session,) = captured(tmp_path, program, "many", calls=most)
    chooser, kept = Chooser(most), set()
    for number in range(1, 501):
        keeps, dropped = chooser.keeps(number, number * (number in (77, 300)))
        kept = kept - set(dropped) | ({number} if keeps else set())
    assert {call.number for call in session.calls} == kept - {300}  # which is over the megabyte
    counts = session.total, session.over_bytes, session.unseen_shapes
    assert counts == (500, 300 in kept, chooser.unseen)


def test_a_gpus_memory_is_read_through_the_driver(program, tmp_path):
    """The driver's stand-in gives sevens, once it has been waited for in the right context."""
    driver = """
        static long current, waited;
        int cuPointerGetAttribute(long *context, int which, void *at) { *context = 5; return 0; }
        int cuCtxPushCurrent_v2(long context) { current = context; return 0; }
        int cuCtxPopCurrent_v2(long *context) { return current = waited = 0; }
        int cuCtxSynchronize(void) { waited = current; return 0; }
        int cuMemcpyDtoH_v2(float *host, void *device, long size) {
            for (long i = 0; i < size / 4; i++) host[i] = 7;
            return waited != 5;
        }"""
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-olibcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    (session,) = captured(tmp_path, program, "device")
    (call,) = session.calls
    assert call.inputs["x"][0] == "cuda" and (read_values(session.inputs(call))["x"] == 7).all()


@pytest.mark.gpu
def test_values_on_a_real_gpu_are_judged(only, program, monkeypatch):
    libraries = ":".join(map(str, WHEEL.parents[1].glob("nvidia/*/lib")))
    monkeypatch.setenv("LD_LIBRARY_PATH", libraries, prepend=":")
    audit = only([program, "gpu"], quick=True)
    assert (audit.exit_code, audit.samples, audit.application.ran[0]) == (0, 4, "cuda")
    assert not audit.warnings


@pytest.mark.parametrize(
    ("sanitiser", "modes"),
    [
        ("address,undefined", ["ways", "threads", "many", "weights", "refills", "cuda", "npu"]),
        ("thread", ["ways", "threads"]),
    ],
)
def test_the_library_is_clean_under_a_sanitiser(built, program, tmp_path, sanitiser, modes):
    flags = (f"-fsanitize={sanitiser}", "-g", "-Wall", "-Werror")
    library, checked = native_library(flags), built("app.c", *flags)
    # The runtime is not built for it, so its own locks are invisible. And it has a leak.
    checks = {"TSAN_OPTIONS": "ignore_noninstrumented_modules=1:suppressions=runtime.txt"}
    checks["LSAN_OPTIONS"] = "suppressions=leaks.txt:print_suppressions=0"
    Path("runtime.txt").write_text("called_from_lib:libonnxruntime.so\n")
    Path("leaks.txt").write_text("leak:cpuinfo\n")
    for mode in modes:
        (tmp_path / mode).mkdir()
        (session,) = captured(tmp_path / mode, checked, mode, library=library, **checks)
        assert session.calls and (mode != "threads" or session.total == 480)


def test_a_machine_without_a_compiler_is_told_what_to_install(only, app, monkeypatch, tmp_path):
    monkeypatch.setenv("EPAUDIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", "no-such-compiler")
    heard = []
    found = epaudit.run(["true"], progress=heard.append)
    assert found.exit_code == 3
    assert all("install a C compiler" in words for words in (found.conclusion, heard[0]))
    python = app("ort.InferenceSession('model.onnx').run(None, {'x': x(0)})")
    assert only(python, quick=True).exit_code == 0


def test_another_system_is_told_what_to_do_instead(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))
    assert "--inputs FILE --outputs FILE" in epaudit.run(["true"]).conclusion
