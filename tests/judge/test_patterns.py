import numpy as np
import pytest
from graphs import normal

from epaudit.judge.patterns import find_patterns
from epaudit.judge.scores import top_k
from epaudit.records import OutputResult, Verdict

IMAGE = normal(4, 6, 32, 32)


def kinds(expected, got, **figures):
    result = OutputResult(
        name="y", verdict=Verdict.DIVERGED, relative_error=1, excess=99, allowed_max=1e-5, **figures
    )
    return [pattern.kind for pattern in find_patterns(expected, got, result)]


def spoiled(where):
    got = IMAGE.copy()
    got[where] += normal(*IMAGE.shape, seed=1)[where]
    return got


def framed():
    got = spoiled(...)
    got[..., 1:-1, 1:-1] = IMAGE[..., 1:-1, 1:-1]
    return got


@pytest.mark.parametrize(
    ("got", "kind"),
    [
        (IMAGE * 1.001, "scale"),
        (IMAGE + 0.25, "offset"),
        (IMAGE * 0, "zeros"),
        (IMAGE.swapaxes(2, 3), "transpose"),
        (IMAGE.swapaxes(1, 3), "transpose"),
        (np.roll(IMAGE, (-3, 2), (2, 3)), "shift"),
        (spoiled(2), "batch"),
        (spoiled(np.s_[:, 4]), "columns"),
        (framed(), "border"),
    ],
)
def test_each_pattern_is_named_alone(got, kind):
    assert kinds(IMAGE, got) == [kind]


@pytest.mark.parametrize("shape", [(40,), (3, 3), (20, 6), (2, 50, 6), (2, 3, 24, 24)])
@pytest.mark.parametrize("size", [1e-4, 0.1, 10])
def test_random_errors_get_no_pattern(shape, size):
    for seed in range(1, 11):
        expected = normal(*shape, seed=seed)
        assert kinds(expected, expected + size * normal(*shape, seed=100 + seed)) == []


def test_one_wrong_value_gets_no_pattern():
    assert kinds(IMAGE, spoiled((1, 2, 0, 4))) == []


def test_a_changed_best_class_is_said():
    expected, got = normal(1, 100), normal(1, 100, seed=1)
    assert kinds(expected, got, top_k=top_k(expected, got)) == ["top-k"]
    assert (top_k(expected, expected * 2).top1, top_k(expected, -expected).overlap) == (1, 0)


@pytest.mark.parametrize("offset", [(6, 6), (1, -9), (-3, 12)])
def test_a_shift_of_long_smooth_lines_is_exact(offset):
    ys, xs = np.mgrid[:200, :600]
    lines = (np.sin(ys / 4) > 0.3) * np.clip(np.minimum(xs - 30, 560 - xs - ys) / 25, 0, 1)
    page = (lines * (abs(ys - 100) < 80)).astype(np.float32)[None, None]
    result = OutputResult(name="y", verdict="diverged", relative_error=1, excess=99)
    (pattern,) = find_patterns(page, np.roll(page, offset, (2, 3)), result)
    assert pattern.offset == offset


@pytest.mark.parametrize(("shape", "noun"), [((2, 64, 32), "position"), ((2, 64, 8, 8), "channel")])
def test_the_second_axis_of_a_sequence_is_its_positions(shape, noun):
    got = (expected := normal(*shape)).copy()
    got[:, 5] += normal(*shape, seed=1)[:, 5]
    result = OutputResult(
        name="y", verdict=Verdict.DIVERGED, relative_error=1, excess=99, allowed_max=1e-5
    )
    assert [p.summary for p in find_patterns(expected, got, result)] == [f"only {noun} 5 is wrong"]
