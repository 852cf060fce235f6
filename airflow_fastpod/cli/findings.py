"""What `doctor` and `diff` have to say, and how it is printed."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from airflow_fastpod.cli import output

Level = Literal["ok", "warning", "fault"]
_STYLES = {"ok": "green", "warning": "yellow", "fault": "red"}


class Finding(NamedTuple):
    level: Level
    subject: str
    message: str
    mend: str = ""


def show(findings: list[Finding], *, as_json: bool, headline: str = "", **facts: object) -> int:
    """Print the findings, and return the exit status."""
    counts = Counter(finding.level for finding in findings)
    if as_json:
        output.print_json({"ok": not counts["fault"], **facts, "findings": [f._asdict() for f in findings]})
    else:
        console = output.console()
        for level, subject, message, mend in findings:
            console.print(
                output.text(f"{level:<8}", _STYLES[level]) + output.text(f"{subject}: {message}"), soft_wrap=True
            )
            if mend:
                console.print(output.text(f"        To mend: {mend}"), soft_wrap=True)
        console.print(f"{headline}Faults: {counts['fault']}. Warnings: {counts['warning']}.", style="bold")
    return int(bool(counts["fault"]))
