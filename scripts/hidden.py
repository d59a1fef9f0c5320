"""Makes one middle node wrong in all that the target runs, and sees whether --deep names it."""

from pathlib import Path

from epaudit.audit.targets import plan_reference, plan_targets
from epaudit.case.branches import along_branches
from epaudit.case.sampling import sample_case
from epaudit.core.configuration import Configuration
from epaudit.core.run import Run
from epaudit.deep.nodes import check_nodes
from epaudit.frozen import replace
from epaudit.model import graph
from epaudit.model.builder import Builder
from epaudit.model.halving import original_name
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.runtime.executor import Executor, Pending

SIZES = {True: (2e-5, 5e-5, 1e-4, 1e-3), False: (5e-3, 1e-2, 2e-2, 1e-1)}  # at fp32, and below


class Planting(Executor):
    """Scales the value `name` wherever a target computes it."""

    name, size = "", 0.0

    def execute(
        self, configuration: Configuration, workload: Pending, *, measure: bool = False
    ) -> Run:
        if not configuration.is_reference and self.size:
            build = Builder(load_model(configuration.model).editable_graph(), "planted")
            main = build.model.graph
            for node in main.node:
                if node.op_type != "Cast" and original_name(node.output[0]) == self.name:
                    name, node.output[0] = node.output[0], build.fresh()
                    factor = build.constant(1 + self.size, "f4" if name == self.name else "f2")
                    build.op("Mul", node.output[0], factor, output=name)
            main.node.extend(build.nodes)
            graph.sort(main)
            configuration = replace(configuration, model=self.store.save(build.model))
        return super().execute(configuration, workload, measure=measure)


def rows(path: Path, options: Options) -> list[list[object]]:
    """For each target, the smallest of the sizes at which the node is found wrong."""
    found: list[list[object]] = []
    with Planting(options.timeout) as executor:
        reference = plan_reference(executor, load_model(path), options)
        case = along_branches(sample_case(reference, replace(options, samples=1), path.name))
        assert case.reference.proto
        heavy = [n for n in case.reference.proto.graph.node if n.op_type in ("Conv", "MatMul")]
        executor.name = (node := heavy[len(heavy) // 2]).output[0]
        for target in plan_targets(reference, options):
            for executor.size in SIZES[target.configuration.precision == "fp32"]:
                check = check_nodes(case, target.configuration, case.workload.samples)
                if caught := any(executor.name in graph.values_of(w.nodes) for w in check.wrong):
                    break
            found.append([path.stem, node.op_type, target.label, f"{executor.size:.3%}" * caught])
    return found
