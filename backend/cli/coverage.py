"""How many calls of modules the rules saw, and the names of the modules that ran eagerly."""

import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from torch import nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from fixed_inductor.cli.callers import Callers
from fixed_inductor.passes.review import Gap
from fixed_inductor.patterns.location import Location, nodes_of

_TORCH = os.path.dirname(nn.__file__) + os.sep
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class ModuleCalls(NamedTuple):
    analysed: int
    eager: int


class _Eager(NamedTuple):
    """A module whose `forward` ran eagerly. It is not kept alive: a script may delete a model to make room."""

    path: str
    kind: str
    at: Location


class Coverage:
    """An audience for `module_calls.watched`, which is also told of each graph."""

    def __init__(self, lines: Callers) -> None:
        self._lines = lines
        self._analysed = 0
        self._eager: Counter[_Eager] = Counter()
        #: By thread, the module calls in each graph of the frame being compiled. Then by the code that runs them.
        self._compiling: dict[int, list[int]] = defaultdict(list)
        self._calls_in: dict[CodeType, int] = {}
        #: A module's path is the class of the outermost module, and the attributes that lead to it from there.
        self._paths = WeakIdKeyDictionary()
        self._called_by: dict[_Eager, set[str]] = {}
        self._reach_a_graph: set[str] = set()

    def received(self, gm: GraphModule) -> None:
        calls = {call for node in nodes_of(gm) for call in node.meta.get("nn_module_stack") or ()}
        self._compiling[threading.get_ident()].append(len(calls))

    def compiled(self, code: CodeType) -> None:
        if graphs := self._compiling.pop(threading.get_ident(), None):
            self._calls_in[code] = sum(graphs) + (code.co_name == "forward")

    def runs_compiled(self, code: CodeType, callers: list[nn.Module]) -> None:
        if code in self._calls_in:
            self._analysed += self._calls_in[code]
            self._reach_a_graph.update(self._paths_of(callers))

    def runs_eagerly(self, module: nn.Module, forward: CodeType, callers: list[nn.Module]) -> None:
        *outer, path = self._paths_of([*callers, module])
        eager = _Eager(path, type(module).__name__, Location(forward.co_filename, forward.co_firstlineno))
        self._eager[eager] += 1
        if eager not in self._called_by:
            self._called_by[eager] = set(outer) - {path}
            self._lines.note([[eager.at]])

    @property
    def calls(self) -> ModuleCalls | None:
        """None if no module was seen."""
        eager = sum(count for module, count in self._eager.items() if not self._only_delegates(module))
        return ModuleCalls(self._analysed, eager) if self._analysed or eager else None

    @property
    def gaps(self) -> list[Gap]:
        """One for each group of like modules. A module that ran eagerly from end to end stands for those inside it."""
        whole = {module.path for module in self._called_by} - self._reach_a_graph
        groups: dict[tuple[str, Location, bool, str], list[str]] = defaultdict(list)
        for module, callers in self._called_by.items():
            if whole.isdisjoint(callers) and not self._only_delegates(module):
                path, kind, at = module
                groups[kind, at, path in whole, _INDEX.sub("", path)].append(path)
        gaps = []
        for (kind, at, is_whole, _), paths in groups.items():
            name = kind if paths == [kind] else f"{_joined(paths)} ({kind})"
            extent = "with all that it calls" if is_whole else "though some of what it calls was compiled"
            gaps.append(Gap("eager module", at.filename, at.lineno, f"{name} ran eagerly, {extent}"))
        return gaps

    def _only_delegates(self, module: _Eager) -> bool:
        """One of torch's that calls compiled code, as `Sequential` and DDP do, has no arithmetic of its own."""
        return module.path in self._reach_a_graph and module.at.filename.startswith(_TORCH)

    def _paths_of(self, stack: list[nn.Module]) -> list[str]:
        """A module that none of its callers holds as a submodule starts a path of its own."""
        for module in stack:
            if module not in self._paths:
                for name, inner in module.named_modules(prefix=type(module).__name__):
                    self._paths[inner] = name.replace("._orig_mod", "")
        return [self._paths[module] for module in stack]


def _joined(paths: Sequence[str]) -> str:
    """Paths that differ only in their numbers, as one: `layers.0-30.mlp`."""
    columns = zip(*(map(int, _INDEX.findall(path)) for path in paths), strict=True)
    return _INDEX.sub(lambda _: ",".join(_spans(set(next(columns)))), paths[0])


def _spans(numbers: set[int]) -> Iterator[str]:
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    return (str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
