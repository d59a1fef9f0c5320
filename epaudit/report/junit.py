"""JUnit XML for CI. A case passes only where the exit code would."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

from epaudit.records import Audit, Verdict
from epaudit.report.accuracy import decision_text
from epaudit.report.details import detail_lines
from epaudit.report.words import printable, title_of


def audit_junit(audits: Sequence[Audit], errors: Mapping[str, str] | None = None) -> str:
    """`errors` are the messages of the files that could not be audited."""
    root = ElementTree.Element("testsuites", name="epaudit")
    for audit, name in zip(audits, _names(audits), strict=True):
        suite = ElementTree.SubElement(
            root, "testsuite", name=printable(name), timestamp=audit.created
        )
        for result in audit.results:
            if result.verdict is Verdict.SKIPPED:
                outcome = "error" if result.required else "skipped"
            else:
                outcome = "failure" if not result.passes else "skipped" * result.accepted
            details = "\n".join(
                printable(f"{line.label}: {line.text}") for line in detail_lines(result)
            )
            message = f"{result.verdict}: {result.reason}"
            if result.accuracy and result.decision:
                message = f"{result.target} {decision_text(result.accuracy)}"
            _case(suite, result.target, outcome, message, details)
        if audit.exit_code and suite.find("*/failure") is None and suite.find("*/error") is None:
            _case(suite, "audit", "error", audit.conclusion)
    for name, message in (errors or {}).items():
        _case(
            ElementTree.SubElement(root, "testsuite", name=printable(name)),
            "audit",
            "error",
            message,
        )
    for element in (root, *root):
        tags = {"tests": "testcase", "failures": "failure", "errors": "error"}
        tags |= {} if element is root else {"skipped": "skipped"}  # as the schemas have it
        for key, tag in tags.items():
            element.set(key, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _names(audits: Sequence[Audit]) -> Iterator[str]:
    """A CI merges the cases of two suites with one name."""
    counts, seen = Counter(map(title_of, audits)), Counter[str]()
    for audit in audits:
        name = title_of(audit)
        seen[name := f"{name} ({audit.model.sha256[:8]})" if counts[name] > 1 else name] += 1
        yield name + f" {seen[name]}" * (seen[name] > 1)


def _case(
    suite: ElementTree.Element, name: str, outcome: str, message: str, details: str = ""
) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=suite.get("name", ""), name=printable(name)
    )
    if outcome:
        ElementTree.SubElement(case, outcome, message=printable(message)).text = details
