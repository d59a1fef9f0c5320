"""The line that says what a difference means for the task, and the user's own metric."""

import json

import graphs
import numpy as np
import pytest
from graphs import normal

import epaudit
from epaudit.judge.answers.tasks import Answers


def answer(expected, got, inputs=None):
    answers = Answers()
    answers.add(expected, expected | got, inputs or {})
    (only,) = answers
    return only.changed, only.summary


def detector(layout, scores, labels):
    """Boxes that do not overlap, in one of the usual layouts."""
    scores, labels, left = np.float32(scores), np.array(labels), 50.0 * np.arange(len(scores))
    corners = np.float32([left, left, left + 40, left + 30]).T
    centres = np.float32([left + 20, left + 15, 0 * left + 40, 0 * left + 30]).T
    table = np.zeros((len(scores), 5), np.float32)
    table[np.arange(len(scores)), labels] = scores
    if layout == "rows":
        return {"y": np.column_stack([corners, scores, labels]).astype(np.float32)[None]}
    if layout == "apart":
        return {"boxes": corners, "labels": labels, "scores": scores}
    if layout == "grid":  # each box several times, as before NMS
        return {"y": np.tile(np.hstack([centres, table]), (30, 1)).T[None]}
    logits = np.log(np.column_stack([table, 1 - scores]) + 1e-9)
    return {"logits": np.float32(logits[None]), "pred_boxes": centres[None] / 400}


@pytest.mark.parametrize("layout", ["rows", "apart", "grid", "detr"])
@pytest.mark.parametrize(
    ("scores", "labels", "words"),
    [
        ([0.996, 0.249, 0.015, 0.01, 0.02], [1, 2, 4, 3, 3], "the same 2 detections"),
        ([0.996, 0.251, 0.015, 0.01, 0.02], [0, 2, 3, 3, 3], "1 with another label; the best"),
        (
            [0.001, 0.251, 0.015, 0.01, 0.02],
            [1, 2, 3, 3, 3],
            "1 lost; the best of those scores 0.996",
        ),
        ([0.996, 0.251, 0.7, 0.01, 0.02], [1, 2, 3, 3, 3], "1 new; the best of those scores 0.7"),
    ],
)
def test_detections_are_matched_by_overlap_above_a_score(layout, scores, labels, words):
    right = detector(layout, [0.996, 0.251, 0.015, 0.01, 0.02], [1, 2, 3, 3, 3])
    changed, summary = answer(right, detector(layout, scores, labels))
    assert (words in summary, changed) == (True, "same" not in words)


def test_top_1_comes_with_its_margin_and_padding_stands_apart():
    logits = np.tile(np.float32([1, 0.997, 0]), (2, 4, 1))
    got, mask = logits.copy(), {"attention_mask": np.array([[1, 1, 1, 1], [1, 1, 0, 0]])}
    got[1, 3, 1] = 2
    assert answer({"logits": logits}, {"logits": got}, mask) == (
        False,
        "the same top-1 in 6 positions; "
        "top-1 changed in 1 of 2 padded positions, where the best led the second by 0.003",
    )
    assert answer({"logits": logits.reshape(8, 3)}, {"logits": got.reshape(8, 3)}) == (
        True,
        "top-1 changed in 1 of 8 rows, where the best led the second by 0.003",
    )


def test_masks_and_embeddings():
    mask = np.zeros((1, 1, 20, 20), np.float32)
    mask[..., :10, :] = 0.9
    assert answer({"y": mask}, {"y": mask * 0.9}) == (False, "the same mask")
    moved = answer({"y": mask}, {"y": np.roll(mask, 2, 2)})
    assert moved == (True, "the mask changed in 80 of 400 pixels; overlap 0.6666")
    vectors = normal(3, 32)
    assert not answer({"embedding": vectors}, {"embedding": vectors * 2})[0]
    turned = answer({"embedding": vectors}, {"embedding": vectors * np.float32([[1], [1], [-1]])})
    assert turned == (True, "cosine under 0.99 in 1 of 3 embeddings, down to -1.000000")


def test_a_changed_answer_is_shown_under_a_clean_verdict():
    x = np.float32([[1, 1.0001, *[0] * 10]])
    y = x[:, [1, 0, *range(2, 12)]]
    audit = epaudit.compare(
        graphs.identity(x), {"x": x}, targets="cpu", outputs={"y": y}, outputs_precision="fp16"
    )
    assert (audit.exit_code, "1 of 1 answer changed on external" in audit.conclusion) == (0, True)
    for form in ("text", "markdown", "html"):
        assert "top-1 changed in 1 of 1 row" in epaudit.render(audit, form)


def test_a_metric_is_the_mean_over_the_samples(cli, tmp_path, layers):
    (tmp_path / "mine.py").write_text(
        "def metric(expected, got, inputs):\n"
        "    print('hello')\n"
        "    return {'rows': len(inputs['x']), 'off': abs(expected['y'] - got['y']).max()}\n"
    )
    flags = "-t", "cpu", "--dim", "batch=1,4", "--metric", "mine.py", "--json", "-"
    done = cli("compare", layers, *flags)
    assert json.loads(done.stdout)["results"][0]["metrics"]["rows"] == 2.5
    assert "rows 2.5, off" in done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "no file"),
        ("x = 1", "has no metric"),
        ("def metric(a, b, c): return a['absent']", "raised KeyError"),
        ("def metric(a, b, c): return 3", "return a dict"),
    ],
)
def test_a_broken_metric_is_one_message(tmp_path, layers, text, words):
    if text:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(epaudit.EpauditError, match=words):
        epaudit.compare(layers, targets="cpu", metric=tmp_path / "mine.py")
