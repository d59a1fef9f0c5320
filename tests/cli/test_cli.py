"""The contract that scripts are written against: flags, exit codes, JSON keys, public names."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import graphs
import numpy as np
import pytest
from typer.main import get_command

import epaudit
from epaudit.cli.app import run
from epaudit.cli.commands import app
from epaudit.cli.flags import normalised
from epaudit.testing import assert_consistent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_json_on_stdout_is_strict_alone_and_has_the_contracts_keys(cli, tmp_path, layers, standin):
    np.savez(tmp_path / "x.npz", x=graphs.normal(2, 16))
    np.savez(tmp_path / "y.npz", y=np.full((2, 16), np.nan, np.float32))
    env = standin(fault="is wrong", op="Softsign")
    done = cli(
        "compare",
        layers,
        "--env",
        env,
        "-t",
        "CUDA:fp32",
        "--inputs",
        "x.npz",
        "--outputs",
        "y.npz",
        "--json",
        "-",
    )
    audit = json.loads(done.stdout, parse_constant=pytest.fail)
    result, external = audit["results"]
    assert (done.returncode, audit["schema"], len(audit["model"]["sha256"])) == (1, 1, 64)
    assert result.keys() >= {"target", "verdict", "reason", "outputs", "cause", "culprit"}
    assert result["outputs"][0].keys() >= {
        "name",
        "verdict",
        "relative_error",
        "excess",
        "patterns",
    }
    assert result["cause"].keys() >= {"kind", "fix"}
    assert result["culprit"].keys() >= {"nodes", "optimizers", "wrong_side"}
    assert (external["outputs"][0]["excess"], "culprit" in external) == (None, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-t cudda", "did you mean cuda"),
        ("-t cpu:fp8", "no precision"),
        ("-t cpu:tf32", "cpu has no tf32"),
        ("-t cuda:tf32 --no-tf32", "rules out"),
        ("-O nonsense", "PROVIDER.KEY=VALUE"),
        ("--shape x=1x2", "does not fit"),
        ("--dim n=2", "no dimension 'n'"),
        ("--range x=2:1", "LO at most HI"),
        ("--samples 0", "--samples takes"),
        ("--atol z=1", "no output 'z'"),
        ("--atol nan", "finite"),
        ("--timeout 0", "positive"),
        ("--inputs absent.npz", "no file absent.npz"),
        ("--engine-cache absent", "no folder"),
        ("--json - --markdown -", "both write to stdout"),
        ("--json model.onnx", "is read by this command"),
        ("--json a --html a", "two outputs"),
        ("--html absent/a.html", "no folder"),
        ("--template jira", "no template"),
        ("--bogus", "No such option"),
    ],
)
def test_bad_input_is_one_message_and_nothing_is_written(cli, tmp_path, layers, flags, words):
    before = layers.read_bytes()
    done = cli(
        "compare", "model.onnx", "-q", *([] if "-t " in flags else ["-t", "cpu"]), *flags.split()
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_record_replaces_only_a_baseline(cli, tmp_path, layers):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("record", layers, "-o", "notes.txt").returncode == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="fills the disk with a limit on file size")
@pytest.mark.parametrize(
    ("limit", "words"), [(2000, "cannot write out.html"), (100, "no room for temporary files")]
)
def test_a_full_disk_leaves_earlier_files_whole(tmp_path, layers, limit, words):
    import resource

    (tmp_path / "out.html").write_text("earlier")
    done = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "epaudit",
            "compare",
            layers,
            "-t",
            "cpu",
            "--samples=1",
            "--quick",
            "--html",
            "out.html",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, words in done.stderr) == (2, True)
    assert (tmp_path / "out.html").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a POSIX shell")
@pytest.mark.parametrize(("stdout", "code"), [(">/dev/full", 2), (">&-", 2), ("| true", 141)])
def test_files_are_written_whatever_becomes_of_stdout(tmp_path, layers, stdout, code):
    command = f'set -o pipefail; "$0" -m epaudit compare "$1" -t cpu -q --json a.json {stdout}'
    done = subprocess.run(
        ["bash", "-c", command, sys.executable, layers], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, done.stderr.count(b"\n")) == (code, code == 2)
    assert epaudit.load_audits(tmp_path / "a.json")[0].exit_code == 0


def test_a_console_that_lacks_a_letter_still_gets_the_report(tmp_path):
    model = graphs.saved(tmp_path, graphs.layers(), "модель é.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "epaudit", "compare", model, "-t", "cpu", "--json", "a.json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert (done.returncode, b"\\u044c \xe9.onnx" in done.stdout) == (0, True)
    assert epaudit.load_audits(tmp_path / "a.json")[0].model.name == model.name


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks an open file")
def test_a_report_that_another_program_has_open_is_kept(cli, tmp_path, layers):
    with (tmp_path / "a.html").open("w") as held:
        held.write("earlier")
        done = cli("compare", layers, "-t", "cpu", "-q", "--html", "a.html", "--json", "a.json")
    assert (done.returncode, "close any program" in done.stderr) == (2, True)
    assert (tmp_path / "a.html").read_text() == "earlier" and (tmp_path / "a.json").exists()


def test_the_shell_completes_commands_and_flags(cli):
    def completed(line):
        asked = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(variables={"_EPAUDIT_COMPLETE": "complete_bash", **asked}).stdout.split()

    assert completed("epaudit com") == ["compare"]
    assert completed("epaudit compare m.onnx --expl") == ["--explain", "--explain-budget"]
    assert "--install-completion" in cli("--help").stdout


def test_an_internal_error_is_no_fault_of_the_model(layers, monkeypatch, capsys):
    monkeypatch.setattr("epaudit.workflows.audit.judge", lambda *_, **__: [][0])
    assert run(["compare", str(layers), "-t", "cpu", "-q"]) == 2
    assert "internal error" in capsys.readouterr().err


def test_progress_is_logged_and_is_plain_when_piped(cli, layers, caplog):
    with caplog.at_level("INFO", "epaudit"):
        epaudit.compare(layers, targets="cpu")
    assert cli("compare", layers, "-t", "cpu").stderr.splitlines() == caplog.messages != []


def test_the_demo_runs(cli):
    done = cli("demo")
    assert done.returncode == 0
    assert "the weight 'running_variance'" in done.stdout
    assert "Wrote repaired.onnx: the model is repaired" in done.stdout


def test_the_public_names():
    names = (
        "Audit Audits Bisection Cause Culprit EpauditError Fault Fingerprint OutputResult Pattern "
        "ProgramAudit Remedy Repair TargetResult Verdict __version__ bisect capture compare "
        "convert_to_fp16 convert_to_fp32 fingerprint fix load_audits record render run verify"
    )
    assert epaudit.__all__ == names.split()
    assert all(hasattr(epaudit, name) for name in epaudit.__all__)
    assert (Path(epaudit.__file__).parent / "py.typed").exists()


def test_the_library_prints_nothing_and_works_inside_an_event_loop(capfd):
    import asyncio

    async def cell():
        return epaudit.compare(graphs.layers(), {"x": graphs.normal(3, 16)})

    assert isinstance(asyncio.run(cell()), epaudit.Audit)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(TypeError, match="'target'"):
        epaudit.compare(graphs.layers(), target="cpu")


def test_assert_consistent_fails_with_the_table(layers, standin):
    assert assert_consistent(layers, targets="cpu").exit_code == 0
    with pytest.raises(AssertionError, match=r"cuda:fp32 +skipped"):
        assert_consistent(layers, targets="cuda:fp32", env=standin(fault="takes nothing"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_links_in_the_docs_are_real(page):
    text = page.read_text(encoding="utf-8")
    known = get_command(app).commands
    verbs = "|".join(known)
    commands = re.findall(
        rf"^[ $-]*(?:run: )?epaudit ((?:{verbs})\b.*)",
        text.replace("\\\n", ""),
        re.M,
    )
    for command in commands:
        verb, *words = normalised(shlex.split(command, comments=True))
        assert known[verb].make_context(verb, words).params
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        other = (page.parent / link if link else page).read_text(encoding="utf-8")
        titles = re.findall(r"^#+ (.*)", other.lower(), re.M)
        anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
        assert not anchor or anchors.count(anchor) == 1, f"{link}#{anchor}"


def test_every_flag_is_documented(cli):
    manual = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for command in (
        "compare",
        "record",
        "verify",
        "bisect",
        "report",
        "env",
        "demo",
        "selftest",
        "run",
        "fix",
    ):
        flags = set(re.findall(r"--[a-z][\w-]+", cli(command, "--help").stdout)) - {"--help"}
        assert {flag for flag in flags if flag not in manual} == set()
