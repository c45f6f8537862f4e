"""What a block holds in the lanes that a bounds test hides. An axis counts from the right, as in broadcasting."""

import enum
import math
from typing import NamedTuple

import torch

from fixed_inductor.patterns import Trait, Value, compute, facts, ops, paths, stored

#: A number beyond this stands for an infinity: its exponential is negligible, even after data is added to it.
SENTINEL = 100


class Filling(enum.Enum):
    DATA = "a number that depends on the data"
    UNKNOWN = "anything, perhaps the neutral value"


class Bound(NamedTuple):
    """A comparison `index < limit` in any spelling, and the one axis of its own that it varies along."""

    test: Value
    axis: int

    @property
    def sides(self) -> tuple[Value, Value]:
        """The index and the limit."""
        left, right = self.test.operands
        return (left, right) if self.test.op in (ops.LT, ops.LE) else (right, left)

    @property
    def is_upper(self) -> bool:
        if self.test.op not in (ops.LT, ops.LE, ops.GT, ops.GE) or sum(size != 1 for size in self.test.shape) != 1:
            return False
        index, limit = self.sides
        is_position = not any(source.op is ops.LOAD and source.shape for source in index.ancestors())
        return is_position and not index.is_float and not varies(limit, self.axis)


def varies(value: Value, axis: int) -> bool:
    return len(value.shape) >= -axis and value.shape[axis] != 1


def axis_before(view: Value, axis: int) -> int | None:
    """The axis of its operand that an axis of a view comes from."""
    before, after = view.operand.shape, view.shape
    if view.has(Trait.KEEPS_PLACE | Trait.BROADCASTS):
        return axis
    if view.has(Trait.PERMUTES):
        return -3 - axis if len(before) == 2 and not view.options else None
    old, new = ([(d - len(shape), size) for d, size in enumerate(shape) if size != 1] for shape in (before, after))
    is_alike = view.has(Trait.KEEPS_ORDER) and [size for _, size in old] == [size for _, size in new]
    return next((a for (a, _), (b, _) in zip(old, new, strict=True) if b == axis), None) if is_alike else None


@stored
def bounds_in(mask: Value, axis: int) -> list[Bound]:
    """The tests that vary along the axis, and must all hold for the mask to."""
    if not varies(mask, axis):
        return []
    if mask.op is ops.AND:
        return [bound for operand in mask.operands for bound in bounds_in(operand, axis)]
    inner = axis_before(mask, axis) if mask.op is ops.VIEW else None
    return [Bound(mask, axis)] if inner is None else bounds_in(mask.operand, inner)


@stored
def sources(value: Value, axis: int) -> list[Bound]:
    """The upper bounds that mask the loads which the lanes of `value` come from."""
    if not varies(value, axis):
        return []
    if value.op is ops.LOAD:
        bounds = [bound for mask in value.selectors[1:] for bound in bounds_in(mask, axis)]
        return bounds if all(bound.is_upper for bound in bounds) else []
    found = (bound for operand, inner in _lanes(value, axis) for bound in sources(operand, inner))
    return list(dict.fromkeys(found))


def _lanes(value: Value, axis: int) -> list[tuple[Value, int]]:
    """The operands whose lanes become those of `value`, each with its axis."""
    if value.op is ops.VIEW:
        return [] if (inner := axis_before(value, axis)) is None else [(value.operand, inner)]
    if value.op is ops.SUM and isinstance(dim := value.option("dim"), int):
        rank = len(value.operand.shape)
        return [(value.operand, axis - (len(value.shape) < rank and axis <= dim % rank - rank))]
    if value.op is ops.MATMUL:
        return [(value.operands[axis == -1], axis)] if len(value.operands) == 2 and axis >= -2 else []
    return [(operand, axis) for operand in value.data] if value.has(Trait.ELEMENTWISE) or value.op is ops.BRANCH else []


@stored
def padding(value: Value, axis: int, test: Value) -> float | Filling:
    """What `value` holds in the lanes along the axis where `test` fails."""
    if (number := facts.literal(value)) is not None:
        return number
    if not varies(value, axis):
        return Filling.DATA
    mask = value if value.dtype == torch.bool else next(iter(value.selectors[1:]), None)
    is_hidden = mask is not None and any(bound.test.is_computed_like(test) for bound in bounds_in(mask, axis))
    if value.op is ops.LOAD:
        other = facts.literal(value.data[0]) if value.data else 0
        return other if is_hidden and other is not None else Filling.UNKNOWN
    if is_hidden or value.has(Trait.COMPARES):
        return 0 if is_hidden else Filling.UNKNOWN
    operands = [padding(operand, inner, test) for operand, inner in _lanes(value, axis)]
    if value.op is ops.WHERE and isinstance(choice := padding(value.operand, axis, test), int | float):
        return operands[not choice]
    if value.op in (ops.WHERE, ops.BRANCH):
        return operands[0] if len(set(operands)) == 1 and value.op is ops.BRANCH else Filling.UNKNOWN
    return _combined(value, operands)


def _combined(value: Value, operands: list[float | Filling]) -> float | Filling:
    op, numbers = value.op, [operand for operand in operands if not isinstance(operand, Filling)]
    if any(map(math.isnan, numbers)):
        return math.nan if value.has(Trait.ADDS | Trait.SCALES) or paths.is_transparent(value) else Filling.UNKNOWN
    if op in (ops.MUL, ops.MATMUL) and 0 in operands:
        return math.nan if op is ops.MUL and any(map(math.isinf, numbers)) else 0
    if not operands or Filling.UNKNOWN in operands or op is ops.MATMUL:
        return Filling.UNKNOWN
    if any(numbers) and (value.has(Trait.MAKES_WHOLE) or _truncates(value)):
        return Filling.UNKNOWN
    if op in (ops.VIEW, ops.CAST) or (op is ops.DIV and operands == [0, Filling.DATA]):
        return operands[0]
    if op is ops.SUM:
        return numbers[0] * facts.reduced_count(value) if numbers and numbers[0] else operands[0]
    if len(numbers) == len(operands):
        return _folded(value, numbers)
    if numbers and abs(numbers[0]) >= SENTINEL:  # A scale may have either sign.
        is_negated = op is ops.SUB and operands[0] is Filling.DATA
        return (-numbers[0] if is_negated else numbers[0]) if value.has(Trait.ADDS) else Filling.UNKNOWN
    is_known = value.has(Trait.ADDS | Trait.SCALES) or op in (ops.ABS, ops.EXP, ops.EXP2, ops.POW, ops.SQRT)
    return Filling.DATA if is_known and not value.has(Trait.MAKES_WHOLE) else Filling.UNKNOWN


def _truncates(value: Value) -> bool:
    return value.op is ops.CAST and value.operand.is_float and not value.is_float


def _folded(value: Value, numbers: list[float]) -> float | Filling:
    if value.op is ops.INVERT:
        return not numbers[0] if value.dtype == torch.bool else Filling.UNKNOWN
    result = compute(value.op, *numbers)
    if result is None and len(numbers) == 1 and (function := getattr(torch, value.op, None)):
        result = function(torch.tensor(float(numbers[0]), device="cpu")).item()
    return Filling.UNKNOWN if result is None or math.isnan(result) else result
