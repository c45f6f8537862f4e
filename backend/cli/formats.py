"""A summary as text, as JSON, or as annotations for GitHub Actions."""

import dataclasses
import json
import math
from collections.abc import Callable

from fixed_inductor.cli.github import annotations
from fixed_inductor.cli.summary import Summary
from fixed_inductor.measure.sanitizer.events import Event
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location
from fixed_inductor.report import format_diff, format_evidence, printable


def _text(summary: Summary, diff: bool) -> str:
    def line(item: Finding | Gap, text: str) -> str:
        at = Location(item.filename, item.lineno)
        caller = summary.outcome.callers.get(at) if isinstance(item, Finding) else None
        return printable(f"  {f'{at}: ' if at.lineno else ''}{text}{f' Reached from {caller}.' if caller else ''}")

    lines = ["", summary.headline, *map(printable, summary.remarks)]
    for finding in summary.findings:
        outcome = "Repaired." if finding.fixed else "Not repaired."
        outcome = outcome if summary.outcome.events is None else finding.outcome
        sentences = filter(None, (finding.problem, format_evidence(finding.evidence), outcome))
        lines.append(line(finding, f"[{finding.rule}] {' '.join(sentences)}"))
        lines += format_diff(finding) if diff else []
    lines += [line(gap, f"not analysed ({gap.kind}): {gap.reason}") for gap in summary.outcome.not_analysed]
    return "\n".join([*lines, *filter(None, [summary.outcome.conclusion])])


def _json(summary: Summary, diff: bool) -> str:
    """One line, so that the output of several ranks is JSON Lines. It always has the diffs."""

    def record(item: Finding | Event | Gap) -> dict[str, object]:
        caller = summary.outcome.callers.get(at := Location(item.filename, item.lineno))
        return dataclasses.asdict(item, dict_factory=_finite) | {
            "source": at.text,
            "caller": caller and dataclasses.asdict(caller),
        }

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
            "module_calls": outcome.module_calls and outcome.module_calls._asdict(),
            "notes": summary.notes,
            **({} if outcome.events is None else {"events": [*map(record, outcome.events)]}),
            **({} if outcome.patch is None else {"patch": outcome.patch}),
        }
    )


def _finite(fields: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no number for infinity, so that is the string "inf"."""
    return {name: str(x) if isinstance(x, float) and not math.isfinite(x) else x for name, x in fields}


#: Each takes the summary, and whether to show diffs.
FORMATS: dict[str, Callable[[Summary, bool], str]] = {"text": _text, "json": _json, "github": annotations}
