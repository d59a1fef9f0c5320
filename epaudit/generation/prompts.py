"""The prompts of an audit: the user's or built-in ones, and with --deep some long ones."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import Struct

from epaudit.base import EpauditError, replace
from epaudit.generation.vocabulary import Vocabulary
from epaudit.generation.wiring import Wiring
from epaudit.inputs.roles import roles
from epaudit.inputs.sound import Ear
from epaudit.model.values import Array
from epaudit.options import Options

DEFAULT_TOKENS, MAX_PROMPTS = 32, 64
LONGEST = 8192  # tokens of a prompt that epaudit makes up
_WITHOUT_A_WINDOW = 256  # kernels change their ways at such lengths
_TEXTS = (
    "The old lighthouse keeper climbed the stairs, and",
    "To make bread, you need flour, water, salt and time. First,",
    "In 1969, two people walked on",
)
_TASKS = (
    "translate English to German: The old lighthouse keeper climbed the stairs every evening.",
    "summarize: Bread needs flour, water, salt and time. The dough rests overnight, is folded "
    "twice in the morning, and then goes into a very hot oven.",
    "translate English to French: Where is the station?",
)


@dataclass(frozen=True)
class Prompt:
    """One sequence. `source` is what an encoder is given: tokens, or a spectrogram."""

    label: str
    text: str  # as reports show it
    given: tuple[int, ...]  # to the decoder
    source: Array | None = field(default=None, compare=False)
    tokens: tuple[int, ...] = ()  # that the reference has generated
    long: bool = False  # it is run alone


class Prompts(Struct, frozen=True):
    """With the steps that each is run for."""

    each: tuple[Prompt, ...]
    steps: int
    built_in: bool
    warnings: tuple[str, ...] = ()


def plan_prompts(wiring: Wiring, vocabulary: Vocabulary, options: Options) -> Prompts:
    """They are held to the longest sequence that the configs allow."""
    asked = [*options.prompt, *map(str, options.inputs)]
    if options.inputs and not wiring.hears:
        raise EpauditError("a language model takes --prompt; give one of its files for --inputs")
    if len(asked) > MAX_PROMPTS:
        raise EpauditError(f"{len(asked)} prompts are over the limit of {MAX_PROMPTS}; give fewer")
    most = _longest(wiring)
    steps = options.tokens or min(DEFAULT_TOKENS, most // 2)
    if wiring.hears:
        return _sounds(wiring, vocabulary, asked, steps, options.seed)
    room = most if wiring.has_encoder else most - steps + 1
    texts = asked or (_TASKS if wiring.has_encoder else _TEXTS)
    made = [(text, vocabulary.encode(text)) for text in texts if asked or vocabulary.tokenizer]
    made = made or list(_at_random(wiring, options.seed))
    prompts = []
    for number, (text, tokens) in enumerate(made, 1):
        if not tokens:
            raise EpauditError(f"prompt {number} has no tokens; give some text")
        if steps > most or (asked and len(tokens) > room):
            raise _too_long(len(tokens), steps, most)
        prompts.append(_prompt(wiring, vocabulary, f"prompt {number}", text, tokens[:room]))
    if options.deep:
        filler = itertools.cycle([token for _, tokens in made for token in tokens])
        for length in _long_lengths(wiring, steps, room):
            tokens = tuple(itertools.islice(filler, length))
            long = _prompt(wiring, vocabulary, f"a prompt of {length:,} tokens", "", tokens)
            prompts.append(replace(long, long=True))
    return Prompts(tuple(prompts), steps, not asked)


def with_another(prompts: Prompts) -> Prompts:
    """And one that is made of the first: its tokens, or its sound, moved round."""
    first = replace(prompts.each[0], label=f"prompt {len(prompts.each) + 1}")
    if first.source is None:
        other = replace(first, given=(*first.given[1:], first.given[0]))
    else:
        other = replace(
            first, source=np.roll(first.source, max(1, first.source.shape[-1] // 50), -1)
        )
    return replace(prompts, each=(*prompts.each, other))


def _prompt(
    wiring: Wiring, vocabulary: Vocabulary, label: str, text: str, tokens: tuple[int, ...]
) -> Prompt:
    if wiring.has_encoder:
        return Prompt(label, text, vocabulary.start(), np.array(tokens))
    return Prompt(label, text, tokens)


def _longest(wiring: Wiring) -> int:
    names = ("max_target_positions", "n_positions", "max_position_embeddings", "context_length")
    return int(wiring.export.setting(*names) or 1 << 30)


def _too_long(length: int, steps: int, most: int) -> EpauditError:
    return EpauditError(
        f"a prompt of {length:,} tokens and {steps:,} more are over the model's limit of "
        f"{most:,}; give a shorter --prompt, or lower --tokens"
    )


def _long_lengths(wiring: Wiring, steps: int, room: int) -> list[int]:
    """One from which the loop crosses the window, and one that is past it from the start."""
    window = min(wiring.window or _WITHOUT_A_WINDOW, LONGEST)
    lengths = [window - steps // 2, *[window + 7] * bool(wiring.window)]
    return sorted({min(length, room) for length in lengths if length > 0})


def _at_random(wiring: Wiring, seed: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    model = wiring.export.parts.get("encoder", wiring.export).editable_graph()
    slot = wiring.sources.get("input_ids") or wiring.slots[wiring.named("tokens")]
    size = roles(model, [slot])[slot.name].usage.table or wiring.export.setting("vocab_size") or 2
    for length in (9, 14, 6):
        tokens = np.random.default_rng([seed, length]).integers(size, size=length)
        yield f"{length} tokens at random", tuple(tokens.tolist())


def _sounds(
    wiring: Wiring, vocabulary: Vocabulary, asked: Sequence[str], steps: int, seed: int
) -> Prompts:
    bands = (wiring.sources["input_features"].dims or (None, None))[1]
    ear = Ear(wiring.export.setting, bands if isinstance(bands, int) else None)
    start = vocabulary.start()
    if (length := len(vocabulary.start(0))) + steps - 1 > (most := _longest(wiring)):
        raise _too_long(length, steps, most)
    paths = [
        file
        for path in map(Path, asked)
        for file in (sorted(path.glob("[!.]*.[wW][aA][vV]")) if path.is_dir() else ()) or [path]
    ]
    if len(paths) > MAX_PROMPTS:
        raise EpauditError(
            f"{len(paths)} recordings are over the limit of {MAX_PROMPTS}; give fewer"
        )
    sounds = [(path.name, ear.read(path)) for path in paths] or [("a synthetic hum", ear.hum(seed))]
    prompts = (
        Prompt(f"prompt {number}", name, start, ear.features(samples))
        for number, (name, samples) in enumerate(sounds, 1)
    )
    seconds = ear.length / ear.rate
    cut = (
        f"only the first {seconds:g} s of {n} are heard" for n, s in sounds if s.size > ear.length
    )
    return Prompts(tuple(prompts), steps, not asked, tuple(cut))
