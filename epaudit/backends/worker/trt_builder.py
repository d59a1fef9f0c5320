"""Builds an engine from an ONNX file, as trtexec does with the same flags."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epaudit.backends.worker.trt_library import LOG, checked, trt
else:
    from trt_library import LOG, checked, trt

Flags = dict[str, str]
Profile = dict[str, list[list[int]]]  # each input's least, usual and largest shape, or values

_SWITCHES = {"fp16": "FP16", "bf16": "BF16", "int8": "INT8", "fp8": "FP8", "refit": "REFIT"}
_SWITCHES |= {"directIO": "DIRECT_IO", "heuristic": "ENABLE_TACTIC_HEURISTIC"}
_SWITCHES |= {"noBuilderCache": "DISABLE_TIMING_CACHE"}
_NUMBERS = {
    "builderOptimizationLevel": "builder_optimization_level",
    "maxAuxStreams": "max_aux_streams",
    "avgTiming": "avg_timing_iterations",
    "maxTactics": "max_num_tactics",
}
_TYPES = {"fp32": "FLOAT", "fp16": "HALF", "bf16": "BF16", "int8": "INT8", "int32": "INT32"}
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_POOLS = {"workspace": "WORKSPACE", "tacticSharedMem": "TACTIC_SHARED_MEMORY"}


class Refused(Exception):
    """The parser does not take the model."""


@cache
def _builder(device: str) -> Any:
    """It is kept, since its kernels take many seconds to load."""
    return trt.Builder(LOG)


class Parsed:
    """A model as TensorRT's network, which can be built for any shapes. Raises Refused."""

    def __init__(self, model: str, flags: Flags) -> None:
        self.flags, self.builder = flags, _builder(flags.get("device", "0"))
        kinds = trt.NetworkDefinitionCreationFlag
        wanted = ["EXPLICIT_BATCH"] * (trt.__name__ == "tensorrt" and trt.__version__[:2] == "8.")
        wanted += ["STRONGLY_TYPED"] * ("stronglyTyped" in flags)
        self.network = self.builder.create_network(sum(1 << int(getattr(kinds, n)) for n in wanted))
        self._parser = parser = trt.OnnxParser(self.network, LOG)  # it owns the weights
        is_parsed, LOG.errors = parser.parse_from_file(model), []
        if not is_parsed:
            first = parser.get_error(0) if parser.num_errors else None
            raise Refused(f"{first.node()} {first.desc()}" if first else "-1 it gave no reason")
        self.inputs = [self.network.get_input(n) for n in range(self.network.num_inputs)]
        self._set_layer_types()

    def build(self, shapes: Profile, values: Profile, timings: str) -> Any:
        """The engine's bytes. `timings` is a timing cache, which is read and added to."""
        config, profile = self._config(), self.builder.create_optimization_profile()
        for tensor in self.inputs:
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *values[tensor.name])
            elif -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *shapes[tensor.name])
        # Even an empty one: without it, 8.6 cannot start an engine whose sizes depend on values.
        config.add_optimization_profile(profile)
        known = Path(timings).read_bytes() if timings and Path(timings).exists() else b""
        if timings:
            held = config.create_timing_cache(known) or config.create_timing_cache(b"")
            config.set_timing_cache(held, True)
        LOG.errors = []
        plan = self.builder.build_serialized_network(self.network, config)
        checked(plan, "TensorRT cannot build the engine")
        if timings:
            unfinished = Path(timings).with_suffix(".part")
            unfinished.write_bytes(config.get_timing_cache().serialize())
            unfinished.replace(timings)
        return plan

    @property
    def varying(self) -> list[str]:
        """The inputs that a profile must bound."""
        return [t.name for t in self.inputs if t.is_shape_tensor or -1 in tuple(t.shape)]

    def is_bounded_by(self, shapes: Profile, values: Profile) -> bool:
        tables = {t.name: values if t.is_shape_tensor else shapes for t in self.inputs}
        return all(name in tables[name] for name in self.varying)

    def _config(self) -> Any:
        config, flags = self.builder.create_builder_config(), self.flags
        names = [name for flag, name in _SWITCHES.items() if flag in flags]
        names += ["SPARSE_WEIGHTS"] * (flags.get("sparsity") == "enable")
        if (constraints := flags.get("precisionConstraints", "none")) != "none":
            names.append(f"{constraints.upper()}_PRECISION_CONSTRAINTS")
        for name in names:
            config.set_flag(getattr(trt.BuilderFlag, name))
        (config.clear_flag if "noTF32" in flags else config.set_flag)(trt.BuilderFlag.TF32)
        for flag in _NUMBERS.keys() & flags.keys():
            setattr(config, _NUMBERS[flag], int(flags[flag]))
        pools = dict(_pairs(flags.get("memPoolSize", "")))
        pools |= {"workspace": flags["workspace"]} if "workspace" in flags else {}
        for pool, size in pools.items():
            count = float(size.rstrip("BKMG")) * _UNITS.get(size[-1], _UNITS["M"])
            config.set_memory_pool_limit(getattr(trt.MemoryPoolType, _POOLS[pool]), int(count))
        for is_on, source in _signed(flags.get("tacticSources", ""), trt.TacticSource):
            others = config.get_tactic_sources() & ~(1 << int(source))
            config.set_tactic_sources(others | is_on << int(source))
        for is_on, feature in _signed(flags.get("preview", ""), trt.PreviewFeature):
            config.set_preview_feature(feature, is_on)
        if level := flags.get("hardwareCompatibilityLevel"):
            level = level.replace("+", "plus")
            config.hardware_compatibility_level = _member(trt.HardwareCompatibilityLevel, level)
        return config

    def _set_layer_types(self) -> None:
        """A layer that gives integers or a shape has no precision to choose."""
        precisions, results = (
            dict(_pairs(self.flags.get(flag, "")))
            for flag in ("layerPrecisions", "layerOutputTypes")
        )
        for number in range(self.network.num_layers if precisions or results else 0):
            layer = self.network.get_layer(number)
            outputs = [layer.get_output(n) for n in range(layer.num_outputs)]
            floats = [n for n, t in enumerate(outputs) if t.dtype.name in ("FLOAT", "HALF", "BF16")]
            if floats and (precision := _asked(precisions, layer.name)):
                layer.precision = getattr(trt.DataType, _TYPES[precision])
            types = _asked(results, layer.name).split("+")
            for position in floats if types[0] else ():
                dtype = getattr(trt.DataType, _TYPES[types[min(position, len(types) - 1)]])
                layer.set_output_type(position, dtype)


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    for item in filter(None, text.split(",")):
        name, _, value = item.rpartition(":")
        yield name.strip("'\""), value


def _asked(table: dict[str, str], name: str) -> str:
    """A layer's own entry comes before a pattern."""
    patterns = (value for key, value in table.items() if "*" in key and fnmatchcase(name, key))
    return table.get(name) or next(patterns, "")


def _signed(text: str, members: Any) -> Iterator[tuple[bool, Any]]:
    for item in filter(None, text.split(",")):
        yield item[0] == "+", _member(members, item[1:])


def _member(members: Any, name: str) -> Any:
    """trtexec spells it in another case, and without the underscores."""
    known = {key.replace("_", "").lower(): value for key, value in members.__members__.items()}
    if (plain := name.replace("_", "").lower()) not in known:
        raise ValueError(f"this TensorRT has no {name}; it has {', '.join(members.__members__)}")
    return known[plain]
