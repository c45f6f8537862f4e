"""The nodes of a kernel's data-flow graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import triton.language as tl

from fixed_inductor.patterns.kernels.source import Site

HALF = (tl.float16, tl.bfloat16)
WIDE = (tl.float32, tl.float64)


class Op(Enum):
    """What a value computes, in no more detail than the rules need."""

    ARGUMENT = auto()
    CONSTANT = auto()  # Known at compile time: a number, a dtype, a module, a function.
    TUPLE = auto()
    RANGE = auto()  # Makes a block of indices or of pointers.
    LOAD = auto()
    CAST = auto()  # Also `full` and `zeros`, and the conversion that a store implies.
    VIEW = auto()  # The same elements in another shape.
    DTYPE = auto()  # Reads `.dtype`.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    EXP = auto()
    MATH = auto()  # Any other elementwise function.
    COMPARE = auto()
    WHERE = auto()
    SUM = auto()  # A reduction or scan that adds.
    EXTREMUM = auto()  # A reduction that does not.
    DOT = auto()
    BRANCH = auto()  # One of its inputs, according to the path taken.
    LOOP = auto()  # A variable that a loop carries: its first value, then its value after the body.
    OTHER = auto()


@dataclass(frozen=True)
class Constant:
    """A value that is known when the kernel is compiled."""

    value: object


@dataclass(eq=False, repr=False)
class Value:
    op: Op
    inputs: list["Value"]
    #: The type of an element. None where it is not known, and for constants.
    dtype: tl.dtype | None = None
    site: Site | None = None
    constant: Constant | None = None
    #: The expression that names `dtype`, where the source has one.
    dtype_site: Site | None = None
    #: The expression whose type `dtype` follows, for a sum that names none.
    operand_site: Site | None = None
    #: Values with one number are computed alike, and differ at most in shape.
    number: int = 0
    users: list["Value"] = field(default_factory=list)

    @property
    def known(self) -> object:
        """The constant, or None if this is not one."""
        return self.constant.value if self.constant else None


def reach(start: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`start`, and every value that repeated steps lead to."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for value in found:
        for neighbour in step(value):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def ancestors(value: Value) -> list[Value]:
    """The value, and all that it is computed from."""
    return reach([value], lambda step: step.inputs)
