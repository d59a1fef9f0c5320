"""Calls the model that a graph was exported from, with the graph's inputs and for its outputs."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

Values = dict[str, Any]
_CACHE = "past_key_values"


class Unusable(Exception):
    """It is not what epaudit needs, whatever its inputs. The message has the fix."""


def torch_if_loaded() -> Any:
    """epaudit never imports it for a source that does not."""
    return sys.modules.get("torch")


def load(path: Path) -> tuple[Any, tuple[str, int]]:
    """What a Python file's `load_model()` returns, or the program in a .pt2 file; and that line."""
    if path.suffix.lower() == ".pt2":
        import torch

        return torch.export.load(path), (str(path), 0)
    sys.path[0] = str(path.parent)  # in the place of the worker's own folder
    sys.modules.setdefault(path.stem, module := ModuleType(path.stem))
    module.__file__, sys.argv = str(path), [str(path)]
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not callable(getattr(module, "load_model", None)):
        raise Unusable("has no load_model(); define one that returns the model")
    if not (callable(model := module.load_model()) or hasattr(model, "graph_signature")):
        kind = "nothing" if model is None else f"a {type(model).__name__}"
        raise Unusable(f"has a load_model() that returns {kind}; return the module, or a function")
    return model, (str(path), inspect.unwrap(module.load_model).__code__.co_firstlineno)


class Source:
    """`inputs` are the graph's names in their order, and `outputs` has each one's type."""

    def __init__(
        self, model: Any, origin: Any, inputs: Sequence[str], outputs: Mapping[str, str]
    ) -> None:
        self.origin, self.inputs, self.outputs = origin, inputs, outputs
        self.program = model if hasattr(model, "graph_signature") else None
        self.function = model.module() if self.program else model
        owner, torch = getattr(self.function, "__self__", self.function), torch_if_loaded()
        self.module = owner if torch and isinstance(owner, torch.nn.Module) else None
        self.takes_tensors = self.module is not None

    @property
    def forward(self) -> Any:
        """The function that has its code and its signature."""
        return self.module.forward if self.function is self.module else self.function

    def __call__(self, feed: Values, function: Callable[..., Any] | None = None) -> Values:
        """A plain function gets numpy's arrays; or else, if it has loaded PyTorch, tensors."""
        try:
            return self._named(self._result(feed, function))
        except (TypeError, AttributeError):
            if self.takes_tensors or not torch_if_loaded():
                raise
        self.takes_tensors = True
        return self._named(self._result(feed, function))

    def _result(self, feed: Values, function: Callable[..., Any] | None) -> Any:
        with ExitStack() as stack:
            if torch := torch_if_loaded():  # so that dropout gives the same in each call
                stack.enter_context(torch.no_grad())
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.default_generator.manual_seed(0)
            given = {name: self._taken(feed[name]) for name in self.inputs}
            if self.program:
                arguments, keywords = _for_program(self.program, given)
            else:
                arguments, keywords = _for_signature(self.forward, _with_cache(given))
            return (function or self.function)(*arguments, **keywords)

    def _taken(self, array: Any) -> Any:
        """On the module's device, and in its type of float."""
        if not self.takes_tensors:
            return array.copy()
        tensor = torch_if_loaded().from_numpy(array.copy())
        weights = self.module.parameters() if self.module is not None else ()
        if (like := next((each for each in weights if each.is_floating_point()), None)) is None:
            return tensor
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

    def _named(self, result: Any) -> Values:
        """By name, and then by position."""
        leaves = list(flattened(result))
        for _, leaf in leaves:
            if not (hasattr(leaf, "__array__") or isinstance(leaf, (int, float))):
                raise Unusable(
                    f"returns a {type(leaf).__name__}; return arrays, or tuples and dicts of them"
                )
        names = [name for name, _ in leaves]
        found = {n: leaf for n, leaf in leaves if n in self.outputs and names.count(n) == 1}
        rest = [leaf for name, leaf in leaves if name not in found]
        unnamed = [name for name in self.outputs if name not in found]
        if unnamed and len(unnamed) != len(rest):
            keys = f" ({', '.join(filter(None, dict.fromkeys(names)))})" * any(names)
            raise Unusable(
                f"returns {len(leaves)} arrays{keys}, and the graph has the outputs "
                f"{', '.join(self.outputs)}; return just those, in that order or as a dict"
            )
        found.update(zip(unnamed, rest))
        return {name: _as(to_array(found[name]), dtype) for name, dtype in self.outputs.items()}


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves in the exporters' order, each with its key if it has one."""
    if hasattr(value, "to_legacy_cache"):  # a cache of transformers
        value = value.to_legacy_cache()
    elif hasattr(value, "layers") and hasattr(value, "get_seq_length"):
        value = [(layer.keys, layer.values) for layer in value.layers]
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened(item, str(key))
    elif isinstance(value, (tuple, list)):
        for key, item in zip(getattr(value, "_fields", [""] * len(value)), value):
            yield from flattened(item, key)
    elif value is not None:
        yield name, value


def to_array(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def _as(array: Any, dtype: str) -> Any:
    """Only the width changes. Floats where the graph has integers are a difference."""
    kinds = {array.dtype.kind, np.dtype(dtype).kind} if dtype in np.sctypeDict else {""}
    return array.astype(dtype) if kinds == {"f"} or kinds <= {"i", "u"} else array


def _with_cache(given: Values) -> Values:
    """Optimum gives a decoder one input for each key and value. transformers takes an object."""
    parts = [value for name, value in given.items() if name.startswith(f"{_CACHE}.")]
    if not (parts and "transformers" in sys.modules):
        return given
    cache = sys.modules["transformers"].DynamicCache()
    for layer, (key, value) in enumerate(zip(parts[::2], parts[1::2])):
        cache.update(key, value, layer)
    return {**{n: v for n, v in given.items() if not n.startswith(f"{_CACHE}.")}, _CACHE: cache}


def _for_signature(function: Any, given: Values) -> tuple[list[Any], Values]:
    """Inputs go to the parameters of their names, and the others to those that are left."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # TorchScript, or a function in C
        return list(given.values()), {}
    kinds = {each.kind for each in parameters}
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    keywords = {p.name: given[p.name] for p in named if p.name in given}
    rest = {name: value for name, value in given.items() if name not in keywords}
    free = [p for p in named if p.name not in keywords]
    needed = [p.name for p in free if p.default is p.empty]
    if not keywords and kinds & {
        inspect.Parameter.VAR_POSITIONAL,
        inspect.Parameter.POSITIONAL_ONLY,
    }:
        return list(rest.values()), {}
    if inspect.Parameter.VAR_KEYWORD in kinds and not needed and (keywords or not free):
        return [], given
    if len(needed) == 1 and len(rest) > len(free):  # the exporter has flattened a list
        return [], {**keywords, needed[0]: list(rest.values())}
    if not len(needed) <= len(rest) <= len(free):
        raise Unusable(
            f"takes {', '.join(p.name for p in named) or 'nothing'}, and the graph has the inputs "
            f"{', '.join(given)}; return a function that takes just those, and calls the model"
        )
    return [], {**keywords, **dict(zip((p.name for p in free), rest.values()))}


def _for_program(program: Any, given: Values) -> tuple[list[Any], Values]:
    """It knows how its inputs were nested, and holds those that are constants."""
    specs = [each for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    names = [each.arg.name for each in specs if not hasattr(each.arg, "value")]
    if len(names) != len(given):
        raise Unusable(
            f"takes {', '.join(names)}, and the graph has the inputs {', '.join(given)}; give the "
            "program that it was exported from"
        )
    by_name = given if set(names) == set(given) else dict(zip(names, given.values()))
    leaves = [
        each.arg.value if hasattr(each.arg, "value") else by_name[each.arg.name] for each in specs
    ]
    arguments, keywords = program.call_spec.in_spec.unflatten(leaves)
    return list(arguments), keywords
