"""The constants in a program, however they are spelled, and what a dtype does to a number."""

import math
from collections.abc import Callable

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Operator
from fixed_inductor.patterns.value import Value

_KEEP_NUMBER = frozenset((ops.VIEW, ops.ITEM, ops.CAST, ops.FULL))


def literal(value: Value) -> float | None:
    """The number that every element equals in every call, as the program wrote it: before any rounding."""
    return folded(value, _constant)


def _constant(leaf: Value) -> object:
    return leaf.example if leaf.op is ops.NUMBER else None


def folded(value: Value, leaf: Callable[[Value], object]) -> float | None:
    """The number that every element equals, if `leaf` gives one for each input and symbol behind it."""
    if value.op.fold is not None or value.op in _KEEP_NUMBER:
        return _computed(value, leaf)
    return found if isinstance(found := leaf(value), int | float) else None


@stored
def _computed(value: Value, leaf: Callable[[Value], object]) -> float | None:
    op = value.op
    if op in _KEEP_NUMBER:
        number = folded(value.operand, leaf) if len(value.operands) == 1 else None
    else:
        numbers = []
        for operand in reversed(value.operands):  # A long chain tends to run through first operands.
            if (number := folded(operand, leaf)) is None:
                return None
            numbers.append(number)
        number = compute(op, *reversed(numbers))
    if number is None and op is ops.ITEM:
        return found if isinstance(found := leaf(value), int | float) else None
    if number is None or not (value.is_integer or value.dtype == torch.bool):
        return number
    low, high = limits(value.dtype)
    return number if low <= number <= high and number == int(number) else None


def compute(op: Operator, *numbers: float) -> float | None:
    """What elementwise arithmetic gives on these numbers. None for any other op, and where it is undefined."""
    try:
        return None if op.fold is None else op.fold(*numbers)
    except (ArithmeticError, ValueError):
        return None


def limits(dtype: torch.dtype | None) -> tuple[float, float]:
    """The lowest and the highest finite number of a dtype."""
    assert dtype is not None
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def rounded(number: float, dtype: torch.dtype | None) -> float:
    """The nearest number of a floating-point dtype, or an infinity beyond its range."""
    if dtype is None or not dtype.is_floating_point or not number or not math.isfinite(number):
        return number
    info = torch.finfo(dtype)
    step = max(math.ldexp(1, math.frexp(number)[1] - 1), info.tiny) * info.eps
    nearest = round(number / step) * step
    return nearest if abs(nearest) <= info.max else math.copysign(math.inf, number)
