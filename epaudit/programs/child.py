"""Runs the program with our own streams, and hands on the signals that only we were sent."""

import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from epaudit.base import EpauditError

_HANDED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_STOPS = (signal.SIGINT, signal.SIGTERM)
_CTRL_C_ON_WINDOWS = 0xC000013A


def run_program(command: Sequence[str], variables: Mapping[str, str]) -> tuple[int, bool]:
    """Its exit status, and whether that is only because it was told to stop."""
    if not command:
        raise EpauditError("there is no command; write epaudit run -- python app.py")
    heard: list[int] = []
    with _hearing(heard), _Witness() as witness:
        try:
            program = [shutil.which(command[0]) or command[0], *command[1:]]
            child = subprocess.Popen(program, env=variables, close_fds=False)
        except OSError as error:
            is_script = command[0].endswith(".py") and Path(command[0]).exists()
            fix = f"write -- python {command[0]}" if is_script else "check the command"
            raise EpauditError(f"cannot start {command[0]}: {error.strerror}; {fix}") from error
        handed = 0
        while child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            for number in heard[handed:]:
                handed += 1
                if not witness.got_it_too():
                    child.send_signal(number)
    status = child.returncode
    by_shell = any(status == 128 + number for number in _STOPS if number in heard)
    return status, -status in _STOPS or by_shell or status == _CTRL_C_ON_WINDOWS


@contextmanager
def _hearing(heard: list[int]) -> Iterator[None]:
    """Signals go into the list. One that is ignored stays so, for the program too."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (getattr(signal, name) for name in _HANDED_ON if is_main and hasattr(signal, name))
    before = {
        number: signal.signal(number, lambda number, _: heard.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Witness:
    """An idle process in our group. If a signal ends it, the program has had that signal already.

    A terminal sends Ctrl-C to the whole group, and a second would cut a server's shutdown short.
    """

    def __enter__(self) -> "_Witness":
        cat = shutil.which("cat", path=os.defpath) if os.name == "posix" else None
        self._process = subprocess.Popen([cat], stdin=subprocess.PIPE) if cat else None
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.communicate()

    def got_it_too(self) -> bool:
        if self._process is None:
            return os.name != "posix"  # Windows sends only to a whole console
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            return False
        self.__exit__()
        self.__enter__()
        return True


def status_text(status: int) -> str:
    name = next((known.name for known in signal.Signals if known == -status), None)
    return f"was ended by {name}" if name else f"exited with status {status}"


def is_crash(status: int) -> bool:
    """Whether native code ended it."""
    names = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGBUS")
    is_exception = status >= 0xC0000000 and status != _CTRL_C_ON_WINDOWS
    return is_exception or -status in [getattr(signal, name, None) for name in names]
