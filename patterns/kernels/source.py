"""The source of Triton functions, and places in it."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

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

    @cached_property
    def locals(self) -> set[str]:
        return assigned(self.parse())


def assigned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


#: The number of programs along each axis.
Grid = tuple[int | torch.SymInt | None, ...]
#: Gives the source of a `@triton.jit` function, and None for any other object.
Reader = Callable[[object], Function | None]


@dataclass(frozen=True)
class Constant:
    """What is known when the kernel is compiled: a number, a dtype, a module or a function."""

    value: object


@dataclass(frozen=True)
class Memory:
    """What a launch passes for a pointer."""

    #: A fake tensor, which has the sizes and strides.
    tensor: torch.Tensor
    #: Whether another argument may point into the same storage.
    is_shared: bool = False
    #: Whether the graph allocates it, so that nothing outside can be looking at it while the kernel runs.
    is_temporary: bool = False
    #: Whether the graph may add something to what the kernel writes there.
    is_shifted: bool = False


@dataclass(frozen=True)
class Launch:
    """What is known of one launch of a kernel, under one configuration of its autotuner, before it runs."""

    function: Function
    #: Triton's type of each argument, or a `Constant` if it is a constexpr. One that is missing here is not known.
    arguments: Mapping[str, Any]
    #: The value of each integer argument that is not a constexpr.
    integers: Mapping[str, int | torch.SymInt]
    read: Reader
    grid: Grid = ()
    memory: Mapping[str, Memory] = field(default_factory=dict)
    #: The calls that have been traced. Configurations share them, so that an expression is one `Site` in all.
    frames: dict["Site | None", "Frame"] = field(default_factory=dict, repr=False)

    def frame(self, function: Function, caller: "Site | None" = None) -> "Frame":
        if caller not in self.frames:
            self.frames[caller] = Frame(function, function.parse(), caller)
        if self.frames[caller].function.jitted is not function.jitted:
            raise UnreadableKernel("the autotuner chooses which function it calls")
        return self.frames[caller]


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


class Site(NamedTuple):
    """An expression, or an augmented assignment, in one call of a function."""

    frame: Frame
    node: ast.expr | ast.stmt

    @property
    def location(self) -> Location:
        start = self.frame.function.location
        return Location(start.filename, start.lineno + self.node.lineno - 1)
