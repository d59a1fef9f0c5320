"""Makes one middle node wrong in all that the target runs, and sees whether the check names it."""

from pathlib import Path

from epaudit.backends import Run, Runner, Target, Workload
from epaudit.backends.networks import edited
from epaudit.backends.planning import plan_network, plan_targets
from epaudit.base import replace
from epaudit.explain.finding import Check
from epaudit.explain.nodes import check_nodes
from epaudit.judge import Judgement
from epaudit.judge.branches import along_branches
from epaudit.judge.samples import sample_case
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.halving import original_name
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.records import Precision

SIZES = {True: (2e-5, 5e-5, 1e-4, 1e-3), False: (5e-3, 1e-2, 2e-2, 1e-1)}  # at fp32, and below


class Planting(Runner):
    """Scales the value `name` wherever a target computes it."""

    name, size = "", 0.0

    def run(self, target: Target, workload: Workload) -> Run:
        if not target.is_reference and self.size:
            build = Builder(edited(self, target), "planted")
            main = build.model.graph
            for node in main.node:
                if node.op_type != "Cast" and original_name(node.output[0]) == self.name:
                    name, node.output[0] = node.output[0], build.fresh()
                    factor = build.constant(1 + self.size, "f4" if name == self.name else "f2")
                    build.op("Mul", node.output[0], factor, output=name)
            main.node.extend(build.nodes)
            graph.sort(main)
            planted = replace(target.on(target.network.of(build.model)), keep=None)
            run = super().run(replace(planted, precision=_as_it_is(target)), workload)
            return replace(run, target=target)
        return super().run(target, workload)


def _as_it_is(target: Target) -> Precision:
    """At which a model that has been converted already is not converted again."""
    return "fp32" if target.converts else target.precision


def rows(path: Path, options: Options) -> list[list[object]]:
    """For each target, the smallest of the sizes at which the node is found wrong."""
    found: list[list[object]] = []
    with Planting(options.timeout) as runner:
        network = plan_network(runner, load_model(path), options)
        case = along_branches(runner, sample_case(runner, network, replace(options, samples=1)))
        heavy = [n for n in case.model.graph.graph.node if n.op_type in ("Conv", "MatMul")]
        runner.name = (node := heavy[len(heavy) // 2]).output[0]
        for target in plan_targets(runner, network, options):
            start = Check(target, Judgement(Run(target, case.workload)))
            is_brief = not options.deep
            for runner.size in SIZES[target.precision == "fp32"]:
                wrong = check_nodes(runner, case, start, case.samples, is_brief).findings
                if caught := any(runner.name in each.values for each in wrong):
                    break
            found.append([path.stem, node.op_type, target.label, f"{runner.size:.3%}" * caught])
    return found
