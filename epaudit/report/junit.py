"""JUnit XML for CI. A case passes only where the exit code would."""

from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from epaudit.records import Audit, Verdict
from epaudit.report.words import detail_lines, printable


def audit_junit(audits: Sequence[Audit], errors: Mapping[str, str] | None = None) -> str:
    """`errors` are the messages of the files that could not be audited."""
    root = ElementTree.Element("testsuites", name="epaudit")
    for audit in audits:
        suite = ElementTree.SubElement(
            root, "testsuite", name=printable(audit.model.name), timestamp=audit.created
        )
        for result in audit.results:
            if result.verdict is Verdict.SKIPPED:
                outcome = "error" if result.required else "skipped"
            else:
                outcome = "" if result.verdict.clean else "failure"
            details = "\n".join(
                printable(f"{line.label}: {line.text}") for line in detail_lines(result)
            )
            _case(suite, result.target, outcome, f"{result.verdict}: {result.reason}", details)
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
        for key, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(key, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _case(
    suite: ElementTree.Element, name: str, outcome: str, message: str, details: str = ""
) -> None:
    case = ElementTree.SubElement(
        suite, "testcase", classname=suite.get("name", ""), name=printable(name)
    )
    if outcome:
        ElementTree.SubElement(case, outcome, message=printable(message)).text = details
