"""Findings and gaps as text."""

import difflib
from collections.abc import Sequence

from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location


def printable(text: str) -> str:
    """One line of a user's text, with control characters spelled out so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns aligned on the left. The last cell of a row may run on past its column."""
    widths = [max((len(row[i]) for row in rows if i < len(row) - 1), default=0) for i in range(max(map(len, rows)))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_diff(finding: Finding) -> list[str]:
    return [f"     {printable(line)}" for line in finding.diff.splitlines()]


def format_finding(finding: Finding, diff: bool = False, *, source: bool = True) -> str:
    problem, *notes = map(printable, filter(None, (finding.problem, finding.outcome, finding.advice)))
    lines = [f"[{finding.rule}] {problem}", *format_excerpt(finding.filename, finding.lineno, source)]
    lines += [f"   = {note}" for note in notes]
    return "\n".join(lines + format_diff(finding) if diff else lines)


def format_gap(gap: Gap, *, source: bool = True) -> str:
    heading = f"Not analysed ({gap.kind}): {printable(gap.reason)}"
    return "\n".join([heading, *format_excerpt(gap.filename, gap.lineno, source)])


def format_unknown_name(name: str, rules: Sequence[str]) -> str:
    if not name:
        return "This comment names no rule, so it silences nothing. Write ignore[RULE]."
    hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, rules, n=1))
    return f"This comment names {name!r}, which is no rule of this backend, so that name silences nothing.{hint}"


def format_excerpt(filename: str, lineno: int, with_source: bool = True) -> list[str]:
    if not lineno:
        return []
    source = Location(filename, lineno).text if with_source else ""
    return [f"  --> {printable(filename)}:{lineno}", *([f"   | {printable(source)}"] if source else [])]
