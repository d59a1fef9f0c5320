"""Two programs: `run --keep`, and then `run --against`."""

import json
from pathlib import Path

import graphs
import pytest

import epaudit

OPEN = "s = ort.InferenceSession('model.onnx')\n"


@pytest.fixture
def both(app):
    """Each program calls its session with the values that its expression gives."""

    def run(there, here, before=lambda: None, **keywords):
        text = OPEN + "for value in {}: s.run(None, {{'x': value}})"
        assert (
            epaudit.run(app(text.format(there)), keep="good", quick=True, **keywords).exit_code == 0
        )
        before()
        return epaudit.run(app(text.format(here)), against="good", quick=True, **keywords)

    return run


def test_swapped_channels_are_named_shown_and_withheld(cli, app, tmp_path):
    text = """(float[1, 3, 24, 32] secret) => (float[1, 3] logits) {
        m = ReduceMean<axes = [2, 3], keepdims = 0>(secret) logits = Neg(m) }"""
    graphs.saved(tmp_path, graphs.model(text))
    command = app(f"""{OPEN}
picture = np.random.default_rng(0).random((1, 3, 24, 32), "f") * np.float32([1, 2, 3])[:, None, None]
s.run(None, {{"secret": picture[:, :: int(sys.argv[1])].copy()}})""")  # noqa: E501
    assert cli("run", "--keep", "good", "--", *command, "1").returncode == 0
    forms = ["--json", "a.json", "--html", "a.html", "--markdown", "a.md"]
    done = cli("run", "--against", "good", *forms, "--", *command, "-1")
    (difference,) = json.loads(Path("a.json").read_text())[0]["inputs_differ"]
    assert (done.returncode, difference["input"], difference["kind"]) == (1, "secret", "channels")
    assert "top-1" in difference["effect"] and "'logits' moves" in difference["effect"]
    for shown in (done.stdout, Path("a.md").read_text(), page := Path("a.html").read_text()):
        assert "BGR here, RGB there" in shown
    assert 'alt="here"' in page and 'alt="there"' in page and len(set(difference["pictures"])) == 2
    done = cli("run", "--against", "good", "--anonymize", *forms, "--", *command, "-1")
    whole = done.stdout + "".join(Path(name).read_text() for name in forms[1::2])
    assert done.returncode == 1 and "channels" in done.stdout
    assert not any(word in whole for word in ("secret", "logits", "image/png"))


@pytest.mark.parametrize(
    "here",
    [
        "map(x, range(3))",
        "map(x, [2, 2, 0, 1])",  # in another order, and with a warm-up
        "[x(n) / 3 * 3 for n in range(3)]",
        "[x(n) + 3e-6 * x(n + 5) * (n > 0) for n in range(3)]",  # as if an earlier call had made it
    ],
)
def test_the_same_inputs_pass(both, here):
    (audit,) = both("map(x, range(3))", here).audits
    assert (audit.exit_code, audit.inputs_differ, audit.results[-1].target) == (0, (), "kept")


@pytest.mark.parametrize("second", [7, 0], ids=["other values", "a buffer that was not refilled"])
def test_one_call_that_differs_is_a_fault(both, second):
    (audit,) = both("map(x, range(3))", f"map(x, [0, {second}, 2])").audits
    (difference,) = audit.inputs_differ
    assert (audit.exit_code, difference.kind) == (1, "other")
    assert difference.detail.endswith("(call 2; in 1 of 3 calls)")


def test_a_proof_pairs_calls_whose_numbers_differ(both):
    (audit,) = both("map(x, range(3))", "[x(9), *(x(n) * 255 for n in range(3))]").audits
    assert (audit.exit_code, [each.kind for each in audit.inputs_differ]) == (1, ["scale"])
    assert "1 call could not be paired" in audit.conclusion


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ("map(x, range(3))", "map(x, range(2))"),
        ("map(x, range(2))", "map(x, range(3))"),
        ("map(x, range(2))", "[np.concatenate([x(0), x(1)])]"),
        ("map(x, range(99))", "map(x, range(1, 100))"),  # other calls are kept
    ],
)
def test_calls_that_cannot_be_paired_are_inconclusive(both, there, here):
    found = both(there, here, max_calls=16)
    assert (found.exit_code, found.audits[0].exit_code, found.audits[0].inputs_differ) == (3, 3, ())
    assert "could not be paired" in found.audits[0].conclusion


@pytest.mark.parametrize(("seed", "code"), [(0, 0), (5, 1)])
def test_another_model_is_told_by_its_answers(both, tmp_path, seed, code):
    (other := graphs.layers(seed)).doc_string = "exported again"
    (audit,) = both("[x(0)]", "[x(0)]", lambda: graphs.saved(tmp_path, other)).audits
    assert (audit.exit_code, audit.inputs_differ) == (code, ())
    assert "Their models differ" in audit.conclusion and "another model" in audit.warnings[0]


def test_a_model_that_the_other_program_lacks_is_inconclusive(both, tmp_path):
    other = graphs.model("(float[n, 16] x) => (float[n, 16] z) { z = Neg(x) }")
    found = both("[x(0)]", "[x(0)]", lambda: graphs.saved(tmp_path, other))
    assert (found.exit_code, "no model like this one" in found.audits[0].conclusion) == (3, True)


def test_a_folder_that_cannot_be_used_is_refused_before_the_program_runs(both, app):
    both("[x(0)]", "[x(0)]")
    command = app("open('ran', 'w')")
    Path("good/model.calls/1.in").write_bytes(b"cut")
    for folder, words in (("good", "damaged"), (".", "no program's"), ("app.py", "is a file")):
        with pytest.raises(epaudit.EpauditError, match=words):
            epaudit.run(command, against=folder)
    assert not Path("ran").exists()
