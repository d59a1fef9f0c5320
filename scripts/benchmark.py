"""Measure epaudit. docs/performance.md says how to get the models.

    python scripts/benchmark.py models                  # every part that needs no GPU or cluster
    python scripts/benchmark.py models providers gpu    # some parts

The tools take turns, after one run each that is not counted, and medians are reported.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import Bench, Row
from benchmarks.capture import capture
from benchmarks.gpu import gpu
from benchmarks.polygraphy import culprit, providers
from benchmarks.repairs import repairs
from benchmarks.scale import large, nodes, samples, start, steps
from benchmarks.sentences import sentences
from benchmarks.suites import cluster, suite
from benchmarks.tensorrt import tensorrt, tensorrt_culprit
from tabulate import tabulate

USUAL = (providers, culprit, capture, suite, large, samples, nodes, steps, start)
PARTS = {
    part.__name__: part
    for part in (*USUAL, cluster, gpu, repairs, sentences, tensorrt, tensorrt_culprit)
}


def _told(row: Row) -> Row:
    """A long benchmark shows each row as it ends."""
    print(*row.values(), sep="  ", file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cluster", metavar="ADDRESS", default="auto", help="for that part")
    parser.add_argument("--env", default="", help="with TensorRT and Polygraphy, for those parts")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            given.models.absolute(), Path(folder), given.repeats, given.cluster, given.env
        )
        for part in [PARTS[name] for name in given.parts] or USUAL:
            table = tabulate(list(map(_told, part(bench))), "keys", "github", disable_numparse=True)
            print(f"{part.__name__}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
