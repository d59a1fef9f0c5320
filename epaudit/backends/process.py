"""One child process that answers requests, and what it means when it stops answering."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from epaudit.backends import logs
from epaudit.backends.run import Failure, RunFailed, Stage
from epaudit.backends.windows import end_descendants, end_with_us
from epaudit.backends.worker import serving
from epaudit.records import Symptom

_LOG_BYTES = 16 << 20
_WINDOWS_STATUS = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000409: "an abort",
    0xC0000094: "a division by zero",
    0xC000001D: "an illegal instruction",
}


class Process:
    """A child in a process group of its own. All but its `answers` is written to `log`."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path, answers: bool
    ) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._log_start = 0
        with log.open("ab") as file:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if answers else file,
                stderr=file,
                env=variables,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        end_with_us(self._child.pid)
        if answers:
            threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: Mapping[str, Any], timeout: float, stage: Stage) -> Any:
        """The result of one request. Raises RunFailed if it raises, dies or takes too long."""
        assert self._child.stdin
        with self._lock:
            with suppress(OSError, ValueError):  # it has died, as the missing reply will show
                self._child.stdin.write(json.dumps(request, default=str).encode() + b"\n")
                self._child.stdin.flush()
            reply = json.loads(self._wait(timeout, stage))
        if "result" in reply:
            return reply["result"]
        if reply["disk"]:
            raise OSError(serving.DISK_FULL[0], os.strerror(serving.DISK_FULL[0]))
        stage = "start" if reply["kind"] == "NotRunning" else stage
        raise self._failed("error", stage, logs.gist(reply["error"]), reply["kind"])

    def exit_code(self, timeout: float) -> int | None:
        """Wait for a process that answers nothing to end. None if it had to be killed."""
        try:
            return self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.kill()

    def log(self) -> str:
        """What it has written since `mark_log`."""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_BYTES))
            return file.read().decode(errors="replace")

    def mark_log(self) -> None:
        self._log_start = self._log.stat().st_size

    def kill(self, wait: bool = True) -> None:
        if self.alive:
            if sys.platform == "win32":
                end_descendants(self._child.pid)
            else:
                with suppress(OSError):
                    os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
        if wait:
            self._child.wait()
        with suppress(OSError):
            assert self._child.stdin
            self._child.stdin.close()

    def _listen(self) -> None:
        assert self._child.stdout
        marker = serving.MARKER.encode()
        with self._child.stdout as lines:
            for line in lines:
                if line.startswith(marker) and line.endswith(b"\n"):
                    self._replies.put(line.removeprefix(marker))
        self._replies.put(None)

    def _wait(self, timeout: float, stage: Stage) -> bytes:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = self._replies.get(timeout=min(left, 0.25))  # so that Windows sees Ctrl-C
            except queue.Empty:
                if self.alive:
                    continue
                reply = None
            if reply is not None:
                return reply
            self.exit_code(5)
            raise self._failed("crash", stage, _ending(self._child.returncode))
        self.kill()
        raise self._failed("hang", stage, f"hung: no answer in {timeout:g} s")

    def _failed(self, symptom: Symptom, stage: Stage, message: str, kind: str = "") -> RunFailed:
        return RunFailed(Failure(symptom, stage, message, logs.tail(self.log()), kind))


def _ending(code: int) -> str:
    if code in _WINDOWS_STATUS:
        return f"crashed with {_WINDOWS_STATUS[code]} (0x{code:X})"
    if code == 3 and sys.platform == "win32":
        return "crashed with an abort"
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL, as happens when memory runs out"
    return f"crashed with {name}"
