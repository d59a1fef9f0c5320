import getpass
import json
import re
import shutil
import socket
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import graphs
import pytest

import epaudit
from epaudit.base import replace
from epaudit.base.privacy import redact
from epaudit.model.examples import variance
from epaudit.records import Gpu, Verdict
from epaudit.report import tables
from epaudit.report.terminal import table_text

NAMES = ["<script>alert(1)</script>", "a|b", "[/bold]", "\x1b[31m`\n# x"]


@pytest.fixture
def audit(standin):
    model = graphs.model(
        "(float[1, 1, 32, 32] x) => (float[1, 1, 32, 32] y) "
        "{ a = Neg(x) b = Softsign(a) y = Neg(b) }"
    )
    first, second, last = model.graph.node
    model.graph.input[0].name = first.input[0] = NAMES[3] + NAMES[2]
    model.graph.output[0].name = last.output[0] = NAMES[1] + NAMES[0]
    second.name = NAMES[0]
    return epaudit.compare(
        model, targets=["cpu", "cuda:fp32"], env=standin(fault="is wrong", op="Softsign")
    )


def test_names_stay_text_in_every_format(audit):
    text, markdown, html, junit = (
        epaudit.render(audit, form) for form in ("text", "markdown", "html", "junit")
    )
    assert all(name in text for name in NAMES[:3])
    assert "\x1b" not in text + markdown + html + junit
    assert "<script>" not in markdown + html + junit
    assert "\n# x" not in markdown
    row = next(line for line in markdown.splitlines() if line.startswith("| a"))
    assert re.split(r"(?<!\\)\|", row)[2].strip() == "diverged"
    assert NAMES[0] in ElementTree.fromstring(junit).find(".//failure").text


@pytest.mark.parametrize(
    ("template", "headings"),
    [
        (
            "onnxruntime",
            "Describe the issue, To reproduce, Urgency, Platform, OS Version, ONNX Runtime "
            "Installation, ONNX Runtime Version or Commit ID, ONNX Runtime API, Architecture, "
            "Execution Provider, Execution Provider Library Version",
        ),
        ("tensorrt", "Description, Environment, Relevant Files, Steps To Reproduce"),
    ],
)
def test_markdown_follows_the_form_and_fits_however_large(audit, template, headings):
    wordy = replace(audit.results[1], notes=("<" * 5000,) * 3)
    for results in (audit.results, (wordy,) * 40):
        text = epaudit.render(replace(audit, results=results), "markdown", template=template)
        assert ", ".join(re.findall(r"^###? (.+)", text, re.M)) == headings
        assert len(text) < 65_536


def test_text_fits_a_hundred_columns(audit):
    long = replace(audit.results[1], target="cuda:fp32@" + "x" * 300, reason="y" * 300)
    assert max(map(len, epaudit.render(replace(audit, results=(long,))).splitlines())) <= 100


def test_several_audits_point_at_what_the_failing_ones_share(audit):
    def on(name, capability, driver, verdict):
        gpu = Gpu(index=0, name=name, compute_capability=capability, memory=None, cuda_device=0)
        machine = replace(audit.fingerprint, gpus=(gpu,), driver=driver)
        return replace(
            audit, fingerprint=machine, results=(replace(audit.results[1], verdict=verdict),)
        )

    audits = [
        on("A100", "8.0", "550", Verdict.DIVERGED),
        on("A30", "8.0", "580", Verdict.DIVERGED),
        on("V100", "7.0", "550", Verdict.NOISE),
    ]
    for form in ("markdown", "html"):
        assert "fails in env 1, env 2. Only there: compute capability 8.0." in epaudit.render(
            audits, form
        )


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="the stand-in needs POSIX")
def test_nothing_shareable_says_who_or_where(cli, tmp_path, standin):
    home, uuid = tmp_path / "people/wilhelmina", "GPU-0123abcd-0000-1111-2222-333344445555"
    home.mkdir(parents=True)
    env = home / "env"
    env.symlink_to(
        standin(fault="raises", op="Softsign", log="{USER} {HOME}/x {API_TOKEN} " + uuid)
    )
    variables = {
        "HOME": str(home),
        "USER": "wilhelmina",
        "LOGNAME": "wilhelmina",
        "API_TOKEN": "hunter2hunter2",
    }
    variables |= {"CUDA_VISIBLE_DEVICES": uuid, "ORT_TENSORRT_CACHE_PATH": f"{home}/engines"}
    reports = [
        part
        for form in ("json", "markdown", "html", "junit")
        for part in (f"--{form}", f"out.{form}")
    ]
    model = graphs.layers()
    model.graph.node[3].doc_string = f'File "{home}/train.py", line 7'
    model = graphs.saved(home, model)
    done = cli(
        "compare",
        model,
        "-t",
        f"cuda:fp32@{env}",
        "--bundle",
        "b.zip",
        *reports,
        variables=variables,
    )
    cli("env", "--env", env, "--json", "out.env", "--markdown", "out.md", variables=variables)
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        shared = [bundle.read(name) for name in bundle.namelist()]
    shared += [file.read_bytes() for file in tmp_path.glob("out.*")]
    assert (done.returncode, len(shared)) == (1, 17)
    assert b"CUDA failure 700" in (tmp_path / "out.json").read_bytes()
    for secret in (str(home), "wilhelmina", "hunter2", uuid, f"hostname={socket.gethostname()}"):
        assert not any(secret.encode() in data for data in shared), secret


def test_this_machines_own_names_are_redacted():

    text = f"{getpass.getuser()} on {socket.gethostname()} in {Path.home() / 'x'} C:\\Users\\bo\\y"
    assert redact(text).replace("\\", "/") == "<user> on <host> in ~/x ~/y"


def test_a_saved_audit_renders_as_the_live_one_did(cli, tmp_path, audit):
    (tmp_path / "a.json").write_text(audit.to_json(), encoding="utf-8")
    assert cli("report", "a.json").stdout == epaudit.render(audit, "markdown")
    (tmp_path / "b.json").write_text(json.dumps({"schema": 1}))
    assert cli("report", "b.json").returncode == 2


@pytest.mark.browser
def test_the_page_works_offline_in_a_real_browser(tmp_path, audit):
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium or Chrome on PATH")
    (path := tmp_path / "page.html").write_text(epaudit.render(audit, "html"), encoding="utf-8")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=program).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
        page.set_viewport_size({"width": 420, "height": 800})
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("h1").inner_text() == f"model.onnx\n{audit.conclusion}"
        assert NAMES[0] in page.locator("body").inner_text()
        assert (page.locator("svg").count(), page.locator("script").count()) == (3, 0)
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [32] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_redaction_leaves_the_models_own_names_and_the_fix_alone(monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    model = variance()
    (node,) = (node for node in model.graph.node if node.name == "norm")
    node.name = "/a/root/bn"
    (result,) = epaudit.compare(model, targets="cpu:fp16").results
    assert result.culprit.nodes == result.faults[0].remedy.keep == ("/a/root/bn",)
    assert "keep=['/a/root/bn']" in result.cause.fix


def test_columns_line_up_by_the_cells_that_characters_take():
    table = tables.Table(
        ["output", "verdict", "error"], [["概率", "noise", "1"], ["y", "failed", ""]]
    )
    assert table_text(table, indent=1).plain.splitlines() == [
        " output  verdict  error",
        " 概率    noise        1",
        " y       failed",
    ]
