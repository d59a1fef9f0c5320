"""The two functions that run on a cluster's machines.

`describe` runs before anything is installed there, so this file imports only what Ray brings.
"""

import contextlib
import pickle
import subprocess
import tempfile
from importlib import metadata, util
from pathlib import Path
from typing import Any

import ray
from packaging.requirements import Requirement


def describe(requirements: list[str], extras: list[str]) -> tuple[str, str, list[str]]:
    """This machine's GPUs, its driver, and those of epaudit's requirements that it lacks."""
    gpus: list[list[str]] = []
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        text = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        gpus = sorted(line.rsplit(", ", 1) for line in set(text.splitlines()) if ", " in line)
    lacks = []
    for each in map(Requirement, requirements):
        wanted = ["", *extras, *["cuda"] * bool(gpus)]
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in wanted):
            each.marker = None
            lacks += [] if _has(each) else [str(each)]
    return " and ".join(name for name, _ in gpus), gpus[0][1] if gpus else "", lacks


def _has(requirement: Requirement) -> bool:
    if requirement.name.startswith("onnxruntime"):  # of whatever flavour, it is what is audited
        return bool(util.find_spec("onnxruntime"))
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def audit(job: bytes, files: dict[str, list[Any]]) -> tuple[dict[str, str], bytes]:
    """The audit as JSON or the error, and the baseline if one was recorded."""
    from epaudit.backends import Runner
    from epaudit.workflows.batch.running import attempted
    from epaudit.workflows.cluster.packing import RECORDED

    with Runner(0) as runner, contextlib.chdir(tempfile.mkdtemp(dir=runner.folder)):
        for name, chunks in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            with Path(name).open("wb") as file:
                file.writelines(map(ray.get, chunks))
        outcome = attempted(pickle.loads(job), runner)
        recorded = RECORDED.read_bytes() if RECORDED.exists() else b""
    result = {"audit": outcome.audit.to_json()} if outcome.audit else {"error": outcome.error}
    return result, recorded
