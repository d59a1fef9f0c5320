"""The environment in which a session is replayed: the program's own, or one with its release."""

import os
import sys
from pathlib import Path

from epaudit.backends import Runner, Target
from epaudit.backends.environments import find_environment
from epaudit.backends.ort.backend import ORT
from epaudit.backends.ort.providers import CPU, offered_providers, provider_named
from epaudit.backends.ort.settings import installed
from epaudit.backends.target import OWN, Environment
from epaudit.backends.worker.capture.opening import VARIABLES
from epaudit.base import EpauditError, replace
from epaudit.programs.captured import Opening


def environment_of(runner: Runner, opening: Opening) -> tuple[Environment, list[str]]:
    """With the variables in which the program's process differed from this one; and warnings."""
    ours = (name for name in os.environ if VARIABLES.fullmatch(name))
    theirs: dict[str, str | None] = {**dict.fromkeys(ours), **opening.variables}
    if opening.python and Path(opening.python).exists():
        label = "" if opening.python == sys.executable else opening.python
        found, warnings = Environment(label, Path(opening.python)), list[str]()
        if opening.paths:
            search = [*opening.paths, os.environ.get("PYTHONPATH", "")]
            theirs["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    elif opening.engine:
        found, warnings = OWN, []
    else:  # it has no Python, or one that was made for that run alone
        found, warnings = _with_its_release(runner, opening)
    differing = {name: value for name, value in theirs.items() if os.environ.get(name) != value}
    differing.pop("ORT_DISABLE_TELEMETRY", None)
    label = found.label or (str(found.python) if differing else "")
    return replace(found, label=label, variables=tuple(differing.items())), warnings


def _with_its_release(runner: Runner, opening: Opening) -> tuple[Environment, list[str]]:
    providers = [provider_named(name) for name in opening.ran or (CPU.name,)]
    own = installed(runner, Target(ORT, CPU.name, is_reference=True))
    offered = offered_providers(own)
    if own.runtime.version == opening.version and all(each in offered for each in providers):
        return OWN, []
    packages = [each.package.partition("[")[0] for each in providers if each.package]
    plugins = [name for name in packages if name.startswith("onnxruntime-ep-")]
    builds = (name for name in packages if name not in plugins)
    package = opening.package or next(builds, "onnxruntime")
    release = " ".join([f"{package}=={opening.version}", *plugins])
    try:
        return find_environment(release, {n for each in providers for n in each.libraries}), []
    except EpauditError:
        return OWN, [
            f"the program ran ONNX Runtime {opening.version}, and {release} cannot be installed. "
            f"Its outputs were judged, but the replay ran on {own.runtime.version}"
        ]
