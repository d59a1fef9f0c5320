"""Watches one call of a source: what goes into and out of each module, and which lines run."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or __package__:
    from epaudit.backends.worker.source_model import Source, flattened, to_array, torch_if_loaded
else:
    from source_model import Source, flattened, to_array, torch_if_loaded

_PROBED, _MOST_LINES = 2048, 20_000  # values of each tensor; lines of each module
_LEAVING = {"__bool__", "item", "tolist", "numpy", "__int__", "__float__", "__index__"}
_LEAVING |= {"__array__", "equal", "allclose", "is_nonzero", "__contains__"}
_LIBRARY = re.compile(r"[\\/](torch|numpy|jax|keras)[\\/]|^<")
_OURS, _PYTHONS = str(Path(__file__).parent), str(Path(inspect.__file__).parent)

Line = tuple[str, int]


def probe(array: Any) -> Any:
    """The same few values of any two tensors of one size."""
    flat = array.reshape(-1)
    if flat.size > _PROBED:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_PROBED)]
    return np.clip(np.nan_to_num(flat.astype(np.float64)), -1e30, 1e30)


def is_users(file: str) -> bool:
    """Code of the model, and not of its framework, of Python or of epaudit."""
    is_pythons = file.startswith(_PYTHONS) and "-packages" not in file
    return not (_LIBRARY.search(file) or file.startswith(_OURS) or is_pythons)


@contextmanager
def _hooked(before: Any, after: Any) -> Iterator[None]:
    """On every module, since a plain function may call any."""
    hooks = torch_if_loaded().nn.modules.module
    with hooks.register_module_forward_pre_hook(before), hooks.register_module_forward_hook(after):
        yield


@contextmanager
def undisturbed(in_eval: bool) -> Iterator[None]:
    """A module in training mode gets its statistics back. `in_eval` takes it out of that mode."""
    kept: dict[Any, list[tuple[Any, Any]]] = {}

    def before(module: Any, arguments: Any) -> None:
        if module.training and module not in kept:
            kept[module] = [(each, each.clone()) for each in module.buffers(recurse=False)]
            module.training = not in_eval

    with _hooked(before, lambda *_: None) if torch_if_loaded() else ExitStack():
        try:
            yield
        finally:
            for module, buffers in kept.items():
                module.training = True
                for buffer, value in buffers:
                    buffer.data.copy_(value)


def noticing(listener: Callable[[str, Line], None]) -> Any:
    """Tells where the model's code takes a value out of a tensor. A tracer writes that down."""
    if not (torch := torch_if_loaded()):
        return ExitStack()

    class Noticing(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if (name := getattr(function, "__name__", "")) in _LEAVING and (line := _asker()):
                listener(name, line)
            return function(*args, **(kwargs or {}))

    return Noticing()


def _asker() -> Line | None:
    """The line that has called a tensor's method, if that is the model's."""
    frame: Any = sys._getframe(2)
    while re.search(r"_tensor\.py|overrides\.py", frame.f_code.co_filename) or (
        frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return (
        (frame.f_code.co_filename, frame.f_lineno) if is_users(frame.f_code.co_filename) else None
    )


class Trace:
    """`events` are the float tensors in the order of their making, and `probes` their values.

    An event belongs to the module whose code has made it: an input to the caller. It `follows`
    that module's inputs. Each of the `calls` has the events that it gave, and those it used.
    """

    def __init__(self, source: Source, feed: dict[str, Any]) -> None:
        self.events: list[dict[str, Any]] = []
        self.calls: list[tuple[list[int], list[int]]] = []
        self.probes: dict[str, Any] = {}
        self.modules: dict[str, dict[str, Any]] = {}
        self._names: dict[Any, str] = {}
        self._stack: list[tuple[str, list[int], int]] = []  # a name, its inputs, its first event
        self._made: dict[int, tuple[Any, int, int]] = {}  # a tensor, its version and its event
        self._is_quiet = False  # while its own code runs
        self._root = self._enter_root(source)
        with ExitStack() as stack:
            if torch_if_loaded():
                stack.enter_context(_hooked(self._before, self._after))
                stack.enter_context(noticing(self._left))
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(None if source.program else self._on_line)  # which has no branches
            outputs = source(feed, self._interpreter(source) if source.program else None)
        for array in outputs.values():
            self._add(array, self._root, [])

    def _enter_root(self, source: Source) -> str:
        own = source.module if source.module is not None else source.function
        name = getattr(own, "__name__", type(own).__name__)
        if source.module is not None:
            self._names = {module: path or name for path, module in source.module.named_modules()}
        own_line = _line_of(source.forward)
        self._origin = own_line if is_users(own_line[0]) else source.origin or own_line
        self._note(name, None)
        return str(name)

    def _note(self, name: str, where: Line | None, module: Any = None) -> dict[str, Any]:
        entry = self.modules.setdefault(name, {"lines": [], "leaves": None})
        entry.setdefault("where", where or self._origin)
        if module is not None and "weights" not in entry:
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            floats = {n: t.detach().double() for n, t in own if t.is_floating_point()}
            entry["weights"] = {n: [t.numel(), t.abs().sum().item()] for n, t in floats.items()}
            entry["kind"], entry["training"] = type(module).__name__, module.training
        return entry

    def _before(self, module: Any, arguments: Any) -> None:
        with self._quiet():
            if module not in self._names:
                outer = type(module).__name__
                self._names |= {m: f"{outer}.{n}".rstrip(".") for n, m in module.named_modules()}
            where = own if is_users((own := _line_of(module.forward))[0]) else _caller()
            self._note(name := self._names[module], where, module)
            taken = [self._add(leaf, self._current, []) for _, leaf in flattened(arguments)]
            self._stack.append((name, [n for n in taken if n is not None], len(self.events)))

    def _after(self, module: Any, arguments: Any, result: Any) -> None:
        with self._quiet():
            name, taken, first = self._stack.pop()
            used = [*taken, *range(first, len(self.events))]
            given = [self._add(leaf, name, taken) for _, leaf in flattened(result)]
            self.calls.append(([number for number in given if number is not None], used))

    @property
    def _current(self) -> str:
        return self._stack[-1][0] if self._stack else self._root

    def _add(self, value: Any, module: str, follows: list[int]) -> int | None:
        """A tensor that is only handed on is one event."""
        version = getattr(value, "_version", 0)
        if (known := self._made.get(id(value))) and known[1] == version:
            return known[2]
        if not hasattr(value, "shape") or (array := to_array(value)).dtype.kind != "f":
            return None
        number = len(self.events)
        self._made[id(value)] = value, version, number
        self.events.append({"module": module, "shape": array.shape, "follows": list(follows)})
        self.probes[str(number)] = probe(array)
        return number

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        self._is_quiet = True
        try:
            yield
        finally:
            self._is_quiet = False

    def _on_line(self, frame: Any, event: str, argument: Any) -> Any:
        if self._is_quiet or not is_users(frame.f_code.co_filename):
            return None
        if event == "line" and len(lines := self.modules[self._current]["lines"]) < _MOST_LINES:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return self._on_line

    def _left(self, method: str, line: Line) -> None:
        if not (self._is_quiet or (entry := self.modules[self._current])["leaves"]):
            entry["leaves"] = [method, *line]

    def _interpreter(self, source: Source) -> Any:
        """An exported program is flat. Each of its nodes knows its module and its line."""
        torch, trace, numbers = torch_if_loaded(), self, dict[Any, int]()

        class Watching(torch.fx.Interpreter):  # type: ignore[misc,name-defined]
            def run_node(self, node: Any) -> Any:
                result = super().run_node(node)
                if node.op in ("placeholder", "call_function"):
                    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                    frames = re.findall(
                        r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or ""
                    )
                    own = [(file, int(line)) for file, line in frames if is_users(file)]
                    name = paths[-1] if paths and paths[-1] else trace._root
                    inner = dict(source.function.named_modules()).get(name)
                    trace._note(name, own[-1] if own else None, inner)
                    follows = [numbers[each] for each in node.all_input_nodes if each in numbers]
                    if (number := trace._add(result, name, follows)) is not None:
                        numbers[node] = number
                        trace.calls.append(([number], follows))
                return result

        def watched(*arguments: Any, **keywords: Any) -> Any:
            leaves = (leaf for _, leaf in flattened((arguments, keywords)))
            Watching(source.function).run(*leaves, enable_io_processing=False)
            return source.function(*arguments, **keywords)

        return watched


def _line_of(function: Any) -> Line:
    """Where it is defined."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def _caller() -> Line | None:
    """The innermost line of the user's code that is running."""
    frame: Any = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "_result":  # beyond it lies whoever has called epaudit
            return None
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
