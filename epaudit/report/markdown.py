"""Text to paste into an issue, in the fields and order of the tracker's own form."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tabulate import tabulate

from epaudit.base import EpauditError
from epaudit.records import Audit, Audits, Fingerprint, Runtime, TargetResult, Verdict
from epaudit.report import details, overview, tables, words
from epaudit.report.across import across
from epaudit.report.facts import audit_facts, facts_of, provider_versions
from epaudit.report.outcome import concluded, upgrade_table, versions
from epaudit.report.tables import Table
from epaudit.report.words import Line, clipped, printable

TEMPLATES = ("onnxruntime", "tensorrt")
MAX_BYTES = 60_000  # GitHub takes 65,536 characters, and the user will add some
_LONGEST = 1000  # characters of one line
_PLATFORMS = {"Linux": "Linux", "Windows": "Windows", "Darwin": "Mac"}
_ARCHITECTURES = {
    "x86_64": "X64",
    "amd64": "X64",
    "aarch64": "ARM64",
    "arm64": "ARM64",
    "x86": "X86",
    "i686": "X86",
    "armv7l": "ARM32",
    "ppc64le": "IBM Power",
}
_PROVIDERS = {
    "CPU": "Default CPU",
    "Tensorrt": "TensorRT",
    "NvTensorRTRTX": "TensorRT",
    "Dml": "DirectML",
    **{name: name for name in ("CUDA", "OpenVINO", "CoreML", "MIGraphX")},
}
_OTHER = "Other / Unknown"


def escaped(text: str) -> str:
    text = re.sub(
        r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", clipped(printable(text), _LONGEST)
    )
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"(?<!\w)@(?=\w)", "@&#8203;", text)  # or it would notify a stranger


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    lines = (clipped(printable(line), 4 * _LONGEST) for line in text.splitlines())
    return "\n".join([fence, *lines, fence])


def _table(table: Table) -> str:
    rows = [[escaped(clipped(cell, 200)) for cell in row] for row in table.rows]
    return tabulate(rows, list(map(escaped, table.headers)), "github", disable_numparse=True)


def _bullets(lines: Iterable[Line]) -> str:
    return "\n".join(f"- **{escaped(label)}:** {escaped(text)}" for label, text, _ in lines)


def _facts(facts: dict[str, str]) -> str:
    return _table(Table(["Environment", ""], [list(pair) for pair in facts.items()]))


def check_template(template: str) -> None:
    if template and template not in TEMPLATES:
        raise EpauditError(f"there is no template {template!r}; use {' or '.join(TEMPLATES)}")


def audit_markdown(
    audits: Sequence[Audit],
    template: str = "",
    bundled: Sequence[str] = (),
    errors: Mapping[str, str] | None = None,
) -> str:
    """`bundled` are blocks that say how to reproduce from the bundle that this text is in.

    Without a `template`, the form is that of the tracker where the report belongs.
    """
    check_template(template)
    found = concluded(audits, errors)
    if len(audits) != 1 or found.errors or (audits[0].name and audits[0].upgrade):
        return _fitted([f"### {escaped(found.conclusion)}"], _several(found), [])
    (audit,) = audits
    if (template or _runtime_name(audit)) == "tensorrt":
        return _fitted(["## Description"], _description(audit), _tensorrt_fields(audit, bundled))
    return _fitted(
        ["### Describe the issue"], _description(audit), _onnxruntime_fields(audit, bundled)
    )


def fingerprint_markdown(machine: Fingerprint) -> str:
    unknown = {name: f"unavailable ({why})" for name, why in machine.unavailable.items()}
    states = [
        [p.name, "starts" if p.started else f"does not start: {p.reason}", p.fix]
        for p in machine.providers
    ]
    blocks = [
        _facts(facts_of(machine) | unknown | {"epaudit": machine.epaudit}),
        _table(Table(["Provider", "State", "Fix"], states)) if states else "",
        _bullets(
            Line("warning", f"{finding.cause}; {finding.fix}") for finding in machine.findings
        ),
    ]
    return _fitted([], blocks, [])


def _fitted(head: list[str], body: Iterable[str], tail: list[str]) -> str:
    """The form's fields always stay. Of the body, whole blocks are left out to fit."""
    room = MAX_BYTES - sum(len(block.encode()) + 2 for block in (*head, *tail)) - 200
    kept = _within(body, room)
    return "\n\n".join(filter(None, [*head, *kept, *tail])) + "\n"


def _within(blocks: Iterable[str], room: int) -> list[str]:
    kept, shortened = [], False
    for block in filter(None, blocks):
        if (size := len(block.encode()) + 2) <= room:
            kept.append(block)
            room -= size
        else:
            shortened = True
    notice = "Some details are left out to fit GitHub's limit. The audit's JSON has them all."
    return kept + [notice] * shortened


def _several(found: Audits) -> Iterator[str]:
    """An upgrade has a row for each model first, and the table across machines if there are any."""
    audits, machines = found.audits, across(found.audits)
    is_upgrade, differ = any(audit.upgrade for audit in audits), bool(machines.environments.rows)
    shown = [upgrade_table(found)] * is_upgrade
    shown += [machines.verdicts] * (not is_upgrade or differ or len(machines.legend) > 1)
    for table in shown:
        yield "#### Across environments" * (table is machines.verdicts and bool(table.rows))
        for start in range(0, len(table.rows), 100):
            yield _table(Table(table.headers, table.rows[start : start + 100]))
    yield "\n".join(f"- {escaped(line)}" for line in (*machines.legend, *machines.hints[:50]))
    if differ or (len(audits) > 1 and not is_upgrade):
        yield _table(machines.environments) if differ else "The environments do not differ."
    yield _bullets(Line(name, why) for name, why in found.errors.items() if not is_upgrade)
    for audit in audits:
        for result in audit.results:
            if result.verdict.needs_explaining:
                runtime = result.runtime
                where = f", {runtime.package} {runtime.version}" if runtime else ""
                yield from _details(result, f"{words.title_of(audit)} on {result.target}{where}")


def _description(audit: Audit) -> Iterator[str]:
    yield escaped(words.titled(audit, audit.conclusion))
    head = [*overview.model_lines(audit.model, audit.original), Line("reference", audit.reference)]
    head += overview.application_lines(audit)
    head += [Line("upgrade", versions([audit]))] if audit.upgrade else []
    yield _bullets([*head, *(Line("changed", line) for line in overview.change_lines(audit))])
    yield _table(tables.target_table(audit))
    yield escaped(tables.legend(audit))
    for title, result in details.sections(audit):
        yield from _details(result, title)
    yield _bullets(overview.audit_lines(audit))


def _details(result: TargetResult, title: str) -> Iterator[str]:
    if not (lines := details.detail_lines(result)):
        return
    yield f"#### {escaped(title)}"
    yield _bullets(line for line in lines if not line.code)
    leads = {"again": "To see it again", "flags": "As epaudit's flags"}
    for line in (each for each in lines if each.code):
        lead = leads.get(line.label, f"This {line.label} was run, and works")
        yield f"{lead}:\n\n{fenced(line.text)}"
    if result.outputs and not result.verdict.clean:
        yield _table(tables.output_table(result, 10))
        yield _table(values) if (values := tables.values_table(result)).rows else ""
    if result.verdict is Verdict.FAILED and result.log:
        yield fenced(result.log)


def _reproduction(audit: Audit, bundled: Sequence[str]) -> list[str]:
    settings = [
        Line(
            r.target,
            ", ".join([*_assigned(r.options | r.variables), *overview.settings(r)])
            or "default options",
        )
        for r in _subjects(audit)[:5]
    ]
    hint = f"`--bundle fault.zip` writes a script that needs only numpy and {_runtime_name(audit)}."
    return [
        *(_within(bundled, MAX_BYTES // 2) or [hint]),
        fenced(audit.command) if audit.command else "",
        _bullets(
            [
                *(
                    Line("input", clipped(line, 300))
                    for line in overview.input_lines(audit, 10)[:20]
                ),
                *settings,
            ]
        ),
    ]


def _assigned(values: Mapping[str, str | None]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items() if value is not None]


def _subjects(audit: Audit) -> list[TargetResult]:
    """The targets that the report is about."""
    wrong = [result for result in audit.results if result.verdict.needs_explaining]
    return wrong or [r for r in audit.results if r.verdict.clean] or list(audit.results)


def _runtime_name(audit: Audit) -> str:
    """TensorRT, where ONNX Runtime has no part in what the report is about."""
    are_native = [bool(r.runtime and r.runtime.is_tensorrt) for r in _subjects(audit)]
    return "tensorrt" if are_native and all(are_native) else "onnxruntime"


def _onnxruntime_of(audit: Audit) -> Runtime | None:
    """That of the targets, or else the reference's."""
    runtimes = (*(result.runtime for result in _subjects(audit)), audit.fingerprint.runtime)
    return next((each for each in runtimes if each and not each.is_tensorrt), None)


def _onnxruntime_fields(audit: Audit, bundled: Sequence[str]) -> list[str]:
    machine, subjects = audit.fingerprint, _subjects(audit)
    runtime = _onnxruntime_of(audit)
    forms = (_PROVIDERS.get(r.provider.removesuffix("ExecutionProvider"), _OTHER) for r in subjects)
    versions = (
        ", ".join(f"{k} {v}" for k, v in provider_versions(runtime).items()) if runtime else ""
    )
    is_release = (
        runtime and runtime.package in runtime.packages and re.fullmatch(r"[\d.]+", runtime.version)
    )
    fields = {
        "Urgency": "",
        "Platform": _PLATFORMS.get(machine.platform, _OTHER),
        "OS Version": machine.os,
        "ONNX Runtime Installation": "Released Package" if is_release else _OTHER,
        "ONNX Runtime Version or Commit ID": f"{runtime.version} ({runtime.package})"
        if runtime
        else "",
        "ONNX Runtime API": "Python",
        "Architecture": _ARCHITECTURES.get(machine.architecture.lower(), _OTHER),
        "Execution Provider": ", ".join(dict.fromkeys(forms)),
        "Execution Provider Library Version": versions or "That of ONNX Runtime",
    }
    return [
        "### To reproduce",
        *_reproduction(audit, bundled),
        *(f"### {name}\n\n{escaped(value) or '_No response_'}" for name, value in fields.items()),
        _facts(audit_facts(audit) | {"epaudit": machine.epaudit}),
    ]


def _tensorrt_fields(audit: Audit, bundled: Sequence[str]) -> list[str]:
    machine, subjects = audit.fingerprint, _subjects(audit)
    runtime = next((r.runtime for r in subjects if r.runtime), machine.runtime)
    libraries, ort = runtime.libraries if runtime else {}, _onnxruntime_of(audit)
    fields = {
        "TensorRT Version": libraries.get("tensorrt")
        or libraries.get("tensorrt-rtx", "not loaded"),
        "NVIDIA GPU": ", ".join(f"{g.name} (SM {g.compute_capability})" for g in machine.gpus)
        or "none",
        "NVIDIA Driver Version": machine.driver or "none",
        "CUDA Version": libraries.get("cuda", "not loaded"),
        "CUDNN Version": libraries.get("cudnn", "not loaded"),
        "Operating System": machine.os,
        "Python Version": runtime.python if runtime else "",
        "Tensorflow Version": "not used",
        "PyTorch Version": "not used",
        "Baremetal or Container": "container" if machine.container else "baremetal",
        "ONNX Runtime Version": f"{ort.version} ({ort.package})" if ort else "",
    }
    return [
        "## Environment",
        *(f"**{name}**: {escaped(value)}" for name, value in fields.items()),
        "## Relevant Files",
        f"**Model link**: {escaped(overview.model_line(audit.model))}",
        "## Steps To Reproduce",
        "**Commands or scripts**:",
        *_reproduction(audit, bundled),
        "**Have you tried the latest release?**: _fill in_",
        f"**Can this model run on other frameworks?** Yes: {escaped(audit.reference)}.",
    ]
