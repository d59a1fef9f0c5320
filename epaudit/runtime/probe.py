"""Starts a provider on a tiny model, to tell a broken set-up from a model that it cannot run."""

from dataclasses import replace

import numpy as np

from epaudit.errors import EpauditError
from epaudit.model.builder import make_model, make_node
from epaudit.model.signature import Slot
from epaudit.records import Precision
from epaudit.runtime import logs
from epaudit.runtime.process import Failure
from epaudit.runtime.runner import Runner
from epaudit.runtime.setups import Setup
from epaudit.runtime.transport import read_values

_SHAPE = (1, 32, 8, 8)
# The relative error of the tiny model lies well below these at each precision.
_CEILINGS: dict[Precision, float] = {"fp32": 2e-5, "fp16": 1e-3, "bf16": 1.0}


def try_provider(runner: Runner, setup: Setup) -> Precision:
    """The precision that the provider really computes in. Raises Failure if it does not run."""
    random = np.random.default_rng(0)
    x, weights = random.standard_normal(_SHAPE), random.standard_normal((32, 32))
    # A convolution, since cuDNN is only loaded by the first operator that needs it.
    model = make_model(
        [make_node("Conv", ["x", "w"], "y", "conv", kernel_shape=[1, 1])],
        [Slot("x", "float32", _SHAPE)],
        Slot("y", "float32", _SHAPE),
        {"w": weights.astype(np.float32).reshape(32, 32, 1, 1)},
    )
    bench = runner.bench
    with runner.open(bench.store.save(model), replace(setup, cache=None, dims={})) as session:
        if not session.placement(1).share:
            raise Failure("error", "start", "it took no node of a one-node model")
        got = read_values(session.run([bench.save({"x": x.astype(np.float32)})]))["y"]
    exact = np.einsum("oc,nchw->nohw", weights, x)
    same_shape = isinstance(got, np.ndarray) and got.shape == exact.shape
    error = np.linalg.norm(got - exact) / np.linalg.norm(exact) if same_shape else 1.0
    return next((precision for precision, top in _CEILINGS.items() if error < top), "bf16")


def start_failure(runner: Runner, setup: Setup) -> Failure | None:
    """Why the provider runs nothing at all, if so. An option that it refuses is an error."""
    # Shape profiles name the user's inputs, which the tiny model does not have.
    options = {key: value for key, value in setup.options.items() if "_shapes" not in key}
    try:
        try_provider(runner, replace(setup, options=options))
    except Failure as failure:
        given = {**options, **setup.behind_options}
        if given and not start_failure(runner, replace(setup, options={}, behind_options={})):
            listed = ", ".join(f"{key}={value}" for key, value in given.items())
            said = logs.first_complaint(failure.log) if failure.stage == "start" else ""
            raise EpauditError(
                f"{setup.provider.key} refuses -O {listed}: "
                f"{(said or failure.message).rstrip('.')}; "
                "check the option's name and value"
            ) from failure
        return failure
    return None
