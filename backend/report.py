"""Findings and gaps as text."""

import difflib
import math
from collections.abc import Sequence

from fixed_inductor.passes.review import Evidence, Finding, Gap
from fixed_inductor.patterns.location import Location


def printable(text: str) -> str:
    """One line of a user's text, with control characters spelled out so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns aligned on the left. The last cell of a row may run on past its column."""
    widths = [max((len(row[i]) for row in rows if i < len(row) - 1), default=0) for i in range(max(map(len, rows)))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_evidence(evidence: Evidence | None) -> str:
    if evidence is None:
        return ""
    errors = [_error(x) for x in (evidence.error_before, evidence.error_after) if x is not None]
    text = f"It {'shows' if evidence.manifest else 'does not show'} on these inputs: the error is "
    text += ", and after the repair ".join(errors) + "."
    return text if evidence.headroom is None else f"{text} The headroom is {evidence.headroom:.3g}x."


def _error(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "not finite"


def format_conclusion(findings: Sequence[Finding], gaps: Sequence[Gap]) -> str:
    """What the evidence comes to, in a sentence or two."""
    if not findings:
        return "No findings in the code that was analysed." if gaps else "No findings."
    measured = [finding.evidence for finding in findings if finding.evidence]
    shown, hidden = [x for x in measured if x.manifest], [x for x in measured if not x.manifest]
    least = min((x.headroom for x in hidden if x.headroom is not None), default=None)
    groups = [
        (len(shown), "with wrong results on these inputs"),
        (len(hidden), "with no effect on these results" + ("" if least is None else f" (least headroom {least:.3g}x)")),
        (len(findings) - len(measured), "that could not be measured"),
    ]
    text = f"{counted(len(findings), 'finding')}: {', '.join(f'{count} {words}' for count, words in groups if count)}."
    return f"{text} Some code was not analysed." if gaps else text


def format_report(findings: Sequence[Finding], gaps: Sequence[Gap], diff: bool = False) -> list[str]:
    """Paragraphs."""
    return [*(format_finding(x, diff) for x in findings), *map(format_gap, gaps), format_conclusion(findings, gaps)]


def format_diff(finding: Finding) -> list[str]:
    return [f"     {printable(line)}" for line in finding.diff.splitlines()]


def sentences(finding: Finding) -> list[str]:
    return list(filter(None, (finding.problem, format_evidence(finding.evidence), finding.outcome, finding.advice)))


def format_finding(finding: Finding, diff: bool = False, *, source: bool = True) -> str:
    problem, *notes = map(printable, sentences(finding))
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
