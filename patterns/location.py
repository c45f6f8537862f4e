"""Where in the user's source a node came from, and the comments that silence rules there."""

import linecache
import os
import re
from dataclasses import dataclass

import torch

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_IGNORE = re.compile(r"#\s*fixed-inductor:\s*ignore\[([^\]]*)\]")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_PATTERNS = os.path.dirname(__file__)
_LOWERING = os.path.join(os.path.dirname(_PATTERNS), "lowering")
_INTERNAL = tuple(folder + os.sep for folder in (os.path.dirname(torch.__file__), _PATTERNS, _LOWERING))


@dataclass(frozen=True)
class Location:
    """A line of source."""

    filename: str = "<unknown>"
    lineno: int = 0

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"

    @property
    def text(self) -> str:
        linecache.checkcache(self.filename)
        return linecache.getline(self.filename, self.lineno).strip()

    @property
    def ignored_rules(self) -> list[str]:
        """The names in this line's `# fixed-inductor: ignore[...]` comments."""
        return [name.strip() for names in _IGNORE.findall(self.text) for name in names.split(",")]

    def as_stack_entry(self) -> str:
        return f'  File "{self.filename}", line {self.lineno}, in <frame>\n    {self.text}\n'


def user_frames(stack_trace: str | None) -> list[Location]:
    """The frames of an FX stack trace, innermost first, without torch's and ours unless there are no others."""
    frames = [Location(name, int(line)) for name, line in reversed(_FRAME.findall(stack_trace or ""))]
    return [frame for frame in frames if not frame.filename.startswith(_INTERNAL)] or frames or [Location()]


def installed_name(filename: str) -> str | None:
    """The path of a library's file inside site-packages. None for any other file."""
    return match[1] if (match := _INSTALLED.match(filename)) else None
