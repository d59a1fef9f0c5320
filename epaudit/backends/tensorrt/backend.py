"""TensorRT's own API as a backend: it builds engines as trtexec does."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx

from epaudit.backends.backend import SCRIPTS, Backend
from epaudit.backends.probe import start_failure
from epaudit.backends.profiles import Bounds
from epaudit.backends.run import Call, Run, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import OWN, TF32, Environment, Target, Traits, Variables
from epaudit.backends.tensorrt import flags as flag
from epaudit.backends.tensorrt.evidence import engines_of, fused_layers, warnings_on
from epaudit.backends.tensorrt.experiments import advice, experiments, wide_layers
from epaudit.backends.tensorrt.sessions import TIMINGS, open_session, settings_of, version_of
from epaudit.backends.tensorrt.trtexec import write_trtexec
from epaudit.base import EpauditError, listed, replace
from epaudit.model import graph
from epaudit.model.signature import input_slots, output_slots
from epaudit.records import Runtime

_SCRIPTS = ("builder", "device", "engine", "library", "session")
_TRAITS = Traits(
    flag.NAME,
    precisions=("fp32", "tf32", "fp16", "bf16"),
    gpu="nvidia",
    picks_kernels=True,
    lacks_float64=True,
    compiles=True,
    takes_threads=False,
    tunes=True,
    cache_suffix=".engine",
)
# TensorRT's own failures come as RuntimeError. These mean an API that the worker does not expect.
_OUR_OWN = ("AttributeError", "KeyError", "TypeError", "ValueError")
_BROKEN = (  # what TensorRT says of a set-up that builds nothing, and what to do
    (r"(?i)SM.*not supported|unsupported SM", "install a TensorRT that supports this GPU"),
    (r"(?i)out ?of ?memory", "free some of the GPU's memory"),
    (r"(?i)driver", "update the driver, or install the TensorRT for its version of CUDA"),
    (r"", "check that TensorRT's libraries are complete, and suit this GPU and driver"),
)


class TensorRT(Backend):
    """One code path serves TensorRT 8.5 to 11, and TensorRT RTX."""

    worker = SCRIPTS / "trt_main.py"
    needs = "tensorrt"

    open = staticmethod(open_session)
    experiments = staticmethod(experiments)
    sharpened = staticmethod(wide_layers)
    advice = staticmethod(advice)
    fused_layers = staticmethod(fused_layers)
    warnings_on = staticmethod(warnings_on)

    def name_of(self, text: str) -> str | None:
        return flag.NAME if text.lower().replace("_", "-") in (flag.NAME, "trt-native") else None

    def names(self, runner: Runner | None = None, where: Environment = OWN) -> list[str]:
        """It is a default only in the provider's place, which `planning.py` decides."""
        return [] if runner else [flag.NAME]

    def target(self, name: str, options: Mapping[str, str]) -> Target:
        return super().target(flag.NAME, options)

    def traits(self, target: Target) -> Traits:
        return _TRAITS

    def variables(self, target: Target) -> Variables:
        """A flag decides on TF32, so that one worker serves every precision."""
        return {TF32: None, **target.environ}

    def runtime(self, hello: Mapping[str, Any]) -> Runtime:
        if hello["package"] and version_of(hello) < (8, 5):
            raise ValueError(f"it has TensorRT {hello['version']}, and 8.5 is the oldest")
        return Runtime(
            python=hello["python"],
            package=hello["package"],
            version=hello["version"],
            numpy=hello["numpy"],
            packages={
                n: v for n, v in hello["packages"].items() if not n.startswith("onnxruntime")
            },
        )

    def started(self, runner: Runner, target: Target) -> Run:
        """A run of no calls, which is skipped where there is no TensorRT or no GPU."""
        run, hello = Run(target, Workload()), runner.pool.hello(target)
        if not hello["package"]:
            why = f"TensorRT cannot be imported ({hello['problem']})"
            return run.skipped(why, "pip install tensorrt, or add @ENV for an environment with it")
        try:
            with runner.pool.lease(target) as worker:
                worker.ask("start", "start", device=int(flag.given_flags(target).get("device", 0)))
        except RunFailed as error:
            return run.skipped(error.failure.message, "run it on a machine with an NVIDIA GPU")
        return run

    def ready(self, runner: Runner, target: Target) -> Run:
        """It always works on device buffers, and has no session of ONNX Runtime's to set up."""
        target, precision = replace(target, session={}, binding=False), target.precision
        if (run := self.started(runner, target)).failure:
            return run
        if not (model := target.network.proto):
            return run.skipped("TensorRT cannot read the .ort format", "give the .onnx file")
        for slot in (*input_slots(model), *output_slots(model)):
            if slot.kind != "tensor" or slot.dtype == "string":
                return run.skipped(f"TensorRT has no type for {slot.name!r}", "give -t tensorrt")
        capability, version = runner.capability(target), version_of(runner.pool.hello(target))
        if precision in ("tf32", "bf16") and capability and capability < 80:
            why = f"{precision} needs compute capability 8.0, and this GPU has {capability / 10}"
            return run.skipped(why, f"use {flag.NAME}:fp32")
        is_typed = version >= flag.TYPED_ONLY or "stronglyTyped" in flag.given_flags(target)
        if precision == "bf16" and version < (9,):
            return run.skipped("TensorRT has bf16 from version 9 on", "use another precision")
        if precision == "bf16" and is_typed:
            why = "this build computes in the model's own types"
            return run.skipped(why, "audit a bf16 copy, with --against")
        if precision == "fp16" and is_typed:
            return replace(run, target=replace(target, keep=target.keep or ()))
        return run

    def diagnosed(self, runner: Runner, run: Run) -> Run:
        """A failure on this model is a fault only if TensorRT builds and runs anything at all."""
        if not (failure := run.failure) or failure.kind == "Skip":
            return run
        if run.target.traits.takes_edits and (broken := start_failure(runner, run.target)):
            fix = next(words for sign, words in _BROKEN if re.search(sign, broken.message))
            return run.skipped(f"it fails on any model: {broken.message}", fix)
        if library := re.search(r"Unable to open library: (\S+)", failure.message):
            why = f"it needs {library[1]} for this model, and cannot open it"
            return run.skipped(why, "install a TensorRT that has all of its libraries")
        if failure.kind in _OUR_OWN:
            why = f"epaudit has called this TensorRT wrongly ({failure.kind}: {failure.message})"
            return run.skipped(why, "please report it, with the output of `epaudit env`")
        return run

    def vetted(self, runner: Runner, target: Target) -> list[str]:
        hello, given = runner.pool.hello(target), flag.given_flags(target)
        flag.check_flags(target, version_of(hello))
        if not (model := target.network.proto):
            return []
        slots = {slot.name: slot for slot in input_slots(model)}
        for name, bounds in flag.asked_profile(given).items():
            if name not in slots:
                raise EpauditError(f"-O: the model has no input {name!r}; it has {listed(slots)}")
            is_ordered = all(list(sizes) == sorted(sizes) for sizes in zip(*bounds, strict=False))
            if not is_ordered or (slots[name].dynamic and not all(map(slots[name].fits, bounds))):
                raise EpauditError(
                    f"-O: the shapes for {name!r} do not fit it ({slots[name]}); give sizes for "
                    "its dynamic dimensions, with minShapes <= optShapes <= maxShapes"
                )
        layers = list(map(flag.layer_name, graph.all_nodes(model.graph)))
        items = ",".join(given.get(key, "") for key in ("layerPrecisions", "layerOutputTypes"))
        named = dict.fromkeys(item.rpartition(":")[0].strip("'\"") for item in items.split(","))
        idle = [n for n in named if n and not any(n == e or fnmatchcase(e, n) for e in layers)]
        warnings = [f"no node is called {listed(idle)}, so its type may not be set"] * bool(idle)
        if any(named) and given.get("precisionConstraints", "none") == "none":
            warnings.append("without precisionConstraints, TensorRT ignores a layer's precision")
        return warnings

    def bounds(self, runner: Runner, target: Target) -> list[Bounds]:
        asked = flag.asked_profile(flag.given_flags(target))
        shapes = {name: each for name, each in asked.items() if name in target.dynamic}
        return [Bounds(shapes, {n: asked[n] for n in asked if n not in shapes})] * bool(asked)

    def untied(self, target: Target) -> Target:
        left = {k: v for k, v in target.options.items() if not k.endswith(flag.SHAPES)}
        return replace(target, options=left)

    def joined(self, first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
        lists = (key for key in first.keys() & second.keys() if ".layer" in key)
        return {**first, **second} | {
            key: ",".join(dict.fromkeys(f"{first[key]},{second[key]}".split(","))) for key in lists
        }

    def build_flags(self, run: Run) -> str:
        given = flag.given_flags(run.target)
        flags = {k: v for k, v in run.options.items() if k not in flag.SHAPES or k in given}
        return flag.flags_text(flags)

    def tf32_off(self, runner: Runner, target: Target) -> dict[str, str]:
        return {"noTF32": "1"}

    def cache_key(self, runner: Runner, target: Target, calls: Sequence[Call]) -> object:
        hello, flags = runner.pool.hello(target), flag.given_flags(target)
        libraries = (each for key in flag.LIBRARIES for each in flags.get(key, "").split(","))
        changed = [Path(each).stat().st_mtime_ns for each in libraries if each]
        settings = settings_of(target, target.network.graph, version_of(hello), calls)
        return settings, target.precision, target.keep, changed, hello["package"], hello["version"]

    def reproducer(self, runner: Runner, folder: Path, run: Run, case: dict[str, Any]) -> Path:
        target, hello = run.target, runner.pool.hello(run.target)
        model = onnx.load(folder / case["model"], load_external_data=False)
        settings = settings_of(target, model, version_of(hello), run.workload.samples)
        words = [f"--onnx={case['model']}", *flag.flag_words(settings["flags"])]
        if (timings := runner.timings(target) / TIMINGS).exists() and run.engines:
            for file in (timings, *engines_of(run)):
                shutil.copyfile(file, folder / file.name)
            settings["timings"], words = TIMINGS, [*words, f"--timingCacheFile={TIMINGS}"]
        return self._script(runner, folder, target, settings | case, words)

    def _script(
        self, runner: Runner, folder: Path, target: Target, case: dict[str, Any], words: list[str]
    ) -> Path:
        hello = runner.pool.hello(target)
        case = {**case, "runtime": "tensorrt", "variables": self.variables(target)}
        (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n", encoding="utf-8")
        for name in ("reproduce.py", "stack.py", *(f"trt_{each}.py" for each in _SCRIPTS)):
            shutil.copyfile(SCRIPTS / name, folder / name)
        program = "tensorrt_rtx" if hello["package"] == "tensorrt-rtx" else "trtexec"
        write_trtexec(folder, target, [program, *words], has_int64=version_of(hello) >= (9,))
        return folder / "reproduce.py"


NATIVE = TensorRT()
