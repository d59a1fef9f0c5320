"""What is audited, before there is a case: a model or an export, its original, and the targets."""

import itertools
from pathlib import Path
from typing import cast

from msgspec import Struct

from epaudit.backends import Network, Run, Runner, Target, Workload
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.backends.source.backend import plan_source
from epaudit.backends.spec.backend import MENDED
from epaudit.base import EpauditError, listed, replace
from epaudit.generation.downloads import fetched
from epaudit.generation.export import Export, open_model
from epaudit.generation.greedy import generated
from epaudit.generation.loop import Loop
from epaudit.generation.prompts import plan_prompts, with_another
from epaudit.generation.script import Script, Writer
from epaudit.generation.vocabulary import Vocabulary
from epaudit.generation.whole import frozen_switch, whole_sequence
from epaudit.generation.wiring import Wiring
from epaudit.judge import Case
from epaudit.judge.bounded import bounded_case
from epaudit.judge.limits import Limits
from epaudit.judge.sources import exported_case, source_case
from epaudit.judge.suspects import flaws_in, suspects_of
from epaudit.model import graph
from epaudit.model.adapting import adapted, check_signatures, narrowed_to
from epaudit.model.load import Model
from epaudit.model.randomness import training_nodes
from epaudit.options import Options, spellings
from epaudit.workflows.audit import Audited, audit, waves
from epaudit.workflows.external import external_runs

_FOR_ONE_GRAPH = (
    *("shapes", "dims", "ranges", "samples", "variation", "save_inputs", "outputs"),
    *("concurrency", "engine_cache", "labels", "max_drop", "text_column", "tokenizer", "batch"),
)


class Subject(Struct, frozen=True):
    """`model` gives the right answers, and the targets run it, or else its `copy`."""

    model: Network
    copy: Network | None
    targets: tuple[Target, ...]
    warnings: tuple[str, ...] = ()

    @property
    def tested(self) -> Network:
        return self.copy or self.model


def compared(runner: Runner, model: Model, options: Options) -> Audited:
    """The audit of `compare`, on given and generated samples."""
    exported_from = plan_source(options)
    subject = plan_subject(runner, model, open_original(model, options.against), options)
    if not exported_from:
        return audit(runner, sampled(runner, subject, options), subject.targets, options)
    if isinstance(model, Export):
        whole = whole_sequence(subject.model, Wiring(model))
        plain = replace(options, inputs=(), prompt=(), tokens=None)  # those are the loop's
        source = source_case(runner, whole, exported_from, (), plain)
        case = sampled(runner, subject, options)
    else:
        source = source_case(runner, subject.model, exported_from, subject.targets, options)
        own = exported_case(runner, source, subject.targets, options)
        case = _with_given(runner, subject, own, options) if own else source
    return audit(runner, case, subject.targets, options, source=source)


def open_original(model: Model, against: Path | None) -> Model | None:
    """It is laid out as its copy is."""
    if not against:
        return None
    is_export = isinstance(model, Export)
    is_split = isinstance(model, Export) and "first" in model.parts
    original = open_model(fetched(against, is_export), is_export, is_split)
    if isinstance(original, Export) and not is_export:
        raise EpauditError(
            f"{original.path} is a folder and {model.path.name} one graph; give two of a kind"
        )
    return original


def plan_subject(runner: Runner, model: Model, original: Model | None, options: Options) -> Subject:
    """The first targets begin to build, since the case will take the reference a while."""
    if isinstance(model, Export):
        _check_loop(model, original, options)
    right, copy, warnings = _networks(runner, model, original, options)
    targets = plan_targets(runner, copy or right, options)
    if isinstance(model, Export):  # on NVIDIA's providers, IO binding keeps the cache on the device
        if any(target.traits.replays for target in targets):
            raise EpauditError("a CUDA graph needs a cache of fixed size; leave the option out")
        targets = [replace(t, binding=t.binding or t.traits.gpu == "nvidia") for t in targets]
    for target in {(each.backend, each.environment): each for each in targets}.values():
        warnings += target.backend.vetted(runner, target)
    if model.proto and (training := training_nodes(model.proto)):
        warnings.append(
            f"the graph was exported in training mode ({listed(map(graph.label, training))}); call "
            "eval() on the model, and export it again"
        )
    warnings += frozen_switch(model) if isinstance(model, Export) and not options.source else []
    for target in waves(targets)[0][: runner.abreast(right)]:
        runner.build_ahead(target)
    if not options.quick:
        runner.evaluator()
    runner.start(lambda: model.info)  # and its hash takes a while too
    return Subject(right, copy, tuple(targets), tuple(dict.fromkeys(warnings)))


def sampled(runner: Runner, subject: Subject, options: Options, one_more: bool = False) -> Case:
    """Its samples with the reference's answers. For an export, the reference generates, from the
    prompts and perhaps `one_more`, and every target is fed its tokens.
    """
    if not isinstance(subject.model.source, Export):
        case = bounded_case(runner, subject.model, subject.targets, options)
        return _with_given(runner, subject, case, options)
    writer = writer_of(runner, subject)
    prompts = plan_prompts(writer.wiring, writer.vocabulary, options)
    loop = Loop(runner, subject.model, writer.wiring)
    script, answers = generated(loop, writer, with_another(prompts) if one_more else prompts)
    return scripted(subject, script, answers, options)


def _with_given(runner: Runner, subject: Subject, case: Case, options: Options) -> Case:
    """With the warnings about the user's inputs, and with the user's outputs."""
    case = completed(subject, case)
    flaws = flaws_in(suspects_of(runner, case, pictures=False))
    case = replace(case, warnings=(*case.warnings, *flaws))
    return replace(case, given=external_runs(runner, case, options))


def writer_of(runner: Runner, subject: Subject) -> Writer:
    """For an export. A copy that pads on the other side than its original gets no batch."""
    wiring, own = (Wiring(cast(Export, each.source)) for each in (subject.model, subject.tested))
    pads = wiring.pads * (not subject.copy or (own.pads == wiring.pads and own.takes_batches))
    return Writer(runner.store, wiring, Vocabulary(wiring.export), pads)


def scripted(subject: Subject, script: Script, answers: Run, options: Options) -> Case:
    """The case of a generation. `answers` has the logits for each of the script's calls."""
    (limits := Limits(options.atol, options.rtol, logits=True)).check([script.wiring.logits])
    case = Case(subject.model, Workload(script.calls), answers, limits, script=script)
    case = replace(case, labels=script.labels, generated=script.prompts.built_in)
    return completed(subject, replace(case, warnings=script.prompts.warnings))


def completed(subject: Subject, case: Case) -> Case:
    """The reference's case, for the graph that is tested."""
    is_bound = any(target.binding for target in subject.targets)
    for slot in (*case.answers.takes, *case.answers.gives) if is_bound else ():
        if not slot.is_bindable:
            what = slot.dtype if slot.kind == "tensor" else f"a {slot.kind}"
            raise EpauditError(
                f"{slot.name!r} is {what}, which cannot be bound to a buffer; leave out "
                "--binding and CUDA graphs"
            )
    case = replace(case, warnings=(*case.warnings, *subject.warnings))
    if (copy := subject.copy) and case.model.answerer.backend is MENDED:
        copy = copy.answered_by(case.model.answerer)
    return case.with_copy(copy) if copy else case


def _networks(
    runner: Runner, model: Model, original: Model | None, options: Options
) -> tuple[Network, Network | None, list[str]]:
    """A copy takes the names and types of its original."""
    if isinstance(model, Export):
        theirs = original.parts if isinstance(original, Export) else {}
        parts = {
            n: _networks(runner, part, theirs.get(n), options) for n, part in model.parts.items()
        }
        rights, copies, warnings = zip(*parts.values(), strict=True)
        right = _chained(original or model, dict(zip(parts, rights, strict=True)))
        copy = _chained(model, dict(zip(parts, copies, strict=True))) if original else None
        return right, copy, [*itertools.chain(*warnings)]
    tested = plan_network(runner, model, options)
    if not original:
        return tested, None, []
    unchecked = list(check_signatures(model, original))
    right = plan_network(runner, original, options)
    right = right.of(narrowed_to(right.graph, tested.graph))
    return right, tested.of(adapted(tested.graph, right.graph)), unchecked


def _chained(export: Model, parts: dict[str, Network]) -> Network:
    decoder = parts.pop("decoder")
    return Network(export, decoder.proto, decoder.answerer, before=parts)


def _check_loop(model: Export, original: Model | None, options: Options) -> None:
    for name in _FOR_ONE_GRAPH:
        value = getattr(options, name)
        if value in (None, (), {}) or (name in ("samples", "concurrency") and value == 1):
            continue
        flag = spellings(Options, "compare")[name].flag.split()[0]
        raise EpauditError(
            f"{flag} is for one graph, and {model.path.name} is run as a loop; leave it out, or "
            "give one of the .onnx files"
        )
    if isinstance(original, Export) and original.parts.keys() != model.parts.keys():
        ours, theirs = (", ".join(each.info.graphs) for each in (model, original))
        raise EpauditError(f"the copy has {ours}, and the original {theirs}; export both alike")
