"""The source of Triton functions, and places in it."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fixed_inductor.patterns.location import Location


class UnreadableKernel(Exception):
    """The kernel's source is missing, or uses a construct whose data flow is not known."""


@dataclass(frozen=True, eq=False)
class Function:
    """A `@triton.jit` function: a kernel, or a helper that one calls."""

    #: The object that `@triton.jit` returned.
    jitted: object
    #: The definition, dedented and without decorators.
    source: str
    #: The line of `def`.
    location: Location
    #: Its globals and the variables that it closes over.
    scope: Mapping[str, object] = field(repr=False)

    def parse(self) -> ast.FunctionDef:
        match ast.parse(self.source).body:
            case [ast.FunctionDef() as definition]:
                return definition
        raise UnreadableKernel("its source is not one function definition")


#: Gives the source of a `@triton.jit` function, and None for any other object.
Reader = Callable[[object], Function | None]


@dataclass(frozen=True)
class Launch:
    """What is known of one launch of a kernel before it runs."""

    function: Function
    #: Triton's type of each argument, or a `Constant` if it is a constexpr. One that is missing here is not known.
    arguments: Mapping[str, Any]
    #: The value of each integer argument that is not a constexpr, but is the same on every run of the graph.
    integers: Mapping[str, int]
    read: Reader
    #: The number of programs along each axis, where that is the same on every run.
    grid: tuple[int | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Frame:
    """One call of a function. Each has a syntax tree of its own, so an edit to a helper reaches no other caller."""

    function: Function
    tree: ast.FunctionDef
    #: The name of the function where it is called, or None for the kernel itself.
    caller: "Site | None" = None

    @property
    def callers(self) -> list["Site"]:
        """The calls that lead here, innermost first."""
        return [self.caller, *self.caller.frame.callers] if self.caller else []


@dataclass(frozen=True)
class Site:
    """An expression, or an augmented assignment, in one call of a function."""

    frame: Frame
    node: ast.expr | ast.stmt

    @property
    def location(self) -> Location:
        start = self.frame.function.location
        return Location(start.filename, start.lineno + self.node.lineno - 1)
