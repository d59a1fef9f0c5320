"""The result of `epaudit selftest`, for the terminal and as the file to send."""

from rich.text import Text

from epaudit.records import SelfTest
from epaudit.report.markdown import escaped, fenced, fingerprint_markdown
from epaudit.report.terminal import audit_text, wrapped


def closing(result: SelfTest) -> str:
    """In one sentence."""
    if not result.trials:
        status = next((p for p in result.fingerprint.providers if p.name == result.provider), None)
        why = (
            "; ".join(filter(None, (status.reason, status.fix)))
            if status
            else "it is not installed"
        )
        return f"No trial was made, as {result.provider} does not start: {why}."
    held = sum(trial.holds for trial in result.trials)
    return f"{held} of {len(result.trials)} trials hold on {result.provider}."


def selftest_text(result: SelfTest) -> Text:
    """One line for each trial."""
    lines = [wrapped(t.claim, "holds  " if t.holds else "FAILS  ", " " * 7) for t in result.trials]
    return Text("\n").join([*lines, wrapped(closing(result), style="bold")]) + "\n"


def selftest_markdown(result: SelfTest) -> str:
    """With every audit, since one that passes is evidence too."""
    blocks = ["## epaudit selftest", escaped(closing(result))]
    blocks.append(fingerprint_markdown(result.fingerprint).strip())
    for trial in result.trials:
        blocks.append(f"### {'Holds' if trial.holds else 'Fails'}: {escaped(trial.claim)}")
        blocks += [fenced(audit_text(audit, not trial.holds).plain) for audit in trial.audits]
        blocks += [fenced(trial.error)] * bool(trial.error)
    return "\n\n".join(blocks) + "\n"
