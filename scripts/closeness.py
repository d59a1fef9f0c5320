"""numpy.allclose over a run's outputs: what the calibration sets beside epaudit's verdicts."""

import numpy as np

from epaudit.judge.spread import flatten
from epaudit.model.values import Values, name_of

TOLERANCES = (1e-5, 1e-3)


def all_close(
    expected: Values, got: Values, rtol: float, atol: float, of_largest: float = 0
) -> bool:
    """`of_largest` adds that share of an output's largest value to `atol`."""
    for name, value in expected.items():
        first, second = flatten(value).array, flatten(got.get(name)).array
        if first.shape != second.shape:
            return False
        if "float" not in name_of(first):
            close = np.array_equal(first, second)
        else:
            a, b = first.astype(np.float64), second.astype(np.float64)
            slack = of_largest * np.abs(a[np.isfinite(a)]).max(initial=0)
            close = np.allclose(b, a, rtol, atol + slack, equal_nan=True)
        if not close:
            return False
    return True
