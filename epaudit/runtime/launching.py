"""How a worker is started; and those that start while the command line is still loading numpy."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from epaudit.core.configuration import Configuration
from epaudit.errors import EpauditError
from epaudit.runtime.environments import find_environment
from epaudit.runtime.process import Process
from epaudit.scratch import scratch_folder
from epaudit.worker.capture.imports import VARIABLE as CAPTURE

SCRIPTS = Path(__file__).parents[1] / "worker"
WORKER = SCRIPTS / "main.py"
_NOT_FOR_OUR_ENVIRONMENTS = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")

Invocation = tuple[Sequence[str], Mapping[str, str]]
_scratch: list[Path] = []
_held = ExitStack()
_early: list[tuple[Invocation, Process]] = []


def invocation(configuration: Configuration, script: Path, temporary: Path) -> Invocation:
    """The command and the variables that run a script in the configuration's environment."""
    environment = configuration.environment
    cleared = _NOT_FOR_OUR_ENVIRONMENTS if environment.built else ()
    merged = {**os.environ, **dict.fromkeys(cleared), **dict(environment.variables)}
    merged |= {**configuration.variables, "ORT_DISABLE_TELEMETRY": "1", "PYTHONSAFEPATH": None}
    merged[CAPTURE] = ""  # epaudit may itself run inside a capture
    merged |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
    merged.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads slow the start
    variables = {key: value for key, value in merged.items() if value is not None}
    # The worker ignores this word. It makes the reference take the one that was started first.
    role = ["reference"] * (script == WORKER and configuration.is_reference)
    return [str(environment.python), str(script), *role], variables


@contextmanager
def early_workers() -> Iterator[Callable[[str, bool], None]]:
    """Gives what starts one. The next workspace takes them over."""
    try:
        yield _start_early
    finally:
        end_early_processes()
        _scratch.clear()
        _held.close()


def _start_early(env: str, is_reference: bool) -> None:
    with suppress(EpauditError, OSError):  # the audit will say what is wrong
        if not env or (Path(env).exists() and ".whl" not in env):  # it needs no installing
            _scratch[:] = _scratch or [_held.enter_context(scratch_folder())]
            whose = Configuration(Path(), find_environment(env), is_reference=is_reference)
            how = invocation(whose, WORKER, folder := _scratch[0])
            _early.append((how, Process(*how, folder / f"early{len(_early)}.log", True)))


def new_scratch(stack: ExitStack) -> Path:
    """That of the early workers, the first time."""
    return _scratch.pop() if _scratch else stack.enter_context(scratch_folder())


def early_process(how: Invocation) -> Process | None:
    """One that was started in just this way."""
    number = next((n for n, (its, _) in enumerate(_early) if its == how), None)
    return None if number is None else _early.pop(number)[1]


def end_early_processes() -> None:
    """Those that nothing has taken."""
    while _early:
        _early.pop()[1].kill()
