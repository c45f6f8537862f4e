"""Reads a value as a product, so that it does not matter where a scale is applied or whether it is inverted."""

import math
from collections.abc import Iterator

from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.value import FP8, Value
from fixed_inductor.patterns.core.walk import is_transparent, origin


def numel(value: Value) -> int:
    return math.prod(value.shape)


def factors(value: Value, power: int = 1, depth: int = 6) -> Iterator[tuple[Value, int]]:
    """The values that `value` is the product of, each with its power, 1 or -1."""
    source = origin(value, keeps_all)
    if depth and (source.op in ("mul", "div", "reciprocal") or _is_inverse(source)):
        signs = {"mul": (1, 1), "div": (1, -1)}.get(source.op, (-1,))
        for operand, sign in zip(source.operands, signs, strict=False):
            yield from factors(operand, power * sign, depth - 1)
    else:
        yield source, power


def keeps_all(value: Value) -> bool:
    """Whether a node passes on every element of its operand, and is no rounding to FP8."""
    if not is_transparent(value):
        return value.op == "item"
    is_piece = value.spelling == "getitem" and value.operand.op == "view"
    return not is_piece and value.dtype not in FP8 and numel(value.operand) <= numel(value)


def _is_inverse(value: Value) -> bool:
    return value.op == "pow" and literal(value.operands[1]) == -1
