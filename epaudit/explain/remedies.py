"""A remedy as a record, and as the code that an application needs."""

import json
from collections.abc import Iterator

from epaudit.core.configuration import DIMENSIONS, DISABLED, LEVEL, THREADS, Configuration
from epaudit.core.providers import Installation, provider_named
from epaudit.core.run import Run
from epaudit.frozen import replace
from epaudit.privacy import without_identity
from epaudit.records import Remedy
from epaudit.runtime.executor import Executor
from epaudit.runtime.settings import controlled_options
from epaudit.text import shape_text

_CHANGEABLE = ("environment", "precision", "environ", "keep", "widened", "shapes")


def combined(onto: Configuration, before: Configuration, after: Configuration) -> Configuration:
    """`onto`, changed as `before` was changed into `after`."""
    fields = {n: getattr(after, n) for n in _CHANGEABLE if getattr(after, n) != getattr(before, n)}
    options = {**onto.options, **dict(after.options.items() - before.options.items())}
    session = {**onto.session, **dict(after.session.items() - before.session.items())}
    if onto.keep and after.keep:
        fields["keep"] = tuple(dict.fromkeys([*onto.keep, *after.keep]))
    if both := dict.fromkeys([*onto.disabled, *after.disabled]):
        session[DISABLED] = ",".join(both)
    options, session = (
        {key: value for key, value in merged.items() if key in kept or key not in had}
        for merged, had, kept in (
            (options, before.options, after.options),
            (session, before.session, after.session),
        )
    )
    return replace(onto, options=options, session=session, **fields)


def remedy_of(run: Run) -> Remedy:
    """The settings of a run that was clean."""
    configuration = run.configuration
    return Remedy(
        target=without_identity(configuration.spec),
        session={key: without_identity(value) for key, value in configuration.session.items()},
        options={key: without_identity(value) for key, value in configuration.options.items()},
        binding=configuration.binding,
        concurrency=run.workload.concurrency,
        keep=configuration.keep,
        widened=configuration.widened,
        shapes=dict(configuration.shapes),
    )


def fix_code(executor: Executor, faulty: Run, clean: Run) -> str:
    """What to change in an application, to get from the one run to the other."""
    before, after = faulty.configuration, clean.configuration
    steps = [*_settings(before, after), *_models(before, after)]
    left_out = (before.options.keys() - after.options.keys()) | (
        before.session.keys() - after.session.keys()
    )
    had_tf32 = before.precision == "tf32" or "cuda.use_tf32" in left_out
    if had_tf32 and after.precision == "fp32":
        steps.append(tf32_switch(after, executor.installed(after)))
    elif before.precision != after.precision and after.keep is None:
        options = controlled_options(after, executor.installed(after))
        switch = f'providers=[("{after.provider}", {options!r})]'
        steps.append("run the fp32 model" if before.converts else switch)
    steps += [
        f"leave {key.partition('.')[2] if key in before.options else key} out"
        for key in sorted(left_out - {"cuda.use_tf32"})
    ]
    if before.environment != after.environment:
        ours, theirs = (executor.installed(each).runtime for each in (before, after))
        pin, same = f"{theirs.package}=={theirs.version}", ours.version == theirs.version
        label = without_identity(after.environment.label) or pin
        steps.append(
            f"use {label}" if same and ours.package == theirs.package else f"pip install {pin}"
        )
    if before.binding and not after.binding:
        steps.append("call session.run, without IO binding")
    if clean.workload.concurrency < faulty.workload.concurrency:
        steps.append("hold a lock around each call, or give each thread its own session")
    if before.cache and not steps:
        steps.append("empty the cache folder, or use one for each model and set of options")
    return "; ".join(steps)


def tf32_switch(configuration: Configuration, installed: Installation) -> str:
    """How to turn TF32 off for this provider and release."""
    if "use_tf32" not in controlled_options(configuration, installed):
        return "NVIDIA_TF32_OVERRIDE=0, set before the process starts"
    return (
        f'providers=[("{configuration.provider}", {{"use_tf32": "0"}})], or NVIDIA_TF32_OVERRIDE=0'
    )


def _settings(before: Configuration, after: Configuration) -> Iterator[str]:
    for name, value in sorted(after.options.items() - before.options.items()):
        owner, _, key = name.partition(".")
        yield f'providers=[("{provider_named(owner).name}", {json.dumps({key: value})})]'
    added = dict(after.session.items() - before.session.items())
    if DISABLED in added:
        yield f"ort.InferenceSession(..., disabled_optimizers={json.dumps(after.disabled)})"
    if THREADS in added:
        yield f"options.{THREADS} = {added[THREADS]}"
    if LEVEL in added:
        yield f"options.{LEVEL} = ort.GraphOptimizationLevel.{added[LEVEL]}"
    for item in filter(None, added.get(DIMENSIONS, "").split(",")):
        name, _, size = item.rpartition(":")
        yield f"options.add_free_dimension_override_by_name({json.dumps(name)}, {size})"


def _models(before: Configuration, after: Configuration) -> Iterator[str]:
    if after.keep is not None:
        then = "" if before.converts else ", and run that without the provider's fp16 option"
        yield f"epaudit.convert_to_fp16(model, 'fp16.onnx', keep={list(after.keep)}){then}"
    if after.widened:
        yield "epaudit.convert_to_fp32(model, 'fp32.onnx')"
    if after.shapes:
        fixed = ", ".join(
            f"{name!r} at {shape_text(shape)}" for name, shape in after.shapes.items()
        )
        yield f"fix {fixed}, as python -m onnxruntime.tools.make_dynamic_shape_fixed does"
