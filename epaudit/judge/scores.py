"""Top-k agreement, for outputs that look like scores."""

import re

import numpy as np

from epaudit.judge.spread import is_continuous
from epaudit.model.values import Array
from epaudit.records import TopK

_K = 5
_MAX_VALUES = 1 << 21  # of a larger output, evenly spaced rows are taken


def looks_like_scores(name: str, array: Array) -> bool:
    if not is_continuous(array) or array.dtype.kind == "c" or not array.size:
        return False
    if not 1 <= array.ndim <= 3 or array.shape[-1] < 2:
        return False
    if re.search("logit|score|prob|softmax|class", name.lower()):
        return True
    if re.search("box|embed|hidden|feature|state|pool|wav|audio", name.lower()):
        return False
    first = array.reshape(-1, array.shape[-1])[0].astype(np.float64)
    is_distribution = first.min() >= 0 and abs(first.sum() - 1) < 1e-2
    return bool(is_distribution or (array.ndim == 2 and array.shape[-1] >= 10))


def top_k(expected: Array, got: Array) -> TopK:
    classes = expected.shape[-1]
    k = min(_K, classes - 1)
    step = -(-expected.size // _MAX_VALUES)
    first, second = (a.reshape(-1, classes)[::step].astype(np.float32) for a in (expected, got))
    # By the reference's own scores, so that an exact tie counts as agreement.
    kth = np.partition(first, -k, axis=1)[:, -k, None]
    chosen = np.take_along_axis(first, np.argpartition(second, -k, axis=1)[:, -k:], 1)
    best = np.take_along_axis(first, second.argmax(1)[:, None], 1)[:, 0]
    return TopK(
        k=k, top1=float((~(best < first.max(1))).mean()), overlap=float((~(chosen < kth)).mean())
    )
