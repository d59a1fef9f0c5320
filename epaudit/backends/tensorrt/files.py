"""An engine that the user has built, as a backend. It runs that file, and no other graph."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from epaudit.backends.profiles import Bounds
from epaudit.backends.run import Call, Run, RunFailed, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import TF32, Environment, Target, Traits, Variables
from epaudit.backends.tensorrt import flags as flag
from epaudit.backends.tensorrt.backend import NATIVE, TensorRT
from epaudit.backends.tensorrt.plans import Plan, read_plan
from epaudit.backends.tensorrt.sessions import opened, settings_of, version_of
from epaudit.backends.workers import Worker
from epaudit.base import EpauditError, listed, replace, shape_text
from epaudit.model.randomness import random_nodes
from epaudit.model.signature import Slot, input_slots, output_slots

NAME = "engine"
_TRAITS = Traits(
    NAME,
    precisions=("fp32", "tf32", "fp16", "bf16"),
    gpu="nvidia",
    picks_kernels=True,
    lacks_float64=True,
    compiles=True,
    takes_threads=False,
    takes_edits=False,
)
_PLUGIN = f"give its library as -O {flag.NAME}.staticPlugins=LIBRARY"
# Around its words, TensorRT puts a place in its source code, the number and kind of the error, the
# assertion that failed, and that the engine did not load.
_FRAME = re.compile(
    r"\d+: \[\S+\] |Error Code \d+: [\w ]+ \(|\)(?= \d+: \[)"
    r"|Serialization assertion .+? failed\.(?=\w)|Engine deserialization failed"
)
_REFUSALS = (  # what TensorRT logs, and what to do
    (r"incompatible device|compute capability", "Run it on the GPU it was built for, or build it"),
    (r"(?i)plugin", f"It needs a plugin; {_PLUGIN}"),
    (r"(?i)host code", "epaudit runs no host code from an engine; build with --excludeLeanRuntime"),
    (r"vector<bool>", "Build it with an optimization profile, even an empty one"),  # 8.6 needs that
    (TF32, f"Set {TF32} as it was when the engine was built"),
    (r"", "Copy the file again, or build it here"),
)


class EngineFile(TensorRT):
    """Its targets come from --engine alone, so that nothing but the user's word loads one."""

    def name_of(self, text: str) -> str | None:
        return None

    def names(self, runner: Runner | None = None, where: Environment | None = None) -> list[str]:
        return []

    def traits(self, target: Target) -> Traits:
        return _TRAITS

    def variables(self, target: Target) -> Variables:
        """An engine only loads with the setting of TF32 that it was built with: the user's own."""
        return dict(target.environ)

    def open(self, worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
        run = Run(target, Workload(), runtime=worker.runtime)
        if target.network.whole or target.rewrites or target.shapes or target.converts:
            return run.skipped("an engine runs no other graph", "")
        try:
            reply = worker.ask("open", "open", model=file, settings=_settings(target))
        except RunFailed as error:
            return replace(run, failure=error.failure, log=worker.process.log())
        return opened(worker, run, reply)

    def ready(self, runner: Runner, target: Target) -> Run:
        run = self.started(runner, replace(target, session={}, binding=False))
        if failure := run.failure:
            maker = read_plan(target.engine_file).maker
            return run.skipped(f"{failure.message}; {maker} built it", failure.fix)
        if random_nodes(target.network.source.editable_graph()):
            why = "the model draws random numbers, and an engine cannot be given the reference's"
            return run.skipped(why, f"give -t {flag.NAME}")
        return run

    def bounds(self, runner: Runner, target: Target) -> list[Bounds]:
        dynamic = target.dynamic
        return [
            Bounds(
                {n: tuple(map(tuple, b)) for n, b in profile["shapes"].items() if n in dynamic},
                {n: tuple(map(tuple, b)) for n, b in profile["values"].items()},
            )
            for profile in description(runner, target).get("profiles", ())
        ]

    def rebuilt(self, runner: Runner, target: Target) -> Target | None:
        first = next(iter(self.bounds(runner, target)), Bounds({}, {}))
        fresh = replace(target, backend=NATIVE, provider=flag.NAME, engine=None, is_guessed=False)
        return replace(self.untied(fresh), profile=first.shapes)

    def reproducer(self, runner: Runner, folder: Path, run: Run, case: dict[str, Any]) -> Path:
        target = run.target
        with target.engine_file.open("rb") as source, (folder / "model.engine").open("wb") as copy:
            source.seek(read_plan(target.engine_file).start)
            shutil.copyfileobj(source, copy)
        settings = _settings(target) | {"engine": "model.engine", "start": 0}
        return self._script(runner, folder, target, settings | case, ["--loadEngine=model.engine"])


ENGINE_FILE = EngineFile()


def _settings(target: Target) -> dict[str, Any]:
    file, given = target.engine_file, flag.given_flags(target)
    flags = {key: value for key, value in given.items() if key in ("device", *flag.LIBRARIES)}
    settings = settings_of(target, target.network.graph, flag.TYPED_ONLY, ())
    own = {"engine": str(file.absolute()), "start": read_plan(file).start}
    return settings | own | {"flags": flags, "shapes": {}, "values": {}, "fixed": True}


def description(runner: Runner, target: Target) -> dict[str, Any]:
    """What the engine says of itself; or nothing, without a GPU. Raises EpauditError."""

    def described() -> dict[str, Any]:
        plan, hello = read_plan(target.engine_file), runner.pool.hello(target)
        if not hello["package"] or ENGINE_FILE.started(runner, target).failure:
            _check_version(target, plan, hello)
            return {}
        with runner.pool.lease(target) as worker:
            worker.close_session()
            try:
                how = {"model": "", "settings": _settings(target), "describes": True}
                reply: dict[str, Any] = worker.ask("open", "open", **how)
                worker.ask("close", "run")
            except RunFailed as error:
                _check_version(target, plan, hello)  # one that is version compatible has loaded
                said = error.failure.message.removeprefix("cannot load it: ")
                advice = next(words for sign, words in _REFUSALS if re.search(sign, said))
                said = _FRAME.sub("", said).rstrip(". )") or "it gives no reason"
                raise EpauditError(f"TensorRT refuses {target.engine}: {said}. {advice}") from error
        _check_signature(target, reply)
        return reply

    return target.network.once((NAME, target.engine, target.environment), described)


def stated_precision(runner: Runner, target: Target) -> str | None:
    """Where the file tells: by Ultralytics' notes, by its layers, or by a narrowed output."""
    notes, found = read_plan(target.engine_file).notes.get("args"), description(runner, target)
    notes, layers = notes if isinstance(notes, dict) else {}, found.get("layers", "")
    types = set(re.findall(r'"Format/Datatype": "[^"]*?\b(Int8|BF16|BFloat16|FP16|Half)', layers))
    model = target.network.graph
    has_q = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    if (notes.get("int8") or "Int8" in types) and not has_q:
        return "int8"  # by calibration
    declared = {slot.name: slot.dtype for slot in (*input_slots(model), *output_slots(model))}
    tensors = (*found.get("inputs", ()), *found.get("outputs", ()))
    is_narrowed = any(t["dtype"] == "float16" != declared[t["name"]] for t in tensors)
    if types & {"BF16", "BFloat16"}:
        return "bf16"
    return "fp16" if notes.get("half") or types - {"Int8"} or is_narrowed else None


def _check_version(target: Target, plan: Plan, hello: Mapping[str, Any]) -> None:
    is_rtx, numbers = hello["package"] == "tensorrt-rtx", re.findall(r"\d+", hello["version"])
    if hello["package"] and ("RTX" in plan.maker) == is_rtx:
        is_old = not plan.version and version_of(hello) < (8, 6)
        if is_old or plan.version == tuple(map(int, numbers[:3])):
            return
    has = f"TensorRT {'RTX ' * is_rtx}{hello['version']}" if hello["package"] else "no TensorRT"
    raise EpauditError(
        f"{target.engine} was built with {plan.maker}, and this environment has {has}; build it "
        f"again, or give an environment with that version, as in --engine {target.engine}@ENV"
    )


def _check_signature(target: Target, found: dict[str, Any]) -> None:
    model, name = target.network.graph, target.network.source.path.name
    fed = [slot for slot in input_slots(model) if not slot.overridable]
    for noun, slots in (("inputs", fed), ("outputs", output_slots(model))):
        ours, theirs = {s.name: s for s in slots}, {t["name"]: t for t in found[noun]}
        # TensorRT may drop an input that nothing reads.
        if theirs.keys() - ours.keys() or (noun == "outputs" and ours.keys() - theirs.keys()):
            raise _not_its_model(target, f"its {noun} are {listed(theirs)}", listed(ours), name)
        for key, tensor in theirs.items():
            if not _is_alike(ours[key], tensor):
                shape = shape_text(None if size < 0 else size for size in tensor["shape"])
                its = f"its {key!r} is {tensor['dtype']} {shape}"
                raise _not_its_model(target, its, str(ours[key]), name)
            if tensor["format"] != "LINEAR":
                raise EpauditError(
                    f"{target.engine} keeps {key!r} in the format {tensor['format']}, which "
                    "epaudit cannot read; build it without --inputIOFormats and --outputIOFormats"
                )


def _not_its_model(target: Target, its: str, ours: str, name: str) -> EpauditError:
    return EpauditError(
        f"{target.engine} was not built from {name}: {its}, and the model has {ours}; give the "
        "ONNX file that it was built from as MODEL"
    )


def _is_alike(slot: Slot, tensor: dict[str, Any]) -> bool:
    """TensorRT may narrow a type, and fix a dynamic size."""
    plain = (("float16", "float32", "float64"), ("int32", "int64", "uint32", "uint64"))
    types = {slot.dtype, tensor["dtype"]}
    is_typed_alike = len(types) == 1 or any(types <= set(kind) for kind in plain)
    dims, shape = slot.dims, tensor["shape"]
    if dims is None or len(dims) != len(shape):
        return is_typed_alike and dims is None
    pairs = zip(dims, shape, strict=True)
    return is_typed_alike and all(n < 0 or not isinstance(d, int) or d == n for d, n in pairs)
