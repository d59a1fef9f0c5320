"""A file from someone else is only data."""

import json
import random
import shlex
import sys
import zipfile
from contextlib import suppress

import graphs
import pytest

import epaudit
from epaudit.backends import allowed
from epaudit.backends.process import Process

FORMAT2 = graphs.DATA / "format2"


def document_of(baseline):
    with zipfile.ZipFile(baseline) as archive:
        return json.loads(archive.read("baseline.json"))


def rewritten(baseline, document, name="edited.epaudit"):
    with zipfile.ZipFile(baseline) as old, zipfile.ZipFile(baseline.parent / name, "w") as new:
        for member in old.namelist():
            is_document = member == "baseline.json"
            new.writestr(member, json.dumps(document) if is_document else old.read(member))
    return baseline.parent / name


@pytest.fixture
def home(tmp_path, layers, monkeypatch):
    """What came in an archive: a baseline, its model, and programs that leave a mark."""
    monkeypatch.chdir(tmp_path)
    epaudit.record(layers, "b.epaudit", targets="cpu", samples=1, max_slowdown=1000, atol=1)
    for name in ("python", "env/bin/python", "onnxruntime/bin/python"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/mark\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "precious.txt").write_text("precious")
    return tmp_path


@pytest.fixture
def actions(monkeypatch):
    """The interpreters that are started, and the requirements that would be installed."""
    started, installed, start = set(), set(), Process.__init__

    def noted(self, command, *more):
        started.add(command[0])
        start(self, command, *more)

    def refused(requirements, libraries):
        installed.update(requirements)
        raise epaudit.EpauditError("there is no index")

    monkeypatch.setattr(Process, "__init__", noted)
    monkeypatch.setattr("epaudit.backends.environments._cached", refused)
    return started, installed


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (
            {"targets": {"a": 'cpu@onnxruntime b;os_name!="/"'}},
            "-t 'cpu@onnxruntime b;os_name!=\"/\"'",
        ),
        ({"targets": {"a": "cpu:fp32", "b": "cpu@./python"}}, "-t cpu:fp32 -t cpu@./python"),
        ({"targets": {"a": "cpu@onnxruntime"}}, "-t cpu@onnxruntime"),  # a folder has that name
        (
            {"targets": {"a": "cpu@onnxruntime==1.20 tensorrt"}},
            "-t 'cpu@onnxruntime==1.20 tensorrt'",
        ),
        ({"targets": {"a": "onnxruntime_ep_x"}}, "-t onnxruntime_ep_x"),
        ({"reference": "cpu@env"}, "--reference cpu@env"),
        ({"session": {"optimized_model_filepath": "a"}}, "-S optimized_model_filepath=a"),
        (
            {"session": {"ep.openvinoexecutionprovider.cache_dir": "a"}},
            "-S ep.openvinoexecutionprovider.cache_dir=a",
        ),
        (
            {"targets": {"a": "ov"}, "provider_options": {"ov.cache_dir": "a"}},
            "-O openvino.cache_dir=a",
        ),
        (
            {"targets": {"a": "trt"}, "provider_options": {"cuda.user_compute_stream": "8"}},
            "-O cuda.user_compute_stream=8",
        ),
    ],
)
def test_a_refusal_prints_the_flags_to_give(home, actions, change, flags):
    edited = rewritten(home / "b.epaudit", document_of(home / "b.epaudit") | change)
    with pytest.raises(epaudit.EpauditError) as refusal:
        epaudit.verify(edited)
    assert str(refusal.value).endswith(f": {flags}") and actions == (set(), set())


def test_naming_the_targets_does_not_admit_the_reference(home):
    document = document_of(home / "b.epaudit") | {"reference": "cpu@./python"}
    with pytest.raises(epaudit.EpauditError, match="--reference"):
        epaudit.verify(edited := rewritten(home / "b.epaudit", document), targets="cpu")
    assert epaudit.verify(edited, reference="cpu").upgrade.safe
    assert not (home / "mark").exists()


def test_the_printed_flags_verify_an_honest_baseline(cli, layers, standin):
    wrong, right = standin(fault="is wrong", op="Softsign"), standin()
    targets = ["-t", f"cuda:fp32@{wrong}", "-t", f"cuda:fp32@{right}", "--no-explain"]
    assert cli("record", layers, "--samples", 1, *targets).returncode == 1
    refused = cli("verify", "model.epaudit")
    flags = shlex.split(refused.stderr.rpartition("your own: ")[2])
    results = json.loads(cli("verify", "model.epaudit", *flags, "--json", "-").stdout)["results"]
    assert (refused.returncode, [r["history"]["change"] for r in results]) == (2, ["known", "none"])


@pytest.mark.parametrize(
    ("key", "value", "is_allowed"),
    [
        ("openvino.load_config", '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}', True),
        ("openvino.load_config", '{"CPU": {"CACHE_DIR": "here"}}', False),
        ("openvino.load_config", "settings.json", False),
        ("openvino.device_type", "HETERO:GPU.1,CPU", True),
        ("openvino.device_type", "./plugin.so", False),
        ("tensorrt.trt_profile_min_shapes", "/a/b:1x3", True),
        ("tensorrt.trt_extra_plugin_lib_paths", "a.so", False),
        ("tensorrt.trt_engine_cache_enable", "True", False),
        ("qnn.backend_path", "a.so", False),
    ],
)
def test_what_is_listed(key, value, is_allowed):
    assert allowed.allows_option(key, value) == is_allowed


def fields(value, path=()):
    """The way to each value in a document, tables and lists included."""
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else items:
        yield (*path, key)
        yield from fields(item, (*path, key))


def hostile(old, home, chance):
    """Mostly of the old one's type, so that it gets past the decoder."""
    envs = ["./python", str(home / "python"), "env", "onnxruntime", 'onnxruntime x;os_name!="/"']
    file = str(home / "precious.txt")
    texts = [*envs, *(f"cpu:fp32@{env}" for env in envs), file, "../a", "~nobody/a", "a\0", ""]
    texts += ["1.20 stranger", "hf://a/b", "//host/share/a"]
    keys = ["optimized_model_filepath", "session.optimized_model_filepath", "enable_profiling"]
    keys += ["openvino.cache_dir", "onnxruntime-ep-stranger", "cpu:fp32"]
    if isinstance(old, dict):
        return old | {chance.choice(keys): chance.choice([file, "1", chance.choice(texts)])}
    if isinstance(old, list):
        return chance.choice([[], old * 2, [chance.choice(texts)]])
    if isinstance(old, bool):
        return not old
    return chance.choice([-1, 0, 2**40] if isinstance(old, int | float) else texts)


def edited(document, path, home, chance):
    holder = copy = json.loads(json.dumps(document))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = hostile(holder[path[-1]], home, chance)
    return copy


def files_in(home):
    return {f: f.read_bytes() for f in home.rglob("*") if f.is_file() and "edited" not in f.name}


@pytest.mark.parametrize("part", range(4))
def test_no_edit_of_any_field_makes_a_baseline_act(home, actions, part):
    document, before = document_of(home / "b.epaudit"), files_in(home)
    chance, ran = random.Random(part), 0
    for path in list(fields(document))[part::4]:
        for _ in range(1 if path[0] == "audit" else 6):
            baseline = rewritten(home / "b.epaudit", edited(document, path, home, chance))
            with suppress(epaudit.EpauditError):
                ran += bool(epaudit.verify(baseline).results)
            started, installed = actions
            assert started <= {sys.executable} and files_in(home) == before, path
            assert all(map(allowed.allows_requirement, installed)), path
    assert ran > 10


@pytest.mark.parametrize("form", ["text", "markdown", "html", "junit"])
def test_no_edit_of_any_field_makes_a_saved_audit_act(home, actions, form):
    document = json.loads((FORMAT2 / "audit.json").read_text())
    chance, before, shown = random.Random(form), files_in(home), 0
    for path in fields(document):
        (home / "edited.json").write_text(json.dumps(edited(document, path, home, chance)))
        with suppress(epaudit.EpauditError):
            shown += bool(epaudit.render(epaudit.load_audits(home / "edited.json"), form))
    assert (actions, files_in(home), shown > 50) == ((set(), set()), before, True)


def test_a_replay_writes_nothing_that_its_program_did_not(tmp_path, monkeypatch, standin):
    monkeypatch.chdir(tmp_path)
    graphs.saved(tmp_path, graphs.layers())
    env = standin(providers=["OpenVINOExecutionProvider"])
    (tmp_path / "app.py").write_text(
        """import numpy, onnxruntime
options = {"dump_subgraphs": "1", "load_config": '{"CPU": {"CACHE_DIR": "theirs"}}'}
session = onnxruntime.InferenceSession("model.onnx", None, [("OpenVINOExecutionProvider", options)])
session.run(None, {"x": numpy.ones((2, 16), "f")})
"""
    )
    assert epaudit.run([env.python, "app.py"]).exit_code == 0
    own, *replays = map(json.dumps, env.sessions)
    assert "theirs" in own and replays and not any("theirs" in r or "dump" in r for r in replays)
