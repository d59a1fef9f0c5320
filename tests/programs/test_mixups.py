"""The change between two inputs is named, and no change is made up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from epaudit.programs.mixups.change import is_close
from epaudit.programs.mixups.search import changes_between

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photo(seed=0, size=(64, 48), how=Image.Resampling.BILINEAR):
    """Smooth, with grain, and with channels that are much alike."""
    random = np.random.default_rng(seed)
    patches = random.random((6, 8, 1)) * 150 + random.random((6, 8, 3)) * 60
    large = np.array(Image.fromarray(patches.astype(np.uint8)).resize((200, 150), 3))
    large = (large + random.random(large.shape) * 25).clip(0, 255).astype(np.uint8)
    return np.array(Image.fromarray(large).resize(size, how))


def planar(pixels):
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


PIXELS = photo()
PICTURE, ROUGH = planar(PIXELS) / 255, photo(how=Image.Resampling.NEAREST)
NORMALISED = planar((PIXELS / 255 - MEAN) / DEVIATION)
IDS = np.array([[101, 7, 8, 9, 102, 0, 0, 0], [101, 5, 6, 102, 0, 0, 0, 0]])
TABLE = np.random.default_rng(0).standard_normal((6, 10), np.float32)


def as_memory(array, like):
    return np.frombuffer(array.tobytes() + bytes(like.nbytes), like.dtype, like.size).reshape(
        like.shape
    )


CASES = [
    (PICTURE[:, ::-1], PICTURE, "channels", "BGR here, RGB there"),
    (PIXELS[None, ..., ::-1], PIXELS[None], "channels", "BGR here"),
    (PIXELS.reshape(PICTURE.shape) / np.float32(255), PICTURE, "layout", "NHWC in memory here"),
    (PICTURE, PIXELS.reshape(PICTURE.shape) / np.float32(255), "layout", "NHWC in memory there"),
    (PICTURE.swapaxes(2, 3), PICTURE, "layout", "NCWH in memory here"),
    (PICTURE.reshape(1, 3, 64, 48), PICTURE, "layout", "declared as 1x3x64x48 here"),
    (TABLE.T.reshape(TABLE.shape), TABLE, "layout", "a transposed view"),
    (TABLE[:, [1, 0, *range(2, 10)]], TABLE, "layout", "another order"),
    (PICTURE * 255, PICTURE, "scale", "255 times as large here"),
    (PICTURE, PICTURE * 255, "scale", "divided by 255 here"),
    (PICTURE * np.float32(255 / 256), PICTURE, "scale", "divided by 1.004"),
    (PICTURE * 2 - 1, PICTURE, "scale", "here it is (there - 0.5) / 0.5"),
    (PICTURE, NORMALISED, "scale", "(here - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]"),
    (planar((PIXELS[..., ::-1] / 255 - MEAN) / DEVIATION), NORMALISED, "channels", "BGR"),
    (PIXELS[..., ::-1].reshape(PICTURE.shape).astype("f"), PICTURE, "layout channels scale", "255"),
    (PICTURE[:, :, ::-1], PICTURE, "flip", "upside down"),
    (np.roll(PICTURE, 1, 3), PICTURE, "shift", "by 1 in x and 0 in y"),
    (planar(ROUGH) / 255, PICTURE, "resize", "another resize filter"),
    (planar(ROUGH[..., ::-1]) / 255, PICTURE, "channels resize", "BGR here"),
    (planar(photo(size=(96, 64))) / 255, PICTURE, "size", "the same picture at 1x3x64x96 here"),
    (planar(PIXELS.view(np.int8)) / 255, PICTURE, "type", "here, bytes were read as signed"),
    (PICTURE.byteswap(), PICTURE, "type", "the other order"),
    (as_memory(TABLE.astype(float), TABLE), TABLE, "type", "float64 values were written"),
    (TABLE.astype(np.float16).astype("f"), TABLE, "type", "through float16"),
    (as_memory(IDS, IDS.astype("i")), IDS.astype("i"), "type", "int64 values were written"),
    (as_memory(IDS.astype("i"), IDS), IDS, "type", "int32 values were written"),
    (np.array([np.roll(IDS[0], 3), np.roll(IDS[1], 4)]), IDS, "padding", "on the left here"),
    (np.where(IDS, IDS, 1), IDS, "padding", "with 1 here, and with 0 there"),
    (IDS[:, :6], IDS, "padding", "to 6 here, and 8 there"),
    (
        np.array([[7, 8, 9]]),
        IDS[:1, :5],
        "special",
        "[101] at the start and [102] at the end there",
    ),
    (planar(photo(1)) / 255, PICTURE, "other", "values differ"),
    (PICTURE * 0, PICTURE, "other", "values differ"),
    (np.where(TABLE > 1, np.nan, TABLE), TABLE, "other", "nan here"),
    (np.array(["a", "B"], object), np.array(["a", "b"], object), "other", "B here and b there"),
    (np.array(8000), np.array(16000), "other", "8000 here and 16000 there"),
]


@pytest.mark.parametrize(("here", "there", "kinds", "words"), CASES, ids=[c[3] for c in CASES])
def test_the_change_is_named(here, there, kinds, words):
    changes = changes_between(np.array(here, order="C"), np.array(there, order="C"))
    assert [change.kind for change in changes] == kinds.split()
    assert any(words in change.detail for change in changes), changes


def test_rounding_is_no_difference_and_a_small_column_is_not_hidden_by_a_large_one():
    assert is_close((PICTURE - MEAN[:, None, None]) * (1 / DEVIATION[:, None, None]), NORMALISED)
    assert not is_close(np.float32([[1e9, 0, 1, 3]]), np.float32([[1e9, 1, 1, 3]]))
    assert not is_close(np.array([2**60]), np.array([2**60 + 1]))


@given(
    st.lists(st.sampled_from([0, 1, 3, 4, 9]), max_size=4),
    st.sampled_from(["float32", "float16", "int64", "uint8", "bool"]),
    st.integers(0, 99),
)
def test_no_change_is_made_up_for_unrelated_values(shape, dtype, seed):
    here, there = np.random.default_rng(seed).uniform(-9, 200, (2, *shape)).clip(0).astype(dtype)
    if not is_close(here := np.asarray(here), there := np.asarray(there)):
        kinds = [change.kind for change in changes_between(here, there)]
        assert kinds == ["other"] or (kinds and dtype == "bool")
