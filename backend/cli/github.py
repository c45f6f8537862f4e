"""A summary as annotations for GitHub Actions."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fixed_inductor.cli.files import locked
from fixed_inductor.cli.summary import Summary
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location, installed_name
from fixed_inductor.report import counted, format_diff, printable, sentences

#: Of each level, GitHub shows this many for one step, and drops the rest without a word.
_LIMIT = 10


def annotations(summary: Summary, diff: bool) -> str:
    """Those over the limit are lines of the log. Those that another rank has printed are not printed again."""
    wanted = []
    for finding in summary.findings:
        message = [*sentences(finding), *(format_diff(finding) if diff else [])]
        wanted.append(("warning", *_annotation(finding, finding.rule, message, summary)))
    for gap in summary.outcome.not_analysed:
        level = "notice" if summary.outcome.count else "warning"
        wanted.append((level, *_annotation(gap, f"not analysed ({gap.kind})", [gap.reason], summary)))

    lines, left_out = [""], []  # A command must start a line, and the script may have left one open.
    with _printed_in_this_launch(summary) as printed:
        levels = Counter(entry.partition(" ")[0] for entry in printed)
        for level, plain, command in wanted:
            if (entry := f"{level} {plain}") in printed:
                continue
            printed.append(entry)
            levels[level] += 1
            if levels[level] <= _LIMIT:
                lines.append(f"::{level} {command}")
            else:
                left_out.append(f"  - {plain}")
    if left_out:
        lines += [f"{counted(len(left_out), 'annotation')} left out, since GitHub shows {_LIMIT} a level:", *left_out]
    return "\n".join([*lines, summary.headline, *map(printable, summary.remarks)])


def _annotation(item: Finding | Gap, title: str, message: list[str], summary: Summary) -> tuple[str, str]:
    """As plain text, and as what follows the level in a command."""

    def escape(text: str, special: str = "%") -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in printable(text))

    at, library = Location(item.filename, item.lineno), installed_name(item.filename)
    plain = printable(f"{at}: {title}: {message[0]}")
    shown = summary.outcome.callers.get(at, Location() if library else at)
    if shown != at:
        message = [*message, f"In {library or at.filename}:{at.lineno}: {at.text}"]
    path = Path(shown.filename).resolve()
    place = {
        "file": path.relative_to(summary.root) if path.is_relative_to(summary.root) else path,
        "line": shown.lineno,
    }
    properties = (place if shown.lineno else {}) | {"title": f"fixed-inductor {title}"}
    header = ",".join(f"{key}={escape(str(value), '%:,')}" for key, value in properties.items())
    return plain, f"{header}::{'%0A'.join(map(escape, message))}"


@contextlib.contextmanager
def _printed_in_this_launch(summary: Summary) -> Iterator[list[str]]:
    """A list that the ranks on one machine share, in the folder that torchrun makes for each launch."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if summary.rank is None or not error_file or not (folder := Path(error_file).parent.parent).is_dir():
        yield []
        return
    path = folder / "fixed-inductor-annotations.txt"
    with locked(folder):
        printed = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        yield printed
        path.write_text("\n".join(printed), encoding="utf-8")
