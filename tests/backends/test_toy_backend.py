"""A runtime that is not ONNX Runtime gets a verdict, a culprit and reports from five methods."""

from pathlib import Path

import graphs
import pytest

import epaudit
from epaudit.backends import Run, RunFailed, Workload
from epaudit.backends.backend import Backend
from epaudit.backends.planning import BACKENDS
from epaudit.backends.target import Traits
from epaudit.records import Cost, Runtime


class Toy(Backend):
    worker = Path(__file__).parents[1] / "standins/toy_worker.py"
    needs = "onnx"

    def name_of(self, text):
        return "toy" if text.lower() == "toy" else None

    def names(self, runner=None, where=None):
        return ["toy"]

    def traits(self, target):
        return Traits("toy")

    def runtime(self, hello):
        return Runtime(package="toy", version=hello["version"], python="", numpy="")

    def open(self, worker, target, file, calls):
        try:
            worker.ask("open", "open", model=file)
        except RunFailed as error:
            return Run(target, Workload(), failure=error.failure)
        return Run(target, Workload(), runtime=worker.runtime, cost=Cost(build_seconds=0))


@pytest.fixture(autouse=True)
def registered():
    BACKENDS.append(toy := Toy())
    yield
    BACKENDS.remove(toy)


@pytest.mark.unforked
def test_its_wrong_kernel_is_named(layers):
    audit = epaudit.compare(layers, targets=["cpu", "toy"], deep=True, deep_budget=20)
    cpu, toy = audit.results
    assert (cpu.verdict.clean, toy.verdict, toy.nodes_checked) == (True, "diverged", 1)
    assert [node.op for node in toy.culprit.graph] == ["Softsign"]
    assert all("toy:fp32" in epaudit.render(audit, form) for form in ("text", "markdown", "html"))


@pytest.mark.unforked
def test_it_is_among_the_default_targets_and_can_be_recorded(tmp_path):
    model = graphs.model("(float[4] x) => (float[4] y) { y = Neg(x) }")
    assert "toy:fp32" in [result.target for result in epaudit.compare(model).results]
    epaudit.record(model, tmp_path / "a.epaudit", targets="toy")
    assert epaudit.verify(tmp_path / "a.epaudit", model).upgrade.safe
