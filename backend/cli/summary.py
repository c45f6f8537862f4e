"""What `fixed-inductor run` ends with: text, JSON, or annotations for GitHub Actions."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location
from fixed_inductor.report import counted, format_diff, printable


@dataclass(frozen=True)
class Summary:
    """One process's run of a script."""

    graphs: int
    findings: list[Finding]
    not_analysed: list[Gap]
    exit_status: int
    #: None unless the process is one of several.
    rank: str | None
    #: What GitHub takes paths to be relative to.
    root: Path

    @property
    def passes_check(self) -> bool:
        return self.graphs > 0 and not self.findings and all(gap.kind != "rule failure" for gap in self.not_analysed)

    @property
    def verdict(self) -> str:
        if not self.graphs:
            return "nothing compiled"
        if self.findings:
            return "findings"
        return "incomplete" if self.not_analysed or self.exit_status else "clean"

    @property
    def headline(self) -> str:
        graphs, repaired = counted(self.graphs, "graph"), sum(finding.fixed for finding in self.findings)
        text = {
            "nothing compiled": "the script compiled nothing with Inductor in this process, so nothing was checked",
            "findings": f"{counted(len(self.findings), 'finding')} in {graphs}, {repaired} repaired",
            "incomplete": f"no findings in the {graphs} analysed",
            "clean": f"clean, no findings in {graphs}",
        }[self.verdict]
        if self.graphs and self.not_analysed:
            text += f"; {counted(len(self.not_analysed), 'place')} not analysed"
        if self.exit_status:
            text += f"; the script ended with status {self.exit_status}"
        return f"fixed-inductor{'' if self.rank is None else f' (rank {printable(self.rank)})'}: {text}."


def _text(summary: Summary, diff: bool) -> str:
    lines = ["", summary.headline]
    for finding in summary.findings:
        outcome = "Repaired" if finding.fixed else "Not repaired"
        lines.append(_line(finding, f"[{finding.rule}] {finding.problem} {outcome}."))
        lines += format_diff(finding) if diff else []
    lines += [_line(gap, f"not analysed ({gap.kind}): {gap.reason}") for gap in summary.not_analysed]
    return "\n".join(lines)


def _line(item: Finding | Gap, text: str) -> str:
    return printable(f"  {item.filename}:{item.lineno}: {text}" if item.lineno else f"  {text}")


def _json(summary: Summary, diff: bool) -> str:
    """One line, so that the output of several ranks is JSON Lines. It always has the diffs."""

    def record(item: Finding | Gap) -> dict[str, object]:
        return dataclasses.asdict(item) | {"source": Location(item.filename, item.lineno).text}

    return json.dumps(
        {
            "verdict": summary.verdict,
            "graphs": summary.graphs,
            "exit_status": summary.exit_status,
            "rank": int(summary.rank) if summary.rank and summary.rank.isdecimal() else None,
            "findings": [*map(record, summary.findings)],
            "not_analysed": [*map(record, summary.not_analysed)],
        }
    )


def _github(summary: Summary, diff: bool) -> str:
    lines = [""]  # A command must start a line, and the script may have left one open.
    for finding in summary.findings:
        message = [finding.problem, finding.outcome, finding.advice] + (format_diff(finding) if diff else [])
        lines.append(_annotation("warning", finding, finding.rule, message, summary.root))
    for gap in summary.not_analysed:
        level = "notice" if summary.graphs else "warning"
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
