"""What programs were written against in each release. Add to this file, and take nothing out."""

import json
import shutil
import zipfile
from pathlib import Path

import graphs
import numpy as np
import pytest
from PIL import Image

import epaudit
import epaudit.records

FORMAT1 = Path(__file__).parent / "data/format1"
RUN = "--target --env --option --custom-ops --timeout --atol --rtol --quiet -t -O -q"
CASE = """--fp16 --tf32 --no-tf32 --reference --inputs --shape --dim --range --samples --seed
    --image-scale --image-resize --image-layout --image-channels"""
FORMS = "--markdown --template --html --junit --anonymize"
REPORT = (
    f"--engine-cache --fresh --no-explain --explain-budget --json --bundle --verbose -v {FORMS}"
)
COMPARE = f"{RUN} {CASE} {REPORT} --save-inputs --outputs --outputs-precision"
FLAGS = {
    "compare": COMPARE,
    "record": f"{COMPARE} --output -o",
    "verify": f"{RUN} {REPORT} --model --allow-model-change",
    "bisect": f"{RUN} {CASE} --good --bad --package --json",
    "report": FORMS,
    "env": "--env --json --markdown --diff --quiet -q",
    "demo": "--keep --quiet -q",
    "cache": "",
}
PICTURES = graphs.model(
    """(float[n, 3, 8, 8] x, float[k] z) => (float[n, 3, 8, 8] y, float[k] w)
    { y = Neg(x) w = Mul(z, third) }""",
    third=np.float32(1 / 3),
)


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_still_offered(cli, command):
    done = cli(command, "-h")
    offered = done.stdout.replace(",", " ").replace("/", " ").split()
    assert (done.returncode, set(FLAGS[command].split()) - set(offered)) == (0, set())


def test_every_flag_of_compare_takes_its_value(cli, tmp_path):
    graphs.saved(tmp_path, PICTURES)
    Image.new("RGB", (20, 10), "red").save(tmp_path / "red.png")
    line = """compare -tcpu --target=cpu:fp16 -t=cpu:fp32 model.onnx --fp16 --tf32 --no-tf32
        -O cpu.a=1 --option cpu.b=2 --timeout 50 --reference cpu --fresh --inputs x=red.png
        --shape z=5 --dim n=1 --range z=-2:-1 --samples 1 --seed 3 --image-scale=-1:1
        --image-resize crop --image-layout nchw --image-channels bgr --save-inputs in.npz
        --atol 1 --atol w=2 --rtol 0.5 --no-explain --explain-budget 5 --json a.json
        --markdown a.md --template tensorrt --html a.html --junit a.xml --bundle a.zip -qv"""
    done = cli(*line.split())
    assert (done.returncode, done.stderr) == (0, "")
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [result["target"] for result in results] == ["cpu:fp32", "cpu:fp16"]
    assert results[0]["options"] == {"a": "1", "b": "2"}
    assert "atol 2, rtol 0.5" in results[1]["outputs"][1]["reason"]
    saved = np.load(tmp_path / "in.npz")
    assert (saved["x"][0, :, 0, 0].tolist(), saved["z"].shape) == ([-1, -1, 1], (5,))
    assert saved["z"].max() <= -1
    assert "TensorRT Version" in (tmp_path / "a.md").read_text()
    assert all((tmp_path / f"a.{suffix}").stat().st_size for suffix in ("html", "xml", "zip"))


@pytest.mark.parametrize("flags", ["--json", "--json -q", "--json -", "-q --json", "--json=-"])
def test_env_writes_json_to_stdout_without_a_file(cli, flags):
    done = cli("env", *flags.split())
    assert (done.returncode, json.loads(done.stdout)["schema"]) == (0, 1)


def test_env_writes_markdown_beside_a_file_and_compares_two(cli):
    assert cli("env", "--markdown", "--json", "a.json").stdout.startswith("| Environment")
    assert cli("env", "--diff", "a.json", "a.json").stdout == "No difference.\n"


def test_the_bare_command_its_version_and_the_cache(cli, tmp_path):
    assert (cli().returncode, "compare" in cli().stdout) == (0, True)
    assert cli("--version").stdout == f"epaudit {epaudit.__version__}\n"
    empty = {"EPAUDIT_CACHE_DIR": str(tmp_path)}
    assert cli("cache", variables=empty).stdout == cli("cache", "list", variables=empty).stdout
    assert cli("cache", "clear", variables=empty).stdout.startswith("Removed 0 MB")


@pytest.mark.parametrize("line", ["nonsense", "compare", "cache tidy", "compare m.onnx --json -q"])
def test_a_wrong_command_line_is_one_line_and_exit_2(cli, tmp_path, line):
    graphs.saved(tmp_path, graphs.layers(), "m.onnx")
    done = cli(*line.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_the_exit_codes(cli, tmp_path, layers):
    np.savez(tmp_path / "x.npz", x=graphs.normal(2, 16))
    np.savez(tmp_path / "y.npz", y=graphs.normal(2, 16))
    wrong = "-t cpu --inputs x.npz --outputs y.npz --outputs-precision fp16 --json a.json"
    lines = ["-t cpu", wrong, "-t cpu --inputs absent.npz", "-t coreml"]
    assert [cli("compare", layers, *line.split()).returncode for line in lines] == [0, 1, 2, 3]
    assert cli("report", "a.json", "--anonymize", "--html", "a.html").returncode == 0


def test_record_and_verify_keep_their_defaults(cli, tmp_path, layers):
    assert cli("record", layers, "-t", "cpu").returncode == 0
    other = shutil.copy(layers, tmp_path / "other.onnx")
    done = cli("verify", "model.epaudit", "--model", other, "--allow-model-change", "--json", "-")
    assert json.loads(done.stdout)["upgrade"]["safe"]


def test_every_keyword_of_the_library(tmp_path):
    lines = []
    common = {
        "targets": ["cpu"],
        "env": None,
        "options": {"cpu.a": 1},
        "atol": {"y": 1.0},
        "rtol": 0.5,
        "timeout": 50,
        "custom_ops": [],
        "progress": lines.append,
        "engine_cache": None,
        "fresh": True,
        "explain": False,
        "explain_budget": 1,
        "bundle": tmp_path / "b.zip",
        "anonymize": False,
        "template": "tensorrt",
        "pictures": True,
        "command": "make audit",
    }
    x, z = np.ones((1, 3, 8, 8), np.float32), np.float32([-1, 2])
    audit = epaudit.record(
        model=PICTURES,
        baseline=tmp_path / "b.epaudit",
        inputs=[{"x": x, "z": z}],
        shapes={"z": (2,)},
        dims={"n": 1},
        ranges={"z": (0, 1)},
        samples=None,
        seed=1,
        image_scale="0:1",
        image_resize="crop",
        image_layout="auto",
        image_channels="rgb",
        reference="cpu",
        fp16=False,
        tf32=None,
        outputs={"y": -x},
        outputs_precision="fp32",
        save_inputs=str(tmp_path / "x.npz"),
        **common,
    )
    assert ([r.target for r in audit.results], audit.command) == (
        ["cpu:fp32", "external"],
        "make audit",
    )
    assert zipfile.is_zipfile(tmp_path / "b.zip")
    assert "running the reference" in lines
    assert epaudit.verify(
        baseline=tmp_path / "b.epaudit", model=PICTURES, allow_model_change=False, **common
    ).upgrade.safe
    with pytest.raises(TypeError, match="'seed'"):
        epaudit.verify(tmp_path / "b.epaudit", seed=1)
    assert epaudit.fingerprint(env=None, progress=lines.append).schema == 1
    assert "## Description" in epaudit.render(audits=audit, form="markdown", template="tensorrt")
    epaudit.convert_to_fp16(model=PICTURES, output=tmp_path / "half.onnx", keep=iter(["y"]))
    epaudit.convert_to_fp32(model=tmp_path / "half.onnx", output=tmp_path / "wide.onnx")
    assert epaudit.testing.assert_consistent(tmp_path / "wide.onnx", targets="cpu").samples == 1


def test_every_public_name_and_every_key_of_a_record():
    names = """Audit Bisection Cause Culprit EpauditError Fingerprint OutputResult Pattern
        TargetResult Verdict __version__ bisect compare convert_to_fp16 convert_to_fp32
        fingerprint load_audits record render verify"""
    assert set(names.split()) <= set(epaudit.__all__)
    for name, keys in json.loads((FORMAT1 / "records.json").read_text()).items():
        assert set(keys.split()) <= set(
            getattr(epaudit.records, {"Finding": "Diagnosis"}.get(name, name)).__struct_fields__
        )
    assert " ".join(epaudit.Verdict) == "identical noise skipped unstable diverged failed"
