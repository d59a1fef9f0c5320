"""One table of models and targets by environment, and what the failing environments share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from epaudit.records import Audit, TargetResult, Verdict
from epaudit.report.facts import audit_facts, telling_facts
from epaudit.report.tables import Table

Row = tuple[tuple[str, str], str]  # the model's name and hash, and the target


@dataclass
class _Column:
    facts: dict[str, str]
    machine: str = ""  # its kind, in a cluster
    cells: dict[Row, TargetResult] = field(default_factory=dict)

    def takes(self, facts: dict[str, str], rows: set[Row]) -> bool:
        """A library that one audit did not load is no difference. A GPU that it lacks is."""
        agree = all(self.facts.get(name, value) == value for name, value in facts.items())
        return (
            agree
            and ("driver" in facts) == ("driver" in self.facts)
            and rows.isdisjoint(self.cells)
        )


class Across(Struct, frozen=True):
    verdicts: Table
    environments: Table  # only the facts in which they differ
    hints: list[str]
    legend: list[str]  # the kind of machine of each column


def across(audits: Sequence[Audit]) -> Across:
    columns: list[_Column] = []
    for audit in audits:
        facts = audit_facts(audit)
        cells = {
            (
                _key(audit),
                result.target.partition("@")[0] if _one_env(audit) else result.target,
            ): result
            for result in audit.results
        }
        same = (c for c in columns if c.machine == audit.machine)
        if (
            column := next((c for c in same if c.machine or c.takes(facts, set(cells))), None)
        ) is None:
            columns.append(column := _Column({}, audit.machine))
        column.facts |= facts
        column.cells |= cells
    names = [f"env {number}" for number in range(1, len(columns) + 1)]
    models = {_key(audit): _key(audit)[0] for audit in audits}
    counts = Counter(models.values())
    titles = {
        key: f"{name} ({key[1][:8]})" if counts[name] > 1 else name for key, name in models.items()
    }
    order = list(models)
    rows = sorted(
        dict.fromkeys(row for c in columns for row in c.cells), key=lambda row: order.index(row[0])
    )
    verdicts = [
        [titles[row[0]], row[1], *(_cell(c.cells.get(row)) for c in columns)] for row in rows
    ]
    fields = dict.fromkeys(name for column in columns for name in column.facts)
    values = [[name, *(column.facts.get(name, "-") for column in columns)] for name in fields]
    return Across(
        Table(["model", "target", *names], verdicts),
        Table(["", *names], [row for row in values if len(set(row[1:])) > 1]),
        [
            f"{titles[row[0]]} on {row[1]} {hint}"
            for row in rows
            if (hint := _hint(row, columns, names))
        ],
        [f"{name}: {c.machine}" for name, c in zip(names, columns, strict=True) if c.machine],
    )


def _key(audit: Audit) -> tuple[str, str]:
    return audit.name or audit.model.name, audit.model.sha256


def _one_env(audit: Audit) -> bool:
    """Whether the targets are told apart without their environments."""
    return len({result.target.partition("@")[0] for result in audit.results}) == len(audit.results)


def _cell(result: TargetResult | None) -> str:
    if result is None:
        return "-"
    if result.accepted:
        return f"{result.verdict} (known)"
    if result.history and result.history.too_slow:
        return f"{result.verdict} (slow)"
    return (
        f"{result.verdict} (TF32)"
        if result.cause and result.cause.kind == "tf32"
        else result.verdict
    )


def _hint(row: Row, columns: list[_Column], names: list[str]) -> str:
    seen = {name: c for name, c in zip(names, columns, strict=True) if row in c.cells}
    ran = {name: c for name, c in seen.items() if c.cells[row].verdict is not Verdict.SKIPPED}
    failing = {name: c.facts for name, c in ran.items() if not c.cells[row].verdict.clean}
    passing = [c.facts for name, c in ran.items() if name not in failing]
    if not failing or not passing:
        return ""
    shared = ", ".join(
        f"{name} {value}" for name, value in telling_facts(failing.values(), passing).items()
    )
    where = f"fails in {', '.join(failing)}"
    return (
        f"{where}. Only there: {shared}."
        if shared
        else f"{where}, and no single fact sets that apart."
    )
