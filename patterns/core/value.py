"""A graph node as the rules see it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns.core.dialect import Input
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.vocabulary import Call, describe

if TYPE_CHECKING:
    from fixed_inductor.patterns.core.flow import Flow

HALF = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SYMBOLS = (torch.SymInt, torch.SymFloat)


def hint(number: Any) -> Any:
    """What a size or scalar is in the call being compiled, or None if it depends on data. Adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLS) else number


class Value:
    """What one node computes, in the vocabulary that all spellings share.

    A tensor that is written in place has one Value for each of its versions. Only the first tells how it was
    computed: the later ones have the op "mutated" and no operands, so no match sees through a write.
    """

    def __init__(self, flow: Flow, node: Node, version: int) -> None:
        self.flow, self.node, self.version = flow, node, version

    def __repr__(self) -> str:
        return f"<{self.op} {self.node.name}>"

    @cached_property
    def call(self) -> Call:
        if self.version != self.flow.version(self.node, at=self.node):
            return Call("mutated", "mutated")
        call = describe(self.node, self.flow.dialect.example)
        disguise = self.flow.dialect.disguise(self.node)
        if disguise is None and call.op != "item" and isinstance(self.example, SYMBOLS):
            return Call("number", call.spelling)
        return call if disguise is None else Call(disguise, disguise, call.operands)

    @property
    def op(self) -> str:
        return self.call.op

    @property
    def spelling(self) -> str:
        """The name that the program used, such as "transpose" where the op is "view"."""
        return self.call.spelling

    @property
    def operands(self) -> list[Value]:
        return [self.read(argument) for argument, _ in self.call.operands]

    @property
    def operand(self) -> Value:
        """The first operand."""
        return self.read(self.call.operands[0][0])

    def option(self, name: str, default: Any = None) -> Any:
        """An argument that is not an operand, such as "dim"."""
        value = self.call.options.get(name)
        if name == "dim":  # It may be a symbol, which the call has already tied to one value.
            value = map_arg(value, lambda node: hint(self.flow.dialect.example(node)))
        return default if value is None else value

    def read(self, argument: Any) -> Value:
        """An argument of this node, as this node sees it."""
        return self.flow.value(argument, at=self.node) if isinstance(argument, Node) else Number(argument)

    @property
    def writer(self) -> Value:
        """The write that made this version of a tensor."""
        return self.flow.value(self.flow.writers[self.flow.dialect.storage(self.node)][self.version - 1])

    @property
    def users(self) -> list[Value]:
        """What reads this value's data. A reader of its shape or dtype alone, or one that is never used, is none."""
        return self.flow.users(self)

    @property
    def example(self) -> Any:
        """The fake value."""
        return self.flow.dialect.example(self.node)

    @property
    def tensor(self) -> torch.Tensor | None:
        """The fake tensor, or the first one of a tuple."""
        example = self.example
        first = example[0] if isinstance(example, list | tuple) and example else example
        return first if isinstance(first, torch.Tensor) else None

    @property
    def dtype(self) -> torch.dtype | None:
        return None if self.tensor is None else self.tensor.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGERS

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes in the call being compiled. One that depends on data reads as -1."""
        sizes = () if self.tensor is None else map(hint, self.tensor.shape)
        return tuple(-1 if size is None else size for size in sizes)

    @property
    def input(self) -> Input | None:
        return self.flow.dialect.input(self.node) if self.op == "input" else None

    @property
    def is_inserted(self) -> bool:
        """Whether a repair made this node."""
        return self.flow.is_inserted(self.node)

    @property
    def frames(self) -> list[Location]:
        return user_frames(self.node.meta.get("stack_trace"))

    def ancestors(self, limit: int = 64) -> Iterator[Value]:
        """This value and up to `limit` that it is computed from, nearest first."""
        return _breadth_first(self, "operands", limit)

    def descendants(self, limit: int = 64) -> Iterator[Value]:
        """This value and up to `limit` that are computed from it, nearest first."""
        return _breadth_first(self, "users", limit)


class Number(Value):
    """A Python constant in an operand's place."""

    def __init__(self, constant: Any) -> None:
        self.constant = constant
        self.call = Call("number", "number")

    def __repr__(self) -> str:
        return repr(self.constant)

    @property
    def example(self) -> Any:
        return self.constant

    @property
    def users(self) -> list[Value]:
        return []

    @property
    def is_inserted(self) -> bool:
        return False

    @property
    def frames(self) -> list[Location]:
        return []


def _breadth_first(start: Value, edges: str, limit: int) -> Iterator[Value]:
    # The limit keeps the cost of a match independent of the graph's size.
    queue, seen = [start], {start}
    for value in queue:
        yield value
        for neighbour in getattr(value, edges):
            if neighbour not in seen and neighbour.op != "number" and len(queue) <= limit:
                seen.add(neighbour)
                queue.append(neighbour)
