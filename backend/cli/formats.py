"""A summary as text, as JSON, or as annotations for GitHub Actions."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from fixed_inductor.cli.summary import Summary
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location
from fixed_inductor.report import format_diff, printable


def _text(summary: Summary, diff: bool) -> str:
    lines = ["", summary.headline, *map(printable, summary.notes)]
    for finding in summary.findings:
        outcome = "Repaired" if finding.fixed else "Not repaired"
        lines.append(_line(finding, f"[{finding.rule}] {finding.problem} {outcome}."))
        lines += format_diff(finding) if diff else []
    lines += [_line(gap, f"not analysed ({gap.kind}): {gap.reason}") for gap in summary.outcome.not_analysed]
    return "\n".join(lines)


def _line(item: Finding | Gap, text: str) -> str:
    return printable(f"  {item.filename}:{item.lineno}: {text}" if item.lineno else f"  {text}")


def _json(summary: Summary, diff: bool) -> str:
    """One line, so that the output of several ranks is JSON Lines. It always has the diffs."""

    def record(item: Finding | Gap) -> dict[str, object]:
        return dataclasses.asdict(item) | {"source": Location(item.filename, item.lineno).text}

    outcome = summary.outcome
    return json.dumps(
        {
            "verdict": summary.verdict,
            f"{outcome.unit}s": outcome.count,
            "exit_status": outcome.exit_status,
            "rank": int(summary.rank) if summary.rank and summary.rank.isdecimal() else None,
            "findings": [*map(record, summary.findings)],
            "accepted": [*map(record, summary.accepted)],
            "not_analysed": [*map(record, outcome.not_analysed)],
            "notes": summary.notes,
            **({} if outcome.patch is None else {"patch": outcome.patch}),
        }
    )


def _github(summary: Summary, diff: bool) -> str:
    lines = [""]  # A command must start a line, and the script may have left one open.
    for finding in summary.findings:
        message = [finding.problem, finding.outcome, finding.advice] + (format_diff(finding) if diff else [])
        lines.append(_annotation("warning", finding, finding.rule, message, summary.root))
    for gap in summary.outcome.not_analysed:
        level = "notice" if summary.outcome.count else "warning"
        lines.append(_annotation(level, gap, f"not analysed ({gap.kind})", [gap.reason], summary.root))
    return "\n".join([*lines, summary.headline])


def _annotation(level: str, item: Finding | Gap, title: str, message: list[str], root: Path) -> str:
    def escape(text: str, special: str = "%") -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in printable(text))

    path = Path(item.filename)
    place = {"file": path.relative_to(root) if path.is_relative_to(root) else path, "line": item.lineno}
    properties = (place if item.lineno else {}) | {"title": f"fixed-inductor {title}"}
    header = ",".join(f"{key}={escape(str(value), '%:,')}" for key, value in properties.items())
    return f"::{level} {header}::{'%0A'.join(map(escape, message))}"


#: Each takes the summary, and whether to show diffs.
FORMATS: dict[str, Callable[[Summary, bool], str]] = {"text": _text, "json": _json, "github": _github}
