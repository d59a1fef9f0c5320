"""What a maintainer gets, and what stays private."""

import json
import subprocess
import zipfile

import graphs
import msgspec
import pytest

import epaudit
from epaudit import records
from epaudit.model.listing import listing
from epaudit.report.allowed import allowed_of


def bundled(tmp_path, model, env, **keywords):
    keywords |= {"bundle": tmp_path / "b.zip", "samples": 1, "command": f"epaudit compare {model}"}
    audit = epaudit.compare(model, targets=f"cuda:fp32@{env}", **keywords)
    zipfile.ZipFile(tmp_path / "b.zip").extractall(folder := tmp_path / "bundle")
    return audit, folder, (folder / "report.md").read_text(encoding="utf-8")


def test_the_report_has_the_graph_the_values_and_what_the_script_prints(tmp_path, layers, standin):
    env = standin(fault="is wrong", op="Softsign", factor=2)
    audit, folder, report = bundled(tmp_path, layers, env)
    done = subprocess.run([env.python, "reproduce.py"], cwd=folder, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert sum("expected" in line and "got" in line for line in lines) == 5
    assert all(line.strip() in report for line in lines)
    assert "d: float32 2x16 = Softsign(c)" in report
    assert "epaudit compare model.onnx --inputs inputs.npz -t cuda:fp32" in report
    worst = audit.results[0].worst
    assert float(worst.values[0].got) == pytest.approx(2 * float(worst.values[0].expected))
    assert worst.values[0].index == worst.worst_index and worst.values[0].got in report
    for text in (report, (folder / "audit.json").read_text(encoding="utf-8")):
        assert tmp_path.name not in text and env.python.parents[2].name not in text


def test_a_crash_comes_with_its_native_stack(tmp_path, layers, standin):
    env = standin(fault="segfaults", op="Softsign")
    stack = bundled(tmp_path, layers, env, explain=False)[2].partition("native stack:")[2]
    assert "python" in stack.partition("FAULT")[0] and "+0x" in stack


def test_a_listing_has_attributes_small_constants_and_branches():
    model = graphs.model(
        """(bool c, float[n, 2] x) => (float[n, 2] y) {
            s = Softmax<axis = 0>(x)
            y = If(c) <then_branch = a () => (float[n, 2] p) { p = Mul(s, two) },
                       else_branch = b () => (float[n, 2] q) { q = Neg(s) }>
        }""",
        two=graphs.normal(1) * 0 + 2,
    )
    text = listing(model, {"x": "float32 3x2", "s": "float32 3x2"})
    assert "input  x: float32 nx2, given float32 3x2\nweight two: float32 1 = [2.0]" in text
    assert "s: float32 3x2 = Softmax(x, axis=0)" in text
    assert "  then_branch:\n    p = Mul(s, two)" in text


def test_an_anonymous_report_has_no_path(cli, tmp_path, layers, standin):
    env = standin(fault="is wrong", op="Softsign")
    (tmp_path / "models").mkdir()
    flags = ["--anonymize", "--json", "a.json", "--junit", "a.xml", "--html", "a.html"]
    variables = {"ORT_TENSORRT_CACHE_PATH": "/srv/secret/engines"}
    cli("record", layers, "-o", "models/a.epaudit", "-t", f"cuda:fp32@{env}", "--samples", 1)
    (tmp_path / "models/secret.epaudit").write_text("damaged")
    done = cli("verify", "models", "-t", f"cuda:fp32@{env}", *flags, variables=variables)
    shared = done.stdout + "".join(f.read_text(encoding="utf-8") for f in tmp_path.glob("a.*"))
    assert "secret" not in shared and env.python.parents[2].name not in shared
    (audit,) = json.loads((tmp_path / "a.json").read_text(encoding="utf-8"))
    assert audit["results"][0]["target"].startswith("cuda:fp32@onnxruntime")
    assert "values" not in audit["results"][0]["outputs"][0]


def test_a_new_field_is_private_until_it_is_listed(monkeypatch):
    fields = [("kind", str), ("used", bool), ("folder", str, "")]
    newer = msgspec.defstruct("CacheUse", fields, bases=(records.Record,), kw_only=True)
    monkeypatch.setitem(epaudit.report.allowed._ALLOWED, newer, "kind used")
    assert allowed_of(newer(kind="user", used=True, folder="mine")).folder == ""
