"""The constants in a graph, however they are spelled."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fixed_inductor.patterns.core.value import Value, hint

_DEPTH = 16
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "neg": operator.neg,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "clamp": lambda x, low, high: min(max(x, low), high),
}


def literal(value: Value) -> float | None:
    """The number that every element equals in every call, as the program wrote it: before any rounding."""
    return _fold(value, lambda leaf: leaf.example if leaf.op == "number" else None, _DEPTH)


def estimate(value: Value) -> float | None:
    """Like `literal`, but a scalar input counts as its value in the call being compiled.

    That is evidence for a match. A repair must be right for other values too.
    """

    def observe(leaf: Value) -> Any:
        data = leaf.input.data if leaf.input is not None else None
        return data.item() if data is not None and data.numel() == 1 else hint(leaf.example)

    return _fold(value, observe, _DEPTH)


def _fold(value: Value, leaf: Callable[[Value], Any], depth: int) -> float | None:
    if depth and (value.op in ("view", "item") or (value.op == "cast" and value.is_float)):
        return _fold(value.operand, leaf, depth - 1)
    if depth and value.op == "full":
        return _fold(value.operand, leaf, depth - 1) if len(value.call.operands) == 1 else None
    if depth and value.op in _ARITHMETIC:
        numbers = []
        for operand in value.operands:
            if (number := _fold(operand, leaf, depth // 2)) is None:
                return None
            numbers.append(number)
        return compute(value.op, *numbers)
    number = leaf(value)
    return number if isinstance(number, int | float) else None


def compute(op: str, *numbers: float) -> float | None:
    """What elementwise arithmetic gives on these numbers. None for any other op, and where it is undefined."""
    try:
        return _ARITHMETIC[op](*numbers) if op in _ARITHMETIC else None
    except (ArithmeticError, ValueError):
        return None


def scale_factor(value: Value) -> float | None:
    """The constant that a multiplication or a division scales its other operand by."""
    if value.op == "mul":
        return estimate(value.operands[1]) or estimate(value.operand)
    divisor = estimate(value.operands[1]) if value.op == "div" else None
    return 1 / divisor if divisor else None


def rounded(number: float, dtype: torch.dtype | None) -> float:
    """`number` after a cast to a floating-point dtype."""
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
