"""What each input of an export's graphs is for, read from their signatures and the configs."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from epaudit.base import EpauditError, listed
from epaudit.generation.export import Export
from epaudit.model import graph
from epaudit.model.signature import Slot, input_slots, output_slots
from epaudit.model.values import Array, Values, dtype_of

_OF_DECODERS = {
    **dict.fromkeys(("input_ids", "decoder_input_ids"), "tokens"),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), "mask"),
    **dict.fromkeys(("token_type_ids", "num_logits_to_keep", "logits_to_keep"), "zeros"),
    "position_ids": "positions",
    "cache_position": "cache positions",
    "use_cache_branch": "branch",
    "encoder_hidden_states": "states",
    "encoder_attention_mask": "source mask",
}
_OF_ENCODERS = {"input_ids": "tokens", "attention_mask": "mask", "input_features": "sound"}
_PAST = re.compile(r"past(_key_values?)?")
_CROSS = re.compile(r"encoder|cross")
_STATE = re.compile(r"conv|ssm|recurrent|mamba")  # a cache of fixed size
_ATTENTION_BIAS = 10  # the input of GroupQueryAttention without which it cannot hide a left pad


class Block(Struct, frozen=True):
    """The tokens of one call. `mask` also covers the `past` that the cache holds."""

    tokens: Array
    mask: Array
    positions: Array
    past: int = 0


class Wiring:
    """Of one export. Making one raises if an input is not understood."""

    def __init__(self, export: Export) -> None:
        self.export = export
        renamed = export.setting("inputs") or {}  # by onnxruntime-genai
        uses = _OF_DECODERS | {
            new: _OF_DECODERS[n] for n, new in renamed.items() if n in _OF_DECODERS
        }
        self.slots: dict[str, Slot] = {}  # of the decoder, in either of its graphs
        self.uses: dict[str, str] = {}
        self.caches: dict[str, str] = {}  # each with the output that fills it
        self.outputs = {
            role: [slot.name for slot in output_slots(part.editable_graph())]
            for role, part in export.parts.items()
        }
        first = self.outputs.get("first", self.outputs["decoder"])
        for role in (each for each in export.parts if each != "encoder"):
            for slot in self._fed(role):
                self.slots[slot.name] = slot
                if slot.name in uses:
                    self.uses[slot.name] = uses[slot.name]
                else:
                    self.caches[slot.name] = self._present(role, slot, first)
        self.sources = {slot.name: slot for slot in self._fed("encoder")}
        for name in self.sources.keys() - _OF_ENCODERS.keys():
            raise self._unknown("encoder", name)
        self.logits = self._logits(first)
        self._check_parts()

    @property
    def has_encoder(self) -> bool:
        """Whether the prompt goes to one."""
        return "encoder" in self.export.parts

    @property
    def hears(self) -> bool:
        """Whether the prompt is a sound."""
        return "input_features" in self.sources

    @property
    def pads(self) -> str:
        """The side on which prompts of a batch are padded; empty where none can be."""
        if self.has_encoder:
            return "right" if self.hears or "attention_mask" in self.sources else ""
        nodes = graph.all_nodes(self.export.editable_graph().graph)
        fused = (node for node in nodes if node.op_type == "GroupQueryAttention")
        counts = any(not "".join(node.input[_ATTENTION_BIAS:][:1]) for node in fused)
        if counts and any(map(_STATE.search, self.caches)):  # pads would be the last that it saw
            return ""
        return "" if not self.named("mask") else "right" if counts else "left"

    @property
    def takes_batches(self) -> bool:
        """Whether no graph has fixed its first dimension."""
        slots = (self.slots[self.named("tokens")], *self.sources.values())
        return not any(isinstance((slot.dims or [None])[0], int) for slot in slots)

    @property
    def window(self) -> int | None:
        """The fewest tokens that any layer looks back, where that is limited."""
        nodes = graph.all_nodes(self.export.editable_graph().graph)
        sizes = [a.i for n in nodes if (a := graph.attribute(n, "local_window_size"))]
        if self.export.settings.get("use_sliding_window", True):
            sizes.append(self.export.setting("sliding_window", "window_size"))
        return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)

    def named(self, use: str) -> str:
        """The decoder's input for this, if it has one."""
        return next((name for name, its in self.uses.items() if its == use), "")

    def carries(self, step: int) -> tuple[tuple[str, str], ...]:
        """What is computed from the encoder's states is only given out at the first step."""
        return tuple(pair for pair in self.caches.items() if not (step and _CROSS.search(pair[0])))

    def cache_shapes(self, rows: int, past: int, source: int) -> dict[str, tuple[int, ...]]:
        """With `past` tokens of the decoder in them, and `source` of the encoder."""
        return {
            name: self._cache_shape(self.slots[name], rows, source if _CROSS.search(name) else past)
            for name in self.caches
        }

    def feed(self, block: Block, source_mask: Array | None) -> Values:
        """All of a call's inputs that no earlier call makes."""
        rows, length = block.tokens.shape
        made = {
            "tokens": block.tokens,
            "mask": block.mask,
            "positions": block.positions,
            "cache positions": block.past + np.arange(length),
            "branch": np.array([block.past > 0]),
            "source mask": source_mask,
        }
        values: Values = {}
        for name, use in self.uses.items():
            slot = self.slots[name]
            zeros = np.zeros(
                (rows, length) if slot.dims and slot.dims[1:] else (1,) * len(slot.dims or ())
            )
            if (value := zeros if use == "zeros" else made.get(use)) is not None:
                values[name] = np.asarray(value).astype(dtype_of(slot.dtype))
        for name, shape in () if block.past else self.cache_shapes(rows, 0, 0).items():
            values[name] = np.zeros(shape, dtype_of(self.slots[name].dtype))
        return values

    def source_feed(self, made: Mapping[str, Array]) -> Values:
        """The encoder's inputs, from `tokens` and `mask`, or from `sound`."""
        return {
            name: made[_OF_ENCODERS[name]].astype(dtype_of(slot.dtype))
            for name, slot in self.sources.items()
        }

    def _fed(self, role: str) -> list[Slot]:
        part = self.export.parts.get(role)
        return [s for s in input_slots(part.editable_graph()) if not s.overridable] if part else []

    def _present(self, role: str, slot: Slot, outputs: Sequence[str]) -> str:
        names = [_PAST.sub(new, slot.name) for new in ("present", r"present\1")]
        inputs, given = (self.export.setting(side) or {} for side in ("inputs", "outputs"))
        for kind in ("key", "value"):
            past, present = inputs.get(f"past_{kind}_names"), given.get(f"present_{kind}_names")
            layer = (
                re.fullmatch(re.escape(past).replace("%d", r"(\d+)"), slot.name) if past else None
            )
            names += [present.replace("%d", layer[1])] if layer and present else []
        later = outputs if _CROSS.search(slot.name) else self.outputs["decoder"]
        found = [n for n in names if n != slot.name and n in outputs and n in later]
        if not found:
            raise self._unknown(role, slot.name)
        self._cache_shape(slot, 1, 0)
        return found[0]

    def _cache_shape(self, slot: Slot, rows: int, length: int) -> tuple[int, ...]:
        """A size that the graph leaves open is the batch's, the length, or in the configs."""
        dims, export = list(slot.dims or ()), self.export
        if _STATE.search(slot.name):
            sizes = [dim if isinstance(dim, int) else export.setting(str(dim)) for dim in dims[1:]]
            if not all(isinstance(size, int) for size in sizes):
                words = f"cannot tell the size of the state {slot.name!r} ({slot})"
                raise self._unknown("decoder", slot.name, words)
            return (rows, *sizes)
        if len(dims) == 4:
            heads = export.setting("num_key_value_heads", "num_attention_heads", "n_head")
            width = export.setting("hidden_size", "n_embd", "d_model")
            every = export.setting("num_attention_heads", "n_head")
            size = export.setting("head_size", "head_dim") or (width and every and width // every)
            dims[1] = dims[1] if isinstance(dims[1], int) else heads
            dims[3] = dims[3] if isinstance(dims[3], int) or isinstance(dims[2], int) else size
        free = [axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int)]
        if len(dims) < 3 or len(free) != 1:
            raise self._unknown(
                "decoder", slot.name, f"cannot grow the cache {slot.name!r} ({slot})"
            )
        dims[0], dims[free[0]] = rows, length
        return tuple(map(int, dims))  # type: ignore[arg-type]

    def _logits(self, first: Sequence[str]) -> str:
        shared = [name for name in self.outputs["decoder"] if name in first]
        names = [(self.export.setting("outputs") or {}).get("logits", "logits"), "lm_logits"]
        if not (found := next((name for name in names if name in shared), "")):
            raise self._unknown(
                "decoder", "", f"finds no logits among the outputs {listed(shared)}"
            )
        return found

    def _check_parts(self) -> None:
        if not self.named("tokens"):
            raise self._unknown("decoder", "", f"finds no input_ids among {listed(self.slots)}")
        crossing = [self.named("states"), *filter(_CROSS.search, self.caches)]
        if any(crossing) and not self.has_encoder:
            name = next(filter(None, crossing))
            raise self._unknown("decoder", name, f"finds no encoder_model.onnx to make {name!r}")

    def _unknown(self, role: str, name: str, words: str = "") -> EpauditError:
        words = words or f"does not know what to feed the input {name!r}"
        return EpauditError(
            f"{self.export.parts[role].path}: epaudit {words}. Audit your own loop with "
            "`epaudit run -- python app.py`, or give that one file"
        )
