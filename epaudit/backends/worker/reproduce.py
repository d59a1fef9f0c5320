"""Shows a fault. Needs only numpy and the runtime that has it; case.json holds the settings.

Exit code 1: the fault shows. 0: it is gone. 2: nothing is shown, since the run could not be made.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
GONE, SHOWS = 40, 41  # the child's exit codes, which no accident gives
CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL, -7}  # 7 is SIGBUS
WORST, STACK_FRAMES = 5, 24
GENERATED = "(code in no library: a kernel that was generated at run time, whose callers are lost)"


def is_wrong(name: str, got: Any, expected: Any, limit: dict[str, Any], quiet: bool) -> bool:
    """Compares one output, and prints its figures; with `quiet`, only if it is wrong."""
    import numpy as np

    if got.shape != expected.shape or got.dtype != expected.dtype:
        print(f"{name}: got {got.dtype} {got.shape}, expected {expected.dtype} {expected.shape}")
        return True
    if "at" in limit:  # one value that is wrong for its own size
        value, right = got[tuple(limit["at"])], expected[tuple(limit["at"])]
        print(f"{name}{limit['at']}: got {value}, expected {right} (limit {limit['max']:.3g})")
        return not (abs(value - right) <= limit["max"] if got.dtype.kind == "f" else value == right)
    differs = (got != expected) & ((got == got) | (expected == expected))
    if got.dtype.kind != "f":
        error, wrong = np.ones(differs.sum()), differs.sum() > limit["l2"] ** 2
        figures = f"{differs.sum()} of {got.size} values differ"
    else:
        error = np.abs(got[differs].astype(float) - expected[differs])
        largest, norm = error.max(initial=0), np.linalg.norm(error)
        size = np.linalg.norm(expected[np.isfinite(expected)].astype(float)) or 1
        wrong = not (largest <= limit["max"] and norm <= limit["l2"])
        figures = (
            f"largest error {largest:.3g} (limit {limit['max']:.3g}), "
            f"relative L2 error {norm / size:.1e} (limit {limit['l2'] / size:.1e})"
        )
    if wrong or not quiet:
        print(f"{name}: {figures}")
    worst = np.argsort(-np.nan_to_num(error, nan=np.inf), kind="stable")[: WORST * bool(wrong)]
    for at in map(tuple, np.argwhere(differs)[worst].tolist()):
        print(f"  at {list(at)}: expected {expected[at]!s}, got {got[at]!s}")
    return bool(wrong)


def load(file: str) -> dict[str, Any]:
    import numpy as np

    with np.load(HERE / file) as arrays:
        return {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in arrays.items()}


def session_class(case: dict[str, Any]) -> Any:
    """Of ONNX Runtime, or of TensorRT's own API."""
    sys.path.insert(0, str(HERE))
    if case.get("runtime") == "tensorrt":
        trt = importlib.import_module("trt_library").trt
        print(trt.__name__, trt.__version__, flush=True)
        return importlib.import_module("trt_session").Session
    import onnxruntime as ort

    print("onnxruntime", ort.__version__, flush=True)
    if (
        not case["plugin"]
        and (name := case["providers"][0][0]) not in ort.get_available_providers()
    ):
        raise RuntimeError(f"{name} is not in this build")
    importlib.import_module("libraries").preload(ort, case["libraries"])
    return importlib.import_module("session").Session


def shows(case: dict[str, Any]) -> bool:
    """Makes the calls. An exception other than the recorded one is passed on."""
    session_of = session_class(case)
    feeds, expected = {file: load(file) for file in set(case["calls"])}, load("expected.npz")
    (model := HERE / case["model"]).stat()
    os.chdir(HERE)  # a timing cache or an engine, if there is one, is named from here
    if "--stack" in sys.argv:
        importlib.import_module("stack").print_on_crash()
    try:
        session = session_of(str(model), case)
        for start in range(0, len(case["calls"]), case["concurrency"]):
            files = case["calls"][start : start + case["concurrency"]]
            # Copies, which are freed after the call, as an application's inputs often are.
            results = session.call([{n: a.copy() for n, a in feeds[f].items()} for f in files])
            for file, (got, _) in zip(files, results):
                limits = case["limits"].items() if file == "inputs.npz" else ()
                quiet = start + case["concurrency"] < len(case["calls"])
                if sum(is_wrong(n, got[n], expected[n], limit, quiet) for n, limit in limits):
                    return True
    except Exception as error:
        if case["raises"] is None or not all(word in str(error) for word in case["raises"]):
            raise
        print(error)
        return True
    return False


def print_stack(command: list[str], variables: dict[str, str], timeout: float) -> None:
    """Crashes once more, with a handler. Libraries are named without their folders."""
    try:
        text = subprocess.run(command, env=variables, timeout=timeout, capture_output=True).stdout
    except subprocess.TimeoutExpired as error:
        text = error.stdout or b""
    lines = (line for line in text.decode(errors="replace").splitlines() if "0x" in line)
    frames = [re.sub(r"^.*[/\\]| ?\[0x\w+\]$", "", line) or GENERATED for line in lines]
    ours = [n for n, frame in enumerate(frames[:16]) if re.match("(lib)?ffi|_ctypes", frame)]
    frames = frames[max(ours, default=-1) + 1 :][:STACK_FRAMES]
    print(*(["native stack:", *frames] if frames else ["no native stack could be had"]), sep="\n  ")


def main() -> int:
    """Runs the model in a child: the variables must be set at launch, and it may crash or hang."""
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    if "--child" in sys.argv:
        return SHOWS if shows(case) else GONE
    variables = {**os.environ, **case["variables"], "ORT_DISABLE_TELEMETRY": "1"}
    variables = {name: value for name, value in variables.items() if value is not None}
    command = [sys.executable, "-u", "-B", "-X", "utf8", __file__, "--child"]
    started = time.monotonic()
    try:
        code = subprocess.run(command, env=variables, timeout=case["timeout"]).returncode
    except subprocess.TimeoutExpired:
        print(f"FAULT: no answer in {case['timeout']} s")
        return 1
    aborted_on_windows = os.name == "nt" and code == 3
    if code in CRASHES or code >= 0xC0000000 or aborted_on_windows:
        print_stack([*command, "--stack"], variables, 10 + 3 * (time.monotonic() - started))
        print(f"FAULT: it crashed, with code {code}")
        return 1
    if code == SHOWS:
        print("FAULT")
        return 1
    print("no fault" if code == GONE else "nothing is shown: the run could not be made")
    return 0 if code == GONE else 2


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main())
    except Exception as error:
        print(f"cannot run: {type(error).__name__}: {error}")
        sys.exit(2)
