"""Measure how often epaudit raises a false alarm, and how small a fault it catches.

python scripts/get_models.py models
python scripts/calibrate.py nodes -t cpu -t openvino@onnxruntime-openvino
python scripts/calibrate.py models --models models -t cpu -t cuda --fp16
python scripts/calibrate.py misses --models models -t cpu --fp16
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import node_suite
import planted
from closeness import TOLERANCES, all_close
from tabulate import tabulate

from epaudit.audit.pipeline import audit_model
from epaudit.core.stored import read_values
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.runtime.executor import Executor

ALLCLOSE = [f"allclose {tolerance:.0e}" for tolerance in TOLERANCES]


def real_models(folder: Path, options: Options) -> Iterator[list[object]]:
    """One row for each model and target. The allclose columns count the seeds that it rejects."""
    for model in sorted(folder.glob("*.onnx")):
        with Executor(options.timeout) as executor:
            audited = audit_model(executor, model, options)
            expected = audited.case.expected.by_sample
            for check in audited.checks:
                judgement, row = check.judgement, [model.stem, check.target.label]
                if judgement.failure:
                    yield [*row, judgement.verdict]
                    continue
                verdicts = Counter(score.verdict for score in judgement.by_sample.values())
                files = ((expected[n], got) for n, got in judgement.run.by_sample.items())
                pairs = [(read_values(right), read_values(got)) for right, got in files]
                yield [
                    *row,
                    ", ".join(f"{verdicts[v]} {v}" for v in Verdict if verdicts[v]),
                    f"{max(output.relative_error or 0 for output in judgement.outputs):.1e}",
                    f"{max(output.excess or 0 for output in judgement.outputs):.2f}",
                    *(sum(not all_close(*p, t, t) for p in pairs) for t in TOLERANCES),
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["nodes", "models", "misses"])
    parser.add_argument("-t", "--target", action="append", required=True)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--env")
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--seeds", type=int, default=3, help="generated samples for each model")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", default="", help="node tests whose names match this pattern")
    parser.add_argument(
        "--isolate",
        action="store_true",
        help="new workers for every node test, not only for alarms",
    )
    given = parser.parse_args()
    options = Options(
        targets=given.target,
        env=given.env,
        fp16=given.fp16,
        fresh=True,
        explain=False,
        timeout=60 if given.part == "nodes" else 900,
        samples=given.seeds if given.part == "models" else None,
    )
    if given.part == "nodes":
        rows = node_suite.run(options, given.only, given.jobs, given.isolate)
        headers = [
            "target",
            "ran",
            "clean",
            "unstable",
            "raised or crashed",
            "real faults",
            "false alarms",
            *ALLCLOSE,
        ]
    elif given.part == "models":
        rows = real_models(given.models, options)
        headers = ["model", "target", "verdicts", "largest error", "largest excess", *ALLCLOSE]
    else:
        rows = planted.run(given.models, options)
        headers = ["model", "fault", "target", "epaudit", *ALLCLOSE]
    print(tabulate(list(rows), headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
