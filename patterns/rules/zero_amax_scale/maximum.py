"""Finds the largest magnitude that a scale is zero with."""

import math
from typing import NamedTuple

import torch

from fixed_inductor.patterns import Op, Trait, Value, Var, facts, ops, paths, reach, stored

_X = Var("x")
_MAX, _MIN = Op(ops.AMAX, _X), Op(ops.AMIN)
_TOP = _MAX | Op(ops.ABS, _MAX) | Op((ops.CLAMP, ops.MAXIMUM), _MAX, 0)
_BOTTOM = _MIN | Op(ops.CLAMP, _MIN, Var(), 0) | Op(ops.MINIMUM, _MIN, 0)
_ABS_MAX = Op(ops.AMAX, Op(ops.ABS, _X)) | Op(ops.MAXIMUM, _TOP, -_BOTTOM | Op(ops.ABS, _BOTTOM))
_ROUNDED_LOG = Op(ops.ROUND, Op(ops.LOG2, _X))
_EXPONENT = _ROUNDED_LOG | _ROUNDED_LOG + Var() | _ROUNDED_LOG - Var()
_POWER_OF_TWO = Op(ops.EXP2, _EXPONENT) | Op(ops.POW, 2, _EXPONENT)


class Maximum(NamedTuple):
    """The largest magnitude of `tensors`, and the `steps` from there to a scale."""

    tensors: tuple[Value, ...]
    steps: tuple[Value, ...]

    def is_taken_of(self, value: Value) -> bool:
        """Whether `value` is one of the tensors, a part or a factor of one, or the maximum of a part."""
        source = paths.origin(value, lambda step: moves(step) or step.op in (ops.ABS, ops.NEG))
        wholes = reach(self.tensors, lambda x: x.data if moves(x) or x.has(Trait.JOINS | Trait.SCALES) else ())
        return any(paths.same_elements(source, whole) for whole in (*wholes, *self.steps))


def moves(value: Value) -> bool:
    return paths.rearranges(value) or value.op is ops.PAD


@stored
def zero_with_maximum(value: Value) -> Maximum | None:
    """The maximum that `value` is zero with."""
    if not value.is_float or value.dtype == torch.float8_e8m0fnu:
        return None
    if value.op is ops.LOOP:
        return _running_maximum(value)
    if value.op is ops.NORM and facts.sampled_value(value.read(value.option("p"))) == math.inf:
        return Maximum((value.operand,), (value,))
    if value.op in (ops.AMAX, ops.MAXIMUM) and (match := _ABS_MAX.match(value)):
        return Maximum((paths.origin(match["x"], lambda step: step.op is ops.AMINMAX),), match.inner)
    if value.op is ops.MAXIMUM or value.has(Trait.JOINS):
        found = list(filter(None, map(zero_with_maximum, value.operands)))
        found = found if len(found) == len(value.operands) else []
    else:
        found = list(filter(None, map(zero_with_maximum, _zero_with(value))))[:1]
    tensors, steps = (tuple(dict.fromkeys(x for maximum in found for x in maximum[field])) for field in (0, 1))
    return Maximum(tensors, (*steps, value)) if found else None


def _running_maximum(loop: Value) -> Maximum | None:
    """One that a kernel's loop keeps, from a start that is not above zero."""
    start, following = loop.operands
    blocks = [x for x in following.operands if x is not loop] if following.op is ops.MAXIMUM else []
    if len(blocks) != 1 or facts.range(start).high > 0 or loop in blocks[0].ancestors():
        return None
    return zero_with_maximum(blocks[0]) or (Maximum((blocks[0].operand,), ()) if blocks[0].op is ops.ABS else None)


def _zero_with(value: Value) -> list[Value]:
    """The operands that each make `value` zero by being zero."""
    op = value.computes
    if op in (ops.MUL, ops.MINIMUM, ops.COPY) or (op is ops.MUTATED and len(value.operands) == 1):
        return value.data
    if op in (ops.EXP2, ops.POW) and (match := _POWER_OF_TWO.match(value)):
        return [match["x"]]
    has_no_floor = op is ops.CLAMP and facts.range(value.operands[1]).high <= 0
    keeps_zero = paths.rearranges(value) or has_no_floor or op in (ops.CAST, ops.DIV, ops.AMAX, ops.ABS, ops.SQRT)
    return [value.operand] if keeps_zero else []
