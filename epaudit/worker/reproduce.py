"""Shows a fault in ONNX Runtime. Needs only numpy and onnxruntime; case.json holds the settings.

Exit code 1: the fault shows. 0: it is gone. 2: nothing is shown, since the run could not be made.
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
GONE, SHOWS = 40, 41  # the child's exit codes, which no accident gives
CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL, -7}  # 7 is SIGBUS


def is_wrong(name: str, got: Any, expected: Any, limit: dict[str, Any]) -> bool:
    """Compares one output, and prints its figures."""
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
        print(f"{name}: {differs.sum()} of {got.size} values differ")
        return bool(differs.sum() > limit["l2"] ** 2)
    error = np.abs(got[differs].astype(float) - expected[differs])
    largest, norm = error.max(initial=0), np.linalg.norm(error)
    print(f"{name}: largest error {largest:.3g} (limit {limit['max']:.3g}), ", end="")
    print(f"L2 error {norm:.3g} (limit {limit['l2']:.3g})")
    return not (largest <= limit["max"] and norm <= limit["l2"])


def load(file: str) -> dict[str, Any]:
    """The arrays of a .npz file."""
    import numpy as np

    with np.load(HERE / file) as arrays:
        return {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in arrays.items()}


def shows(case: dict[str, Any]) -> bool:
    """Makes the calls. An exception other than the recorded one is passed on."""
    import onnxruntime as ort

    sys.path.insert(0, str(HERE))
    session_module = importlib.import_module("session")
    print("onnxruntime", ort.__version__, flush=True)
    feeds, expected = {file: load(file) for file in set(case["calls"])}, load("expected.npz")
    model, provider = HERE / case["model"], case["providers"][0][0]
    model.stat()
    if not case["plugin"] and provider not in ort.get_available_providers():
        raise RuntimeError(f"{provider} is not in this build")
    if case["nvidia"] and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if provider == "TensorrtExecutionProvider" and importlib.util.find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")
    try:
        session = session_module.Session(str(model), case)
        for start in range(0, len(case["calls"]), case["concurrency"]):
            files = case["calls"][start : start + case["concurrency"]]
            # Copies, which are freed after the call, as an application's inputs often are.
            results = session.call([{n: a.copy() for n, a in feeds[f].items()} for f in files])
            for file, (got, _) in zip(files, results):
                limits = case["limits"].items() if file == "inputs.npz" else ()
                if sum(is_wrong(n, got[n], expected[n], limit) for n, limit in limits):
                    return True
    except Exception as error:
        if case["raises"] is None or not all(word in str(error) for word in case["raises"]):
            raise
        print(error)
        return True
    return False


def main() -> int:
    """Runs the model in a child: the variables must be set at launch, and it may crash or hang."""
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    if "--child" in sys.argv:
        return SHOWS if shows(case) else GONE
    variables = {**os.environ, **case["variables"], "ORT_DISABLE_TELEMETRY": "1"}
    variables = {name: value for name, value in variables.items() if value is not None}
    command = [sys.executable, "-X", "utf8", __file__, "--child"]
    try:
        code = subprocess.run(command, env=variables, timeout=case["timeout"]).returncode
    except subprocess.TimeoutExpired:
        print(f"FAULT: no answer in {case['timeout']} s")
        return 1
    aborted_on_windows = os.name == "nt" and code == 3
    if code in CRASHES or code >= 0xC0000000 or aborted_on_windows or code == SHOWS:
        print("FAULT" if code == SHOWS else f"FAULT: it crashed, with code {code}")
        return 1
    print("no fault" if code == GONE else "nothing is shown: the run could not be made")
    return 0 if code == GONE else 2


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception as error:
        print(f"cannot run: {type(error).__name__}: {error}")
        sys.exit(2)
