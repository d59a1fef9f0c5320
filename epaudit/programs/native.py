"""Builds the library that captures programs on the C API. It is cached, so that happens once."""

import hashlib
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from epaudit.backends.worker.capture import opening
from epaudit.base import EpauditError, progress
from epaudit.base.files import cache_folder, replacing
from epaudit.programs.doubts import BY_HAND

SOURCES = Path(opening.__file__).with_name("native")

_VARIABLES = opening.VARIABLES.pattern.replace(r"\w", "[A-Za-z0-9_]")
# The library's dlsym relies on -O2 for its tail call.
_FLAGS = ("-O2", "-shared", "-fPIC", "-fvisibility=hidden", f'-DVARIABLES="{_VARIABLES}"')
_MACHINES = ("x86_64", "aarch64")
_INSTALL = "install a C compiler (`apt install gcc libc6-dev`, or `dnf install gcc`), or set CC"


def native_library(flags: Sequence[str] = ()) -> Path:
    """Raises with what to do instead, as the end of a sentence."""
    libc = platform.libc_ver()
    if libc[0] != "glibc" or platform.machine() not in _MACHINES:
        raise EpauditError(
            f"other languages are only captured on 64-bit Linux with glibc. Here, {BY_HAND}"
        )
    files = sorted(SOURCES.glob("*.[ch]"))
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *flags]
    key = repr([_FLAGS, flags, libc, platform.machine(), [file.read_bytes() for file in files]])
    library = cache_folder() / "capture" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if re.search(r"[\s:]", str(library)):  # LD_PRELOAD is split at those
        raise EpauditError(
            "the capture of other languages cannot be loaded from a path with a space or a colon; "
            "set EPAUDIT_CACHE_DIR to a folder without"
        )
    if not library.exists():
        _build([*command, *(str(file) for file in files if file.suffix == ".c")], library)
    return library


def _build(command: list[str], library: Path) -> None:
    progress.count("building the capture of other languages", 0, None)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EpauditError(
            f"the capture of other languages cannot be cached ({error.strerror}); set "
            "EPAUDIT_CACHE_DIR to a folder with room"
        ) from error
    with replacing(library) as unfinished:
        whole = [*command, "-o", str(unfinished), "-pthread", "-ldl"]
        try:
            subprocess.run(whole, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", b"").decode(errors="replace").splitlines()
            why = next((line for line in said if "error" in line), f"{command[0]} does not run")
            raise EpauditError(
                f"the capture of other languages cannot be built ({why[-160:]}); {_INSTALL}"
            ) from error
