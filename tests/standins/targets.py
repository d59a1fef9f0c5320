"""Targets for the tests that use a runner directly."""

from epaudit.backends import Network, Target
from epaudit.backends.ort.backend import ORT
from epaudit.model.load import load_model

CPU = Target(ORT, "CPUExecutionProvider")


def target_of(path, provider=CPU.provider, **fields):
    model = load_model(path)
    return Target(ORT, provider, Network(model, model.proto, CPU), **fields)
