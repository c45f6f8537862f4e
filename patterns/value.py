"""What a rule reads: the values of a program, which is an FX graph or a Triton kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.memo import Memo
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.signature import Arguments, Operand

HALF = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
BYTES = (torch.uint8, torch.int8)
INTEGERS = (*BYTES, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64)


class CannotRepair(Exception):
    """A repair that would be unsafe in this program. The defect is reported with this reason, and left."""


class Program:
    """Values in program order, and edits to them that can be undone."""

    #: Whether an edit changes the values, so that rules must look again. A kernel's edits go to its source.
    shows_edits = True
    #: Whether it is a kernel that was read with no launch, so that its types are only supposed and it has no sizes.
    is_supposed = False

    def __init__(self) -> None:
        self.memo = Memo()
        #: What has been asked about the data of its inputs, and the answers.
        self.samples: dict[Hashable, Any] = {}
        #: In a kernel, the values that its edits have made wider than they read.
        self.widened: Collection[Value] = ()

    @property
    def has_other_paths(self) -> bool:
        """Whether it is a kernel whose autotuner may run code that these values do not show."""
        return False

    def __iter__(self) -> Iterator[Value]:
        raise NotImplementedError

    def edit(self) -> AbstractContextManager[Any]:
        """Groups the calls of one change, and yields it. If the block raises, the program is as it was."""
        raise NotImplementedError

    def revert(self, change: Any) -> None:
        """Undoes the latest change."""
        raise NotImplementedError

    def diff(self, change: Any) -> str:
        """What the latest change did."""
        raise NotImplementedError


@dataclass(frozen=True)
class Input:
    """An input of a graph, as the user's program knows it."""

    name: str
    #: The tensor passed in the call being compiled. Rules ask about it through `Facts.sample`.
    data: torch.Tensor | None
    #: Whether it is state that a module holds, and not an argument.
    is_state: bool = False
    is_parameter: bool = False


@dataclass(slots=True)
class Call:
    """A call in the terms of the op table."""

    op: Operator
    spelling: str
    arguments: Arguments = field(default_factory=Arguments)
    #: The traits of this spelling, if it has more than its op.
    traits: Trait | None = None
    #: For a call that runs in place, the op that it would be otherwise.
    pure: Operator | None = None

    @property
    def operands(self) -> list[Operand]:
        return self.arguments.operands


class Value:
    """What one call computes, in the terms that all its spellings share. Values sort in program order."""

    flow: Program
    call: Call
    #: In a kernel: each test that it runs under, with the outcome that leads to it.
    conditions: tuple[tuple[Value, bool], ...] = ()
    #: In a kernel: the index of each `for` loop around it, outermost first. Another loop has an opaque one.
    loops: tuple[Value, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.op}>"

    def __lt__(self, other: Value) -> bool:
        return bool(self.position < other.position)

    # What it computes.

    @property
    def op(self) -> Operator:
        return self.call.op

    @property
    def computes(self) -> Operator:
        """The op, whether or not it runs in place. No pattern matches through a write, but analyses read it."""
        return self.call.pure or self.call.op

    @property
    def spelling(self) -> str:
        """The name that the program used, such as "transpose" where the op is "view"."""
        return self.call.spelling

    @property
    def target(self) -> Any:
        """In a graph, the function or operator that is called."""
        return None

    def has(self, traits: Trait) -> bool:
        """Whether the op, as it is spelled here, has any of `traits`."""
        call = self.call
        return bool((call.traits or call.op.traits)._value_ & traits._value_)

    @property
    def operands(self) -> list[Value]:
        """In the op's own order, which is the same for every spelling."""
        raise NotImplementedError

    @property
    def operand(self) -> Value:
        """The first operand."""
        return self.operands[0]

    @property
    def data(self) -> list[Value]:
        """The operands but for masks, indices and addresses."""
        return [value for value, operand in zip(self.operands, self.call.operands, strict=True) if operand.is_data]

    @property
    def selectors(self) -> list[Value]:
        """The masks, indices and addresses among the operands."""
        return [value for value, operand in zip(self.operands, self.call.operands, strict=True) if not operand.is_data]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that are not operands. One that the program computes is a `Value`."""
        return self.call.arguments.options

    def option(self, name: str, default: Any = None) -> Any:
        """An argument that is not an operand, such as "dim"."""
        option = self.options.get(name)
        return default if option is None else option

    def read(self, argument: Any) -> Value:
        """An option or a constant, as a value."""
        return argument if isinstance(argument, Value) else Number(argument)

    @property
    def users(self) -> list[Value]:
        """What reads this value's data. A reader of its shape or dtype alone, or one that is never used, is none."""
        return []

    def ancestors(self, limit: int | None = None) -> Iterator[Value]:
        """This value and those that it is computed from, nearest first."""
        found = reach([self], lambda value: (x for x in value.operands if x.op is not ops.NUMBER))
        return islice(found, None if limit is None else limit + 1)

    def descendants(self, limit: int | None = None) -> Iterator[Value]:
        """This value and those that are computed from it, nearest first."""
        return islice(reach([self], lambda value: value.users), None if limit is None else limit + 1)

    def is_computed_like(self, other: Value) -> bool:
        """Whether a kernel spells the two alike, apart from their shapes. Memory may have changed in between."""
        return self is other

    # What it holds.

    @property
    def example(self) -> Any:
        """The fake tensor, the symbol or the constant that stands for it."""
        return None

    @property
    def tensor(self) -> torch.Tensor | None:
        """The fake tensor, or the first one of a tuple. A kernel's values have none."""
        example = self.example
        first = example[0] if isinstance(example, list | tuple) and example else example
        return first if isinstance(first, torch.Tensor) else None

    @property
    def dtype(self) -> torch.dtype | None:
        return None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGERS

    @property
    def is_pointer(self) -> bool:
        """Only a kernel has pointers. They have no `dtype`."""
        return False

    @property
    def is_number(self) -> bool:
        """Whether it is a Python number, constant or symbolic, and no tensor."""
        return self.op is ops.NUMBER or self.op is ops.ITEM

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes in the call being compiled. One that is not known reads as -1."""
        return ()

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The sizes in every call. One that may differ reads as -1."""
        return self.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return ()

    @property
    def offset(self) -> int:
        """Where it starts in its storage, in the call being compiled."""
        return 0 if self.tensor is None else hint(self.tensor.storage_offset()) or 0

    @property
    def device(self) -> torch.device | None:
        return None if self.tensor is None else self.tensor.device

    @property
    def requires_grad(self) -> bool:
        return self.tensor is not None and self.tensor.requires_grad

    # Where it is.

    @property
    def position(self) -> Any:
        """Orders the values of one program. A `Number` has none."""
        raise NotImplementedError

    @property
    def input(self) -> Input | None:
        return None

    @property
    def storage(self) -> Hashable:
        """Equal for tensors that share memory."""
        return self

    @property
    def is_written(self) -> bool:
        """Whether anything writes to its memory, before or after."""
        return False

    def is_intact_at(self, other: Value) -> bool:
        """Whether nothing has written to it by the time that `other` runs."""
        return True

    @property
    def may_be_written(self) -> bool:
        """Also counts the writes that a graph does not show: those in a subgraph, in Python, or through NumPy."""
        return False

    @property
    def is_result(self) -> bool:
        """Whether what it is given can be seen from outside the program."""
        return self.has(Trait.LEAVES)

    @property
    def grad_scope(self) -> int:
        """Equal for two values if grad mode is not switched between them."""
        return 0

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be rewritten, if it cannot."""
        return None

    @property
    def is_in_source(self) -> bool:
        """False for a conversion that a kernel only implies, as a store does."""
        return True

    @property
    def is_inserted(self) -> bool:
        """Whether a repair made it."""
        return False

    @property
    def frames(self) -> list[Location]:
        """Its line of source, and then the lines that called that."""
        return []

    @property
    def layer(self) -> str | None:
        """Tells apart the calls of modules that run one line."""
        return None


class Number(Value):
    """A Python constant in an operand's place."""

    call = Call(ops.NUMBER, "number")

    def __init__(self, constant: Any) -> None:
        self.constant = constant

    def __repr__(self) -> str:
        return repr(self.constant)

    @property
    def operands(self) -> list[Value]:
        return []

    @property
    def example(self) -> Any:
        return self.constant


def reach(start: Sequence[Value], step: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """`start`, and every value that repeated steps lead to, nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for value in found:
        yield value
        for neighbour in step(value):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)


def hint(number: Any) -> Any:
    """What a size or scalar is in the call being compiled, or None if it depends on data. Adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number
