"""Starts a target on a tiny model, to tell a broken set-up from a model that it cannot run."""

import numpy as np

from epaudit.backends import logs
from epaudit.backends.run import Call, Failure, Run, Workload
from epaudit.backends.runner import Runner
from epaudit.backends.target import Network, Target
from epaudit.backends.values import read_values
from epaudit.base import EpauditError, replace
from epaudit.model.builder import make_model, make_node
from epaudit.model.load import Model
from epaudit.model.signature import Slot
from epaudit.model.values import Array
from epaudit.records import Precision

_SHAPE = (1, 32, 8, 8)
# The relative error of the tiny model lies well below these at each precision.
_CEILINGS: dict[Precision, float] = {"fp32": 2e-5, "fp16": 1e-3, "bf16": 1.0}


def probe(runner: Runner, target: Target) -> Run:
    """The run of a one-node model with the target's provider and settings."""
    x, weights = _operands()
    # A convolution, since cuDNN is only loaded by the first operator that needs it.
    model = make_model(
        [make_node("Conv", ["x", "w"], "y", "conv", kernel_shape=[1, 1])],
        [Slot("x", "float32", _SHAPE)],
        Slot("y", "float32", _SHAPE),
        {"w": weights.astype(np.float32).reshape(32, 32, 1, 1)},
    )
    source = Model(runner.store.save(model), model)
    tiny = target.backend.untied(target.uncached)
    tiny = replace(tiny, keep=None, widened=False, shapes={}, rewrites=())
    tiny = replace(tiny, precision="fp32") if tiny.converts else tiny
    call = Call((runner.save({"x": x.astype(np.float32)}),))
    return runner.run(tiny.on(Network(source, model, tiny)), Workload((call,)))


def real_precision(run: Run) -> Precision:
    """The precision that a probe was really computed in."""
    x, weights = _operands()
    got, exact = read_values(run.outputs[0])["y"], np.einsum("oc,nchw->nohw", weights, x)
    same_shape = isinstance(got, np.ndarray) and got.shape == exact.shape
    error = np.linalg.norm(got - exact) / np.linalg.norm(exact) if same_shape else 1.0
    return next((precision for precision, top in _CEILINGS.items() if error < top), "bf16")


def start_failure(runner: Runner, target: Target) -> Failure | None:
    """Why the provider runs nothing at all, if so. A setting that it refuses is an error."""
    if (failure := probe(runner, target).failure) is None:
        return None
    for flag, field in (("-S", "session"), ("-O", "options")):
        given = getattr(target, field)
        target = replace(target, **{field: {}})  # type: ignore[arg-type]
        if given and not probe(runner, target).failure:
            if failure.symptom != "error":  # no refusal, but a fault that the setting causes
                return None
            short = (f"{k.partition('.')[2] if flag == '-O' else k}={v}" for k, v in given.items())
            said = logs.first_complaint(failure.log) if failure.stage == "start" else ""
            raise EpauditError(
                f"{target.traits.name} refuses {flag} {', '.join(short)}: "
                f"{(said or failure.message).rstrip('.')}; check the option's name and value"
            )
    return failure


def _operands() -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    return random.standard_normal(_SHAPE), random.standard_normal((32, 32))
