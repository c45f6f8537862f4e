"""The `# fixed-inductor: ignore[...]` comments of a source file."""

import contextlib
import io
import linecache
import re
import tokenize
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_IGNORE = re.compile(r"#\s*fixed-inductor:\s*ignore\b(?:\[([^\]]*)\])?")


class Ignored(NamedTuple):
    """One name in a comment, and the comment's line. The name is empty if the comment has none."""

    name: str
    lineno: int


#: By file, the list of lines that `linecache` had, which it replaces when the file changes, and their comments.
_parsed: dict[str, tuple[list[str], Mapping[int, Sequence[Ignored]]]] = {}


def ignored_in(filename: str) -> Mapping[int, Sequence[Ignored]]:
    """By line. A comment holds for all of its statement, and the head of a block is a statement apart from its body."""
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)
    if filename not in _parsed or _parsed[filename][0] is not lines:
        _parsed[filename] = lines, _parse("".join(lines))
    return _parsed[filename][1]


def _parse(source: str) -> Mapping[int, Sequence[Ignored]]:
    if not _IGNORE.search(source):
        return {}
    lines: dict[int, Sequence[Ignored]] = {}
    start, found = 0, list[Ignored]()
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # The file may have been edited since it was imported.
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            lineno = token.start[0]
            if token.type == tokenize.NEWLINE:
                lines |= dict.fromkeys(range(start, lineno + 1), found) if found else {}
                start, found = 0, []
            elif token.type == tokenize.COMMENT and start:
                names = (name for listed in _IGNORE.findall(token.string) for name in listed.split(","))
                found += [Ignored(name.strip(), lineno) for name in names]
            elif token.type not in (tokenize.COMMENT, tokenize.NL):
                start = start or lineno
    return lines
