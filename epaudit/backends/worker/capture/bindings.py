"""Follows what an application binds to each IOBinding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from .values import Buffer, Reader, buffer_of


class Bound:
    """What has been bound to one IOBinding. Its session is unknown if it is from before."""

    def __init__(self, session: Any = None) -> None:
        self.session = ref(session) if session else lambda: None
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, None] = {}
        self.fresh: set[str] = set()  # inputs that were bound since the last call
        self.as_bound: dict[str, Any] = {}  # what some of those held then

    def bind_input(self, given: list[Any], is_early: bool) -> None:
        """Host memory may change before the call, and a device has its copy by then.

        On the CPU that can only mean a freed buffer, which the first calls are enough to show.
        """
        name, value, *more = given
        by_address = more and Buffer(value, more[0], tuple(map(int, more[2])), more[3])
        # An OrtValue may be a view into another binding, which can change or go.
        held = self.inputs[name] = by_address or buffer_of(value) or value
        self.fresh.add(name)
        self.as_bound.pop(name, None)
        on_host = held.device == "cpu" if isinstance(held, Buffer) else isinstance(held, np.ndarray)
        if not (on_host and (session := self.session())):
            return
        if session.get_providers()[0] != "CPUExecutionProvider" or (by_address and is_early):
            now = held.copy() if isinstance(held, np.ndarray) else held
            self.as_bound |= Reader(session).read({name: now})

    def take(self) -> tuple[list[str], dict[str, Any]]:
        """For a call: `fresh` and `as_bound`, which begin anew."""
        taken = sorted(self.fresh), self.as_bound
        self.fresh, self.as_bound = set(), {}
        return taken


class Bindings:
    """`after` is as in Hooks, and `is_early` says whether a session is at its first calls."""

    def __init__(self, after: Callable[..., None], is_early: Callable[[Any], bool]) -> None:
        self._after, self._is_early = after, is_early
        self._bound: WeakKeyDictionary[Any, Bound] = WeakKeyDictionary()
        self._kinds: set[type] = set()

    def __getitem__(self, binding: Any) -> Bound:
        return self._bound.get(binding) or self._bound.setdefault(binding, Bound())

    def made(self, binding: Any, session: Any) -> None:
        self._bound[binding] = Bound(session)
        self.watch(type(binding))

    def watch(self, kind: type) -> None:
        if kind in self._kinds:
            return
        self._kinds.add(kind)
        after = self._after
        after(kind, "__init__", lambda b, given, _: self.made(b, given[0]))
        for name in ("bind_cpu_input", "bind_input", "bind_ortvalue_input"):
            after(kind, name, self._bind_input)
        for name in ("bind_output", "bind_ortvalue_output"):
            after(kind, name, lambda b, given, _: self[b].outputs.setdefault(given[0]))
        after(kind, "clear_binding_inputs", lambda b, *_: self[b].inputs.clear())
        after(kind, "clear_binding_outputs", lambda b, *_: self[b].outputs.clear())

    def _bind_input(self, binding: Any, given: list[Any], _: object) -> None:
        bound = self[binding]
        bound.bind_input(given, self._is_early(bound.session()))
