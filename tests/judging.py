"""Hands outputs to epaudit as `external`, for a verdict on them."""

import numpy as np

import epaudit


def judged(model, x, y, **keywords):
    outputs = y if isinstance(y, dict) else {"y": y}
    audit = epaudit.compare(
        model, {"x": x}, outputs=outputs, targets="cpu", explain=False, **keywords
    )
    return audit.results[-1]


def halved(array):
    return array.astype(np.float16).astype(np.float32)
