"""Findings and gaps as text."""

from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.core.location import Location


def printable(text: str) -> str:
    """One line of a user's text, with control characters spelled out so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_finding(finding: Finding) -> str:
    problem, *notes = map(printable, finding.message.split("\n"))
    lines = [f"[{finding.rule}] {problem}", *_excerpt(finding), *(f"   = {note}" for note in notes)]
    return "\n".join(lines)


def format_gap(gap: Gap) -> str:
    return "\n".join([f"Not analysed ({gap.kind}): {printable(gap.reason)}", *_excerpt(gap)])


def _excerpt(item: Finding | Gap) -> list[str]:
    if not item.lineno:
        return []
    source = Location(item.filename, item.lineno).text
    return [f"  --> {printable(item.filename)}:{item.lineno}", *([f"   | {printable(source)}"] if source else [])]
