"""The one way in for what a baseline or a saved audit asks for. Anyone may have written those.

A baseline by itself gets only what `backends/allowed.py` lists, and the user must name whatever
else it needs. A saved audit is only ever shown.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from epaudit.backends import allowed
from epaudit.backends.planning import BACKENDS, name_of_provider, parse_target, spelt, target_named
from epaudit.backends.tensorrt.backend import NATIVE
from epaudit.backends.tensorrt.files import NAME as ENGINE
from epaudit.base import EpauditError, hub, listed, replace
from epaudit.base.privacy import HIDDEN, without_values
from epaudit.options import Options
from epaudit.records import Audit
from epaudit.workflows.upgrade.baseline import Baseline


def admitted(baseline: Baseline, given: Options) -> Options:
    """The options of a verification: the user's own, over those of the baseline."""
    engines = [label for label, spec in baseline.targets.items() if is_engine(spec)]
    targets = given.targets or [spec for spec in baseline.targets.values() if not is_engine(spec)]
    if engines and not (given.engine or given.targets):
        raise EpauditError(
            f"the baseline was recorded on {listed(engines)}, and loading an engine can run code "
            "in it, so epaudit does not do that on a file's word. Give each as --engine FILE"
        )
    reference = given.reference or baseline.reference
    if not (targets or given.engine):
        raise EpauditError("the baseline has no target; give one with -t")
    names = (parse_target(spec).provider for spec in (*targets, reference))
    known = [name for name in names if any(backend.name_of(name) for backend in BACKENDS)]
    known += NATIVE.names() * bool(given.engine)
    options = {
        k: v for n in known for k, v in target_named(n, baseline.provider_options).options.items()
    }
    session = {
        key: value
        for key, value in baseline.session.items()
        if value != HIDDEN and not allowed.is_foreign(key)
    }
    theirs = spelt(given.options)
    flags = [
        *[("-t", spec) for spec in targets]
        * (not given.targets and not all(map(_is_open, targets))),
        *[("--reference", reference)] * (not given.reference and not _is_open(reference)),
        *(
            ("-O", f"{key}={value}")
            for key, value in options.items()
            if key not in theirs and not allowed.allows_option(key, value)
        ),
        *(
            ("-S", f"{key}={value}")
            for key, value in session.items()
            if key not in given.session and not allowed.allows_session(key, value)
        ),
    ]
    if flags:
        words = shlex.join(word for flag in flags for word in flag)
        raise EpauditError(
            "the baseline asks for what could run a program, load a library or write a file, and "
            "epaudit does not do that on a file's word. If you trust it, add this, or values of "
            f"your own: {words if words.isprintable() else ascii(words)}"
        )
    return replace(
        given,
        targets=targets,
        reference=reference,
        options=options | theirs,
        session={**session, **given.session},
        binding=baseline.binding if given.binding is None else given.binding,
        deep=baseline.deep and not given.quick if given.deep is None else given.deep,
        concurrency=given.concurrency or baseline.concurrency,
        atol={**baseline.atol, **given.atol},
        rtol={**baseline.rtol, **given.rtol},
        seed=baseline.seed,
        known=baseline.known if given.known is None else given.known,
        max_slowdown=given.max_slowdown or baseline.max_slowdown,
    )


def is_engine(spec: str) -> bool:
    """Of a target in a baseline."""
    return parse_target(spec).provider == ENGINE


def shown(audit: Audit) -> Audit:
    """A saved audit, without the private settings that an earlier release left in it."""
    return without_values(audit, allowed.is_foreign)


def environments(recorded: Iterable[str], given: Options) -> list[str]:
    """Of the ENVs in a baseline, those that may be started or installed."""
    named = (given.env or "", *(spec.partition("@")[2] for spec in given.targets))
    own = {os.path.expanduser(env) for env in named}  # noqa: PTH111
    if given.recorded_env:
        return [given.recorded_env]
    return [e for e in dict.fromkeys(recorded) if _is_release(e) or os.path.expanduser(e) in own]  # noqa: PTH111


def _is_release(env: str) -> bool:
    """Whether an ENV only pins the runtime's own packages. A folder of that name would be run."""
    return all(map(allowed.allows_requirement, env.split())) and not os.path.lexists(env)


def places(path: Path, recorded: tuple[str, ...], name: str) -> Iterator[Path]:
    """Where the model of the baseline at `path` may be read: on this machine, with no download."""
    for place in (*recorded, Path(name).name):
        if hub.is_address(place):
            yield from filter(None, [hub.cached(place)])
        elif place.isprintable() and not re.match(r"[/\\]{2}|~[^/\\]", place):  # another host
            yield path.parent / Path(place).expanduser()


def _is_open(text: str) -> bool:
    spec = parse_target(text)
    is_listed = name_of_provider(spec.provider) in (n for b in BACKENDS for n in b.names())
    is_named = is_listed or re.fullmatch(r"\w+ExecutionProvider", spec.provider)
    return bool(is_named) and _is_release(spec.env)
