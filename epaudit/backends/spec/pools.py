"""MaxPool and AveragePool as PyTorch has them. onnx's own are wrong at the edges with ceil_mode."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx.reference.ops import op_average_pool, op_max_pool


class MaxPool(op_max_pool.MaxPool):
    op_domain = ""

    def _run(self, x: Any, **attributes: Any) -> Any:  # type: ignore[override]
        if any(self.onnx_node.output[1:]):  # the positions too
            return super()._run(x, **attributes)  # type: ignore[no-untyped-call]
        least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return (_windows(x, attributes, least, least).max(-1),)


class AveragePool(op_average_pool.AveragePool_19):
    op_domain = ""

    def _run(self, x: Any, **attributes: Any) -> Any:  # type: ignore[override]
        counted = attributes.get("count_include_pad") or 0
        sizes = _windows(np.ones_like(x[:1, :1]), attributes, counted, 0).sum(-1)
        return (_windows(x, attributes, 0, 0).sum(-1) / sizes,)


def _windows(x: Any, attributes: dict[str, Any], padding: float, overhang: float) -> Any:
    """With the values of each along a last axis. `overhang` fills what ceil_mode adds."""
    rank, auto = x.ndim - 2, attributes.get("auto_pad") or "NOTSET"
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * rank
    widths, taken = [(0, 0)] * 2, []
    for n, side in enumerate(attributes["kernel_shape"]):
        stride, reach = strides[n], dilations[n] * (side - 1) + 1
        size, before, after = x.shape[n + 2], pads[n], pads[n + rank]
        if "SAME" in auto:
            total = max(0, (size - 1) // stride * stride + reach - size)
            before, after = (total // 2, total - total // 2)[:: 1 if "UPPER" in auto else -1]
        last = (before + size + after - reach) // stride
        if attributes.get("ceil_mode") and (before + size + after - reach) % stride:
            last += (last + 1) * stride < before + size  # no window starts in the padding
        widths.append((before, after))
        taken.append((reach, np.arange(last + 1) * stride))
    x = np.pad(x, widths, constant_values=padding)
    x = np.pad(x, [(0, extra) for extra in (0, 0, *strides)], constant_values=overhang)
    for n, (reach, starts) in enumerate(taken):
        x = sliding_window_view(x, reach, n + 2)[..., :: dilations[n]].take(starts, n + 2)
    return x.reshape(*x.shape[: 2 + rank], -1)
