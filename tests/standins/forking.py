"""Starts the workers of a test by forking a process that has numpy and onnxruntime loaded.

Those imports would take half of the suite's time. Each worker is still a new process, with its own
variables, pipes and exit code. Other environments, and all that `cli` starts, are not forked.
"""

import multiprocessing
import os
import runpy
import site
import subprocess
import sys
import sysconfig
import threading
from multiprocessing.connection import wait
from multiprocessing.reduction import DupFd
from pathlib import Path
from types import SimpleNamespace

LOADED = ["onnxruntime", "onnx.reference.ops", "epaudit.backends.values", "runpy", "pkgutil"]
TURN = threading.Lock()  # an exit code can be read only once, and each start looks at them all


def popen(command, **how):
    is_ours = command[0] == sys.executable or (_home(command) / "standin.json").exists()
    forks = is_ours and how["stdout"] == subprocess.PIPE
    return Forked(command, how["env"], how["stderr"]) if forks else subprocess.Popen(command, **how)


SUBPROCESS = SimpleNamespace(**vars(subprocess) | {"Popen": popen})


class Forked:
    def __init__(self, command, variables, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(LOADED)
        (requests, stdin), (stdout, replies) = os.pipe(), os.pipe()
        streams = [Inherited(each) for each in (requests, replies, log.fileno())]
        self.process = context.Process(target=_become, args=(command, variables, streams))
        with TURN:
            self.process.start()
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.pid, self.kill = self.process.pid, self.process.kill

    def poll(self):
        with TURN:
            return self.process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if not wait([self.process.sentinel], timeout):
            raise subprocess.TimeoutExpired("worker", timeout)
        return self.returncode


class Inherited(int):
    """A file descriptor, which the child gets a copy of."""

    def __reduce__(self):
        return DupFd(int(self)).detach, ()


def _home(command):
    return Path(command[0]).parents[1]


def _become(command, variables, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = os.fdopen(0)
    os.environ.clear()
    os.environ.update(variables)
    if command[0] != sys.executable:
        sys.prefix = str(_home(command))
        site.addsitedir(sysconfig.get_path("purelib", "venv", {"base": sys.prefix}))
    if "-m" in command:
        runpy.run_module(command[-1], run_name="__main__")
    else:
        sys.path.insert(0, str(Path(command[1]).parent))
        runpy.run_path(command[1], run_name="__main__")
