"""Measure how often epaudit raises a false alarm, and how small a fault it catches.

python scripts/get_models.py models
python scripts/calibrate.py nodes -t cpu -t openvino@onnxruntime-openvino
python scripts/calibrate.py models --models models -t cpu -t cuda --fp16
python scripts/calibrate.py misses --models models -t cpu --fp16
python scripts/calibrate.py hidden --models models -t cuda --fp16
"""

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import hidden
import node_suite
import planted
from closeness import TOLERANCES, all_close
from tabulate import tabulate

from epaudit.backends import Runner, read_values
from epaudit.model import graph
from epaudit.model.load import load_model
from epaudit.options import Options
from epaudit.records import Verdict
from epaudit.workflows.subject import compared

T = TypeVar("T")
Rows = list[list[object]]

ALLCLOSE = [f"allclose {tolerance:.0e}" for tolerance in TOLERANCES]


def real_model(model: Path, options: Options) -> list[list[object]]:
    """One row for each target. The allclose columns count the clean samples that it rejects."""
    rows: list[list[object]] = []
    with Runner(options.timeout) as runner:
        audited = compared(runner, load_model(model), options)
        expected = audited.case.answers.by_sample
        for check in audited.checks:
            judgement = check.judgement
            row: list[object] = [model.stem, check.target.label]
            rows.append(row)
            if judgement.failure:
                row.append(f"{judgement.verdict} {judgement.variation}")
                continue
            scores, got = judgement.by_sample, judgement.run.by_sample
            verdicts = Counter(score.verdict for score in scores.values())
            clean = [n for n, score in scores.items() if score.verdict.clean]
            pairs = [(read_values(expected[n]), read_values(got[n])) for n in clean]
            excesses = [scores[n].excess for n in clean if n < len(audited.case.labels)]
            row += [
                ", ".join(f"{verdicts[v]} {v}" for v in Verdict if verdicts[v]),
                f"{max(output.relative_error or 0 for output in judgement.outputs):.1e}",
                f"{max(excesses, default=0):.2f}",
                *(sum(not all_close(*pair, t, t) for pair in pairs) for t in TOLERANCES),
            ]
            if check.nodes_checked is not None:
                finds = (
                    f"{graph.label(each.nodes[-1])} ({len(each.nodes)})"
                    if each.source == "nodes"
                    else f"{each.source.upper()}: {each.judgement.variation}"
                    for each in check.findings
                )
                row += [f"{check.nodes_checked:.1%}", "; ".join([*finds, *check.notes])]
            elif check.findings:
                row += ["", "; ".join(each.source.upper() for each in check.findings)]
            row[2] = f"{row[2]} ({judgement.variation})" if judgement.variation else row[2]
    return rows


def told(job: Callable[[T], Rows], item: T) -> Rows:
    """A long calibration shows each part as it ends."""
    print(*(rows := job(item)), sep="\n", file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["nodes", "models", "misses", "hidden"])
    parser.add_argument("-t", "--target", action="append", required=True)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--deep", action="store_true", help="with the search, and fused kernels")
    parser.add_argument("--deep-budget", type=float, default=3600)
    parser.add_argument("--env")
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--cases", type=Path, help="an older onnx's folder of node tests")
    parser.add_argument("--seeds", type=int, help="samples for each model, in place of variations")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--only", default="", help="node tests or models whose names match this pattern"
    )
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
        deep=given.deep,
        deep_budget=given.deep_budget,
        explain=False,
        timeout=60 if given.part == "nodes" else 900,
        samples=given.seeds if given.part == "models" else None,
    )
    originals = (p for p in given.models.glob("*.onnx") if not p.stem.endswith(".autocast"))
    paths = sorted(p for p in originals if re.search(given.only, p.stem))
    with ProcessPoolExecutor(given.jobs) as pool:
        if given.part == "nodes":
            rows = node_suite.run(options, given.cases, given.only, given.jobs, given.isolate)
            groups = [list(rows)]
            headers = ["target", "ran", "clean", "unstable", "raised or crashed", "real faults"]
            headers += ["false alarms", *ALLCLOSE]
        elif given.part == "models":
            groups = list(pool.map(partial(told, partial(real_model, options=options)), paths))
            headers = ["model", "target", "verdicts", "largest error", "largest clean excess"]
            headers += [*ALLCLOSE, "nodes checked", "wrong nodes, and notes"]
        elif given.part == "hidden":
            groups = list(pool.map(partial(told, partial(hidden.rows, options=options)), paths))
            headers = ["model", "node", "target", "smallest found"]
        else:
            some = (n for n, entry in enumerate(planted.FAULTS) if re.search(given.only, entry[0]))
            groups = list(
                pool.map(partial(told, partial(planted.rows, given.models, options)), some)
            )
            headers = ["model", "fault", "target", "epaudit", *ALLCLOSE]
    print(tabulate(list(chain(*groups)), headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
