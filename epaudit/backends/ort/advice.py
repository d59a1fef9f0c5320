"""A remedy as the code that an application needs."""

import json
from collections.abc import Iterator

from epaudit.backends.advice import model_changes
from epaudit.backends.ort.providers import provider_named
from epaudit.backends.ort.settings import (
    DIMENSIONS,
    DISABLED,
    LEVEL,
    THREADS,
    controlled_options,
    disabled_in,
    installed,
    tf32_off,
)
from epaudit.backends.run import Run
from epaudit.backends.runner import Runner
from epaudit.backends.target import TF32, Target
from epaudit.base.privacy import without_identity


def advice(runner: Runner, faulty: Run, clean: Run) -> str:
    before, after = faulty.target, clean.target
    steps = [
        *_settings(before, after),
        *model_changes(before, after, "without the provider's fp16 option"),
    ]
    left_out = (before.options.keys() - after.options.keys()) | (
        before.session.keys() - after.session.keys()
    )
    had_tf32 = before.precision == "tf32" or "cuda.use_tf32" in left_out
    if had_tf32 and after.precision == "fp32":
        switch = f'providers=[("{after.provider}", {{"use_tf32": "0"}})], or {TF32}=0'
        variable = f"{TF32}=0, set before the process starts"
        steps.append(switch if tf32_off(runner, after) else variable)
    elif before.precision != after.precision and after.keep is None:
        options = controlled_options(after, installed(runner, after))
        switch = f'providers=[("{after.provider}", {options!r})]'
        steps.append("run the fp32 model" if before.converts else switch)
    steps += [
        f"leave {key.partition('.')[2] if key in before.options else key} out"
        for key in sorted(left_out - {"cuda.use_tf32"})
    ]
    if before.environment != after.environment:
        ours, theirs = map(runner.runtime, (before, after))
        pin, same = f"{theirs.package}=={theirs.version}", ours.version == theirs.version
        label = without_identity(after.environment.label) or pin
        steps.append(
            f"use {label}" if same and ours.package == theirs.package else f"pip install {pin}"
        )
    if after.retimes and not before.retimes:
        steps.append("build again without the timing cache, and keep the engine that passes")
    if before.binding and not after.binding:
        steps.append("call session.run, without IO binding")
    if clean.workload.concurrency < faulty.workload.concurrency:
        steps.append("hold a lock around each call, or give each thread its own session")
    if before.cache and not steps:
        steps.append("empty the cache folder, or use one for each model and set of options")
    return "; ".join(steps)


def _settings(before: Target, after: Target) -> Iterator[str]:
    for name, value in sorted(after.options.items() - before.options.items()):
        owner, _, key = name.partition(".")
        yield f'providers=[("{provider_named(owner).name}", {json.dumps({key: value})})]'
    added = dict(after.session.items() - before.session.items())
    if DISABLED in added:
        names = json.dumps(disabled_in(after.session))
        yield f"ort.InferenceSession(..., disabled_optimizers={names})"
    if THREADS in added:
        yield f"options.{THREADS} = {added[THREADS]}"
    if LEVEL in added:
        yield f"options.{LEVEL} = ort.GraphOptimizationLevel.{added[LEVEL]}"
    for item in filter(None, added.get(DIMENSIONS, "").split(",")):
        name, _, size = item.rpartition(":")
        yield f"options.add_free_dimension_override_by_name({json.dumps(name)}, {size})"
