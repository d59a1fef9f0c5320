"""Finds the environment that a baseline was recorded in, or installs its release again."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from epaudit.audit.targets import environment_of
from epaudit.core.configuration import OWN, Configuration, Environment
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.options import Options
from epaudit.runtime.executor import Executor

_PIN = re.compile(
    r"(onnxruntime(-gpu|-openvino|-directml|-qnn|-ep-(webgpu|openvino|nv-tensorrt-rtx-cu\d+))?"
    r"|numpy|openvino|tensorrt(-cu\d+)?(-libs)?)(\[[\w,]+\])?([<>=!~][<>=!~\w.,*]+)?"
)


def is_plain(env: str) -> bool:
    """An interpreter that is here already, or pins of the runtime's own packages."""
    path = Path(env).expanduser()
    is_path = "/" in env or "\\" in env or path.is_dir()
    if is_path and "@" not in env and ".whl" not in env:
        return not path.is_file() or path.name.startswith("python")
    return all(_PIN.fullmatch(item) for item in env.split())


def environment_with(
    executor: Executor, options: Options, candidates: Iterable[str], packages: dict[str, str]
) -> Environment | None:
    """The first that has these versions. An empty candidate is epaudit's own environment."""
    for env in filter(is_plain, dict.fromkeys(candidates)):
        with suppress(EpauditError):
            environment = environment_of(executor, replace(options, env=None), env) if env else OWN
            runtime = executor.installed(Configuration(Path(), environment)).runtime
            has = {**runtime.packages, runtime.package: runtime.version, "": runtime.version}
            if packages.items() <= has.items():
                return environment
    return None
