"""Shows a fault in ONNX Runtime. Needs only numpy and onnxruntime; case.json holds the settings.

Exit code 1: the fault shows. 0: it is gone. 2: the provider does not start here.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CASE = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
NOT_STARTED = 42


def open_session() -> Any:
    import onnxruntime as ort

    print("onnxruntime", ort.__version__, flush=True)
    name, chosen = CASE["providers"][0]
    options, providers = ort.SessionOptions(), [tuple(entry) for entry in CASE["providers"]]
    if CASE["level"] == "off":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in CASE["attributes"].items():
        setattr(options, key, value)
    if CASE["nvidia"] and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    if name == "TensorrtExecutionProvider" and importlib.util.find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")
    if CASE["plugin"] and importlib.util.find_spec(CASE["plugin"]):
        plugin = importlib.import_module(CASE["plugin"])
        ort.register_execution_provider_library(CASE["plugin"], plugin.get_library_path())
        name, providers, device = plugin.get_ep_name(), [], CASE["device"]
        found = [d for d in ort.get_ep_devices() if d.ep_name == name]
        found = [d for d in found if d.ep_metadata.get("ov_device", device) == device]
        if found:
            options.add_provider_for_devices(found[:1], chosen)
    session = ort.InferenceSession(str(HERE / CASE["model"]), options, providers=providers or None)
    session.disable_fallback()
    if name not in session.get_providers():
        print(name, "did not take the model")
        sys.exit(1 if CASE["raises"] and name in ort.get_available_providers() else NOT_STARTED)
    return session


def is_wrong(name: str, got: Any, expected: Any, limit: dict[str, float]) -> bool:
    import numpy as np

    if got.shape != expected.shape or got.dtype != expected.dtype:
        print(f"{name}: got {got.dtype} {got.shape}, expected {expected.dtype} {expected.shape}")
        return True
    differs = (got != expected) & ((got == got) | (expected == expected))
    if got.dtype.kind != "f":
        print(f"{name}: {differs.sum()} of {got.size} values differ")
        return bool(differs.sum() > limit["l2"] ** 2)
    error = np.abs(got[differs].astype(float) - expected[differs])
    largest, norm = error.max(initial=0), np.linalg.norm(error)
    print(f"{name}: largest error {largest:.3g} (limit {limit['max']:.3g}), ", end="")
    print(f"L2 error {norm:.3g} (limit {limit['l2']:.3g})")
    return not (largest <= limit["max"] and norm <= limit["l2"])


def run() -> bool:
    import numpy as np

    def load(file: str) -> dict[str, Any]:
        with np.load(HERE / file) as arrays:
            return {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in arrays.items()}

    session, expected = open_session(), load("expected.npz")
    got = dict(zip(expected, session.run(list(expected), load("inputs.npz"))))
    return sum(is_wrong(n, got[n], expected[n], limit) for n, limit in CASE["limits"].items()) > 0


def main() -> int:
    """Runs the model in a child: the variables must be set at launch, and it may crash or hang."""
    variables = {**os.environ, **CASE["variables"], "ORT_DISABLE_TELEMETRY": "1"}
    variables = {name: value for name, value in variables.items() if value is not None}
    command = [sys.executable, "-X", "utf8", __file__, "--child"]
    try:
        code = subprocess.run(command, env=variables, timeout=CASE["timeout"]).returncode
    except subprocess.TimeoutExpired:
        print(f"FAULT: no answer in {CASE['timeout']} s")
        return 1
    if code == NOT_STARTED:
        return 2
    print(f"FAULT (the run ended with code {code})" if code else "no fault")
    return 1 if code else 0


if __name__ == "__main__":
    if "--child" not in sys.argv:
        sys.exit(main())
    try:
        sys.exit(int(run()))
    except ImportError as error:
        print(error)
        sys.exit(NOT_STARTED)
