"""What every part shares: the models, a folder to work in, and tools that take turns."""

import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measuring import Command, Usage, measure, median

Row = dict[str, str]  # by its columns' headings

EPAUDIT: Command = (sys.executable, "-m", "epaudit")


@dataclass
class Bench:
    """`cluster` is the address of one that is running."""

    models: Path
    folder: Path
    repeats: int
    cluster: str = ""
    env: str = ""  # one with TensorRT, its provider and Polygraphy

    def compare(self, model: Path, *flags: str | Path) -> Command:
        return [*EPAUDIT, "compare", model, "--json", "audit.json", *flags]

    def once(self, *commands: Command, warm: bool = False) -> Usage:
        """With no report and, unless it is `warm`, an empty cache, as for a first audit."""
        (self.folder / "audit.json").unlink(missing_ok=True)
        cache = self.folder / "cache"
        if not warm:
            shutil.rmtree(cache, ignore_errors=True)
        variables = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
        return measure(commands, self.folder, variables | {"EPAUDIT_CACHE_DIR": str(cache)})

    def rows(self, work: str, tools: dict[str, list[Command]], repeats: int = 0) -> Iterator[Row]:
        """Medians. Unless `repeats` is given, a first run of each is not counted."""
        usages: dict[str, list[Usage]] = {tool: [] for tool in tools}
        for _, tool in itertools.product(range(repeats or self.repeats + 1), tools):
            usages[tool].append(self.once(*tools[tool]))
        for tool, some in usages.items():
            yield {"work": work, "tool": tool, **median(some[0 if repeats else 1 :]).cells()}

    def row(self, work: str, command: Command, repeats: int = 0) -> Row:
        """Of one command of epaudit's."""
        return next(self.rows(work, {"epaudit": [command]}, repeats))

    def read(self, name: str = "audit.json") -> Any:
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def found(self) -> Row:
        """What the last audit says of each target."""
        words = []
        for result in self.read()["results"]:
            culprit = result.get("culprit")
            size = f" ({len(culprit['nodes'])} nodes)" if culprit else ""
            words.append(f"{result['target']} {result['verdict']}{size}")
        return {"found": ", ".join(words)}
