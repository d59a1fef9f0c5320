"""The steps of a generation loop. What a step hands on stays with the session, on its device."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

Values = dict[str, Any]


class Loop:
    """`held` has the inputs that earlier steps have made. A `link` is `core.run.Link` as a dict."""

    def __init__(self) -> None:
        self.held: Values = {}

    def step(self, session: Any, feed: Values, link: dict[str, Any]) -> tuple[Values, float]:
        """What is to be stored of one step, and its seconds."""
        started = time.perf_counter()
        if session.settings["binding"]:
            outputs = self._bound(session, feed, link["kept"])
        else:
            outputs = dict(zip(session.names, session.run({**feed, **self.held})))
        seconds = time.perf_counter() - started
        session.check_provider()
        self.held.update((name, outputs[source]) for name, source in link["carries"])
        scores, rows = _on_the_host(outputs[link["kept"]]), np.arange(len(link["positions"]))
        if scores.ndim == 3:  # some exports give the last position alone
            scores = scores[rows, link["positions"] if scores.shape[1] > 1 else 0]
        spilt = {n: _on_the_host(v) for n, v in self.held.items()} if link["spills"] else {}
        return {link["kept"]: scores, **spilt}, seconds

    def _bound(self, session: Any, feed: Values, kept: str) -> Values:
        place = session.settings["binding"]["device"], session.settings["binding"]["device_id"]
        binding = session.session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, value in self.held.items():
            binding.bind_ortvalue_input(name, value)
        for name in session.names:
            binding.bind_output(name, *(("cpu", 0) if name == kept else place))
        binding.synchronize_inputs()
        session.session.run_with_iobinding(binding, session.quiet)
        binding.synchronize_outputs()
        return dict(zip(session.names, binding.get_outputs()))


def _on_the_host(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else value.numpy()
