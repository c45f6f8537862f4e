"""Follows mask constants from where they are written to the scores that they are added to."""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import HALF, Trait, Value, compute, facts, ops, paths, rounded, stored

_MASKING = 1e4  # Anything larger than this is a mask, and not a score.
_LOW_SCORE = -32  # Scores go this low in real models.


class Mask(NamedTuple):
    #: The largest finite mask constant in a value, before rounding.
    constant: float = 0.0
    #: The first value whose dtype cannot hold its constant.
    overflow: Value | None = None
    #: The operands whose masks reach the value.
    sources: tuple[Value, ...] = ()
    #: Whether the program masks with a literal infinity too.
    has_infinity: bool = False


def overflows(constant: float, at: Value) -> bool:
    dtype = at.operand.dtype if at.op is ops.SETITEM else at.dtype
    return abs(constant) > _MASKING and dtype in (*HALF, torch.float32) and math.isinf(rounded(constant, dtype))


@stored
def mask_in(value: Value) -> Mask:
    if value.is_number or value.op is ops.INPUT:
        number, has_infinity = _given(value)
        return Mask(number if _MASKING < abs(number) < math.inf else 0.0, has_infinity=has_infinity)
    constant, sources = _combined(value)
    constant, masks = min(max(constant, -sys.float_info.max), sys.float_info.max), list(map(mask_in, sources))
    is_lost = overflows(constant, value) or is_pushed_over(value, constant)
    overflow = next((mask.overflow for mask in masks if mask.overflow), value if is_lost else None)
    return Mask(constant, overflow, tuple(sources), any(mask.has_infinity for mask in masks))


def is_pushed_over(total: Value, constant: float) -> bool:
    """Whether fp16 scores are added to a finite minimum, in rows whose other elements a literal -inf hides.

    One low score then loses the row. Where all the masks are finite, every score in the row would have to be low.
    """
    if total.computes is not ops.ADD or total.dtype != torch.float16 or not overflows(constant + _LOW_SCORE, total):
        return False
    masks = [x for x in total.operands if mask_in(x).constant]
    has_scores = any(x.has(Trait.CONTRACTS) for x in paths.upstream(total))
    return (
        len(masks) == 1 and has_scores and any(map(_has_literal_infinity, total.operands)) and not _is_causal(masks[0])
    )


@stored
def _has_literal_infinity(value: Value) -> bool:
    if value.op is ops.INPUT and value.numel > 1:
        return mask_in(value).has_infinity and bool(facts.sample(_holds_infinity, value))
    return mask_in(value).has_infinity and (value.is_number or any(map(_has_literal_infinity, mask_in(value).sources)))


def _holds_infinity(x: Tensor) -> bool:
    return bool(x.isneginf().any())


def _given(value: Value) -> tuple[float, bool]:
    """A constant, or the lowest finite element of an input; and whether there may be an infinite one."""
    if (number := facts.sampled_value(value) if value.numel == 1 else None) is not None:
        return number, math.isinf(number)
    is_argument = value.input is not None and not value.input.is_parameter
    may_mask = is_argument and value.numel > 0 and value.dtype in (*HALF, torch.float32, torch.float64)
    return (facts.sample(_lowest_mask, value) if may_mask else None) or (0.0, False)


def _lowest_mask(x: Tensor) -> tuple[float, bool]:
    lowest = x.nan_to_num(posinf=0, neginf=0).min().item()
    return (lowest, True) if lowest < -_MASKING else (0.0, bool(x.isneginf().any()))


def _combined(value: Value) -> tuple[float, list[Value]]:
    """The constant, and the operands whose overflow would reach this value."""
    op, operands = value.computes, value.operands
    if op not in (ops.ADD, ops.SUB, ops.NEG, ops.MUL, ops.DIV, ops.CLAMP, ops.MAXIMUM):
        sources = _chosen_from(value)
        return max((mask_in(x).constant for x in sources), key=abs, default=0.0), sources
    constants = [mask_in(x).constant for x in operands]
    if op.traits & Trait.ADDS:
        if len(constants) == 2 and all(constants) and value.dtype != torch.float16:
            # One minimum plus any score is finite, so only rows that both masks cover are lost.
            constants = [0.0 if _is_causal(x) else mask_in(x).constant for x in operands]
        return compute(op, *constants) or 0.0, operands
    if op.traits & Trait.PICKS:
        limit = 1 if constants[0] < 0 else -1
        is_open = math.isinf(facts.sampled_value(operands[limit]) or 0)
        return (constants[0], operands[:1]) if is_open else (min(constants[0], constants[limit], key=abs), [])
    index = 1 if op is ops.MUL and not constants[0] else 0
    gain = _gain(operands[1 - index]) if constants[index] else 0
    return (compute(op, constants[index], gain) or 0.0, [operands[index]]) if gain else (0.0, [])


def _chosen_from(value: Value) -> list[Value]:
    """The values that each element is taken from."""
    op = value.computes
    if op is ops.WHERE and _looks_for_infinity(value.operand):
        return []
    if op.traits & Trait.MOVES or op in (ops.MINIMUM, ops.MUTATED):
        return value.data
    return value.operands[:1] if op in (ops.CAST, ops.FULL, ops.DROPOUT, ops.ADDMM, ops.BADDBMM) else []


def _looks_for_infinity(condition: Value) -> bool:
    def is_test(value: Value) -> bool:
        is_comparison = value.has(Trait.COMPARES) and any(facts.literal(x) == -math.inf for x in value.operands)
        return is_comparison or value.has(Trait.CATCHES_INFINITY)

    return any(map(is_test, paths.upstream(condition, lambda step: step.dtype == torch.bool and not is_test(step))))


def _gain(factor: Value) -> float:
    """What a factor does to a mask: a number scales it, and flags such as `1 - mask` or `mask - 1` pass it on."""
    if (number := facts.sampled_value(factor)) is not None:
        return number
    reach, source = facts.sampled_range(factor), paths.origin(factor)
    if reach.magnitude > 1 and any(map(_holds_scores, paths.upstream(factor, lambda step: step.is_float))):
        return 0
    return -1 if reach.high <= 0 or (source.op is ops.SUB and facts.sampled_value(source.operands[1]) == 1) else 1


def _holds_scores(value: Value) -> bool:
    return value.has(Trait.CONTRACTS) or (
        value.op is ops.INPUT and value.is_float and bool(facts.sample(_exceeds_one, value))
    )


def _exceeds_one(x: Tensor) -> bool:
    return bool((x.float().abs() > 1).any())


@stored
def _is_causal(value: Value) -> bool:
    """Whether the only mask in `value` is a triangle, which spares an element of every row."""
    value = paths.origin(value)
    masked = [x for x in value.operands if mask_in(x).constant and facts.sampled_value(x) is None]
    if value.op in (ops.ADD, ops.SUB, ops.DIV) or (value.op is ops.WHERE and masked):
        return value.op is not ops.WHERE and len(masked) == 1 and _is_causal(masked[0])
    pattern = list(paths.upstream(value.operand if value.op is ops.WHERE else value))
    leaves = [x for x in pattern if (x.op in (ops.INPUT, ops.MUTATED) or x.has(Trait.CONTRACTS)) and x.numel > 1]
    return all(map(_is_triangle, leaves)) and any(x.op is ops.ARANGE or _is_triangle(x) for x in pattern)


def _is_triangle(value: Value) -> bool:
    if value.op in (ops.TRIU, ops.TRIL):
        return (facts.sampled_value(value.read(value.option("diagonal", 0))) or 0) >= (value.op is ops.TRIU)
    is_square = len(value.shape) > 1 and value.shape[-1] == value.shape[-2] > 1
    return value.op is ops.INPUT and is_square and bool(facts.sample(_hides_the_upper_triangle, value))


def _hides_the_upper_triangle(x: Tensor) -> bool:
    is_hidden = x == x[..., :1, -1:]
    return not is_hidden.diagonal(0, -2, -1).any() and not (~is_hidden).triu(1).any()
