"""Where in the user's source a node came from, and the comments that silence rules there."""

import linecache
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from fixed_inductor.patterns.comments import Ignored, ignored_in

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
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
    def ignored(self) -> Sequence[Ignored]:
        """What the `# fixed-inductor: ignore[...]` comments of this line's statement name."""
        return ignored_in(self.filename).get(self.lineno, ())

    @property
    def ignored_rules(self) -> list[str]:
        return [each.name for each in self.ignored]

    def as_stack_entry(self) -> str:
        return f'  File "{self.filename}", line {self.lineno}, in <frame>\n    {self.text}\n'


def user_frames(stack_trace: str | None) -> list[Location]:
    """The frames of an FX stack trace, innermost first, without torch's and ours unless there are no others."""
    frames = [Location(name, int(line)) for name, line in reversed(_FRAME.findall(stack_trace or ""))]
    return [frame for frame in frames if not frame.filename.startswith(_INTERNAL)] or frames or [Location()]


def nodes_of(gm: GraphModule) -> Iterator[Node]:
    """Also those of its subgraphs."""
    return (node for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes)


def stacks_of(gm: GraphModule) -> list[list[Location]]:
    """The distinct `user_frames` of its nodes."""
    return [*map(user_frames, dict.fromkeys(node.stack_trace for node in nodes_of(gm)))]


def installed_name(filename: str) -> str | None:
    """The path of a library's file inside site-packages. None for any other file."""
    return match[1] if (match := _INSTALLED.match(filename)) else None
