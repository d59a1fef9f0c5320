"""A target's builder settings, under trtexec's names: which there are, and which it gets."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto

from epaudit.backends.target import Profile, Target
from epaudit.base import EpauditError, replace, shape_text, suggestion
from epaudit.model import graph
from epaudit.model.halving import holds_narrow_floats
from epaudit.model.quantisation import quantises

NAME = "tensorrt-native"
Flags = dict[str, str]
Version = tuple[int, ...]
TYPED_ONLY = (11,)  # from here on, as in TensorRT RTX, the model's own types decide

SHAPES = ("minShapes", "optShapes", "maxShapes", "shapes")
LIBRARIES = ("plugins", "staticPlugins", "dynamicPlugins")


class _Flag(NamedTuple):
    pattern: str  # of its value
    example: str
    since: Version = ()
    until: Version = (99,)  # the first release without it


def _list_of(item: str) -> str:
    return f"(?:{item})(?:,(?:{item}))*"


_SWITCH = _Flag("(?i)1|0|true|false", "1")
_NUMBER = _Flag(r"\d{1,9}", "2")
_TYPE = "(?:fp32|fp16|bf16|int8|int32)"
KNOWN = {
    **dict.fromkeys(SHAPES, _Flag(_list_of(r"[^,]+:-?\d+(?:x-?\d+)*"), "input:1x3x224x224")),
    **dict.fromkeys(LIBRARIES[:2], _Flag(".+", "libplugin.so")),
    "dynamicPlugins": _Flag(".+", "libplugin.so", (8, 6)),
    "builderOptimizationLevel": _Flag("[0-5]", "3", (8, 6)),
    "maxAuxStreams": _NUMBER._replace(since=(8, 6)),
    "maxTactics": _NUMBER._replace(since=(10, 4)),
    "avgTiming": _NUMBER,
    "device": _NUMBER,
    "workspace": _Flag(r"\d+", "4096"),
    "memPoolSize": _Flag(
        _list_of(r"(workspace|tacticSharedMem):\d+(\.\d+)?[BKMG]?"), "workspace:4G"
    ),
    "tacticSources": _Flag(_list_of(r"[+-]\w+"), "-CUDNN,+CUBLAS"),
    "preview": _Flag(_list_of(r"[+-]\w+"), "+profileSharing0806"),
    "sparsity": _Flag("enable|disable", "enable"),
    "hardwareCompatibilityLevel": _Flag(r"none|ampere\+|sameComputeCapability", "ampere+", (8, 6)),
    "precisionConstraints": _Flag("none|obey|prefer", "obey", until=TYPED_ONLY),
    "layerPrecisions": _Flag(_list_of(f"[^,]+:{_TYPE}"), "layer:fp32", until=TYPED_ONLY),
    "layerOutputTypes": _Flag(
        _list_of(rf"[^,]+:{_TYPE}(?:\+{_TYPE})*"), "layer:fp32", until=TYPED_ONLY
    ),
    "stronglyTyped": _SWITCH._replace(since=(9,)),
    "fp8": _SWITCH._replace(since=(8, 6), until=TYPED_ONLY),
    "heuristic": _SWITCH._replace(until=(10,)),
    **dict.fromkeys(("directIO", "refit", "noBuilderCache"), _SWITCH),
}
SWITCHES = {
    *(key for key, flag in KNOWN.items() if flag.pattern == _SWITCH.pattern),
    *("fp16", "bf16", "int8", "noTF32"),
}
_NOT_SETTINGS = {
    "fp16": f"that is a precision; give -t {NAME}:fp16",
    "bf16": f"that is a precision; give -t {NAME}:bf16",
    "noTF32": f"that is a precision; give -t {NAME}:fp32",
    **dict.fromkeys(
        ("int8", "best", "calib"), "int8 is used where the model has Q/DQ nodes; give such a model"
    ),
    "loadEngine": "give the engine as --engine FILE",
}


def given_flags(target: Target) -> Flags:
    """Those of -O, without the switches that are off."""
    given = {key.removeprefix(f"{NAME}."): value for key, value in target.options.items()}
    return {k: v for k, v in given.items() if k not in SWITCHES or v.lower() not in ("0", "false")}


def with_flags(target: Target, **flags: str) -> Target:
    return replace(target, options={**target.options, **{f"{NAME}.{k}": flags[k] for k in flags}})


def check_flags(target: Target, version: Version | None) -> None:
    """Raises EpauditError for one that there is not, or that this TensorRT lacks."""
    for option, value in target.options.items():
        if (key := option.removeprefix(f"{NAME}.")) not in KNOWN:
            advice = _NOT_SETTINGS.get(key) or suggestion(key, KNOWN) or f"use {', '.join(KNOWN)}"
            raise EpauditError(f"-O {option}: there is no such setting; {advice}")
        if not re.fullmatch((flag := KNOWN[key]).pattern, value):
            raise EpauditError(f"-O {option} cannot take {value!r}; write it as {flag.example}")
        if version and not flag.since <= version < flag.until:
            raise EpauditError(f"-O {option}: this release of TensorRT lacks it; leave it out")
        for library in value.split(",") if key in LIBRARIES else ():
            if not Path(library).is_file():
                raise EpauditError(f"-O {option}: there is no library {library}; check the path")


def asked_profile(flags: Mapping[str, str]) -> Profile:
    """As in trtexec, one set of shapes stands for all three."""
    least, usual, most, exact = (_shapes(flags.get(key, "")) for key in SHAPES)
    usual = {**least, **most, **exact, **usual}
    return {name: (least.get(name, s), s, most.get(name, s)) for name, s in usual.items()}


def shape_flags(profile: Profile) -> Flags:
    return {
        key: pairs_text({name: shape_text(bounds[place]) for name, bounds in profile.items()})
        for place, key in enumerate(SHAPES[:3])
        if profile
    }


def _shapes(text: str) -> dict[str, tuple[int, ...]]:
    parts = (item.rpartition(":") for item in text.split(",") if item)
    return {name.strip("'\""): tuple(map(int, sizes.split("x"))) for name, _, sizes in parts}


def pairs_text(values: Mapping[str, str]) -> str:
    return ",".join(f"'{n}':{v}" if ":" in n else f"{n}:{v}" for n, v in values.items())


def flags_of(target: Target, model: ModelProto, version: Version) -> Flags:
    """All but the shapes, for the graph as it is run."""
    given, precision = given_flags(target), target.precision
    flags = {"noTF32": "1"} if precision == "fp32" else {}
    is_typed = holds_narrow_floats(model) and (target.converts or precision in ("fp32", "tf32"))
    if version >= TYPED_ONLY or "stronglyTyped" in given or (is_typed and version >= (10,)):
        return flags | {"stronglyTyped": "1"} | given
    if is_typed:  # the flag allows fp16 everywhere, so the other layers are held to fp32
        flags |= {"fp16": "1"} | held_to_fp32(_wide_nodes(model))
    elif precision in ("fp16", "bf16"):
        flags[precision] = "1"
    return flags | ({"int8": "1"} if quantises(graph.all_nodes(model.graph)) else {}) | given


def held_to_fp32(layers: Iterable[str]) -> Flags:
    if not (text := pairs_text({name: "fp32" for name in layers if "," not in name})):
        return {}
    return {"precisionConstraints": "obey", "layerPrecisions": text, "layerOutputTypes": text}


def layer_name(node: NodeProto) -> str:
    """As the parser names a node's layer."""
    return node.name or f"node_of_{node.output[0]}"


def _wide_nodes(model: ModelProto) -> list[str]:
    types = graph.element_types(model)
    return [
        layer_name(node)
        for node in graph.all_nodes(model.graph)
        if node.op_type not in ("Constant", "Cast")
        and types.get(node.output[0]) == TensorProto.FLOAT
    ]


def flag_words(flags: Mapping[str, str]) -> list[str]:
    return [f"--{key}" if key in SWITCHES else f"--{key}={value}" for key, value in flags.items()]


def flags_text(flags: Mapping[str, str]) -> str:
    """As they are typed after trtexec."""
    return shlex.join(flag_words(flags))
