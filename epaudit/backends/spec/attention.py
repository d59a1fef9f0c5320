"""GroupQueryAttention as its schema describes it, since onnx.reference has no contrib operators."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun


class GroupQueryAttention(OpRun):
    """For unpacked heads, without rotary embedding. A padded position gives zeros."""

    op_domain = "com.microsoft"

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        query, key, value, past_key, past_value, last_keys, total, *more = inputs
        heads, shared = attributes.pop("num_heads"), attributes.pop("kv_num_heads")
        window, cap = attributes.pop("local_window_size", -1), attributes.pop("softcap", 0)
        scale = attributes.pop("scale", 0)
        others = any(each not in (0, -1) for each in attributes.values())
        if key is None or others or any(each is not None for each in more):
            raise NotImplementedError("only the plain form is written out")
        batch, length, _ = query.shape
        q, k, v = (
            x.reshape(batch, length, count, -1).swapaxes(1, 2).astype(float)
            for x, count in ((query, heads), (key, shared), (value, shared))
        )
        size = max(int(total), 0 if past_key is None else past_key.shape[2])
        result, cache = np.zeros_like(q), np.zeros((2, batch, shared, size, q.shape[3]))
        for item, last in enumerate(last_keys.ravel()):
            start = 0 if length == total else last + 1 - length
            for held, past, new in zip(cache[:, item], (past_key, past_value), (k, v), strict=True):
                held[:, :start] = past[item, :, :start] if start else 0
                held[:, start : start + length] = new[item]
            keys, values = cache[:, item].repeat(heads // shared, 1)
            scores = q[item] @ keys.swapaxes(1, 2) * (scale or q.shape[3] ** -0.5)
            scores = cap * np.tanh(scores / cap) if cap else scores
            back = start + np.arange(length)[:, None] - np.arange(size)
            seen = (back >= 0) & (back < (window if window > 0 else size))
            weights = np.exp(scores - scores.max(-1, keepdims=True)) * seen
            real = last + 1 - start
            result[item, :, :real] = (weights / weights.sum(-1, keepdims=True) @ values)[:, :real]
        merged = result.swapaxes(1, 2).reshape(query.shape)
        return tuple(each.astype(query.dtype) for each in (merged, *cache))
