"""Lets a softmax take a score that has overflowed for the lowest finite one.

Whether a score overflows depends on what Inductor fuses, so the test is made where the softmax reads it. A row with one
finite score keeps its weights, and a literal -inf stays.
"""

import math
import operator
from collections.abc import Iterator
from functools import partial, reduce
from itertools import pairwise

import torch
from torch import Tensor

from fixed_inductor.lowering.gradients import with_gradient
from fixed_inductor.patterns import (
    HALF,
    CannotRepair,
    Trait,
    Value,
    cast,
    insert,
    ops,
    paths,
    reach,
    repeat,
    replace,
    set_operand,
    substitute,
    widen,
)
from fixed_inductor.patterns.rules.mask_overflow.masks import mask_in, overflows

_NO_NARROWING = [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.float32)]


def can_widen(softmax: Value) -> bool:
    """Whether fp32 holds the masks of fp16 attention. Widening them leaves a chain that can still be fused."""
    mask, values = mask_in(softmax.operand), list(_overflowed(softmax.operand))
    fits = abs(mask.constant) <= torch.finfo(torch.float32).max
    is_plain = not any(value.is_written or value.op.is_opaque for value in values)
    has_product = any(x.has(Trait.CONTRACTS) and x.dtype == torch.float16 for x in paths.upstream(softmax))
    return mask.overflow is not None and fits and is_plain and has_product


def widen_masks(softmax: Value) -> None:
    widen([*_overflowed(softmax.operand), softmax])


def added_mask(softmax: Value) -> tuple[Value, Value] | None:
    """The sum that ends bf16 or fp32 attention scores, and its one operand that has overflowed."""
    steps = paths.trail(softmax.operand, paths.keeps_order)
    total = steps[0]
    masks = [x for x in total.operands if mask_in(x).constant] if total.op is ops.ADD else []
    if len(masks) != 1 or not mask_in(masks[0]).overflow or masks[0].is_number:
        return None
    dtypes = [value.dtype for value in (masks[0], *steps, softmax)]
    is_never_narrowed = all(pair in _NO_NARROWING for pair in pairwise(dtypes))
    is_private = all(len(step.users) == 1 and not step.is_written for step in steps)
    has_product = any(x.has(Trait.CONTRACTS) for x in paths.upstream(total))
    return (total, masks[0]) if is_never_narrowed and is_private and has_product else None


def floor_mask(total: Value, mask: Value) -> None:
    """No score moves the lowest number of these dtypes. Inductor still finds the attention that it would have fused."""
    set_operand(total, total.operands.index(mask), _floored(mask, total, mask.dtype))


def floor_scores(softmax: Value) -> None:
    def in_lost_rows(floored: Tensor, x: Tensor) -> Tensor:
        return torch.where(x.detach().amax(softmax.option("dim"), keepdim=True) == -math.inf, floored, x)

    if softmax.requires_grad and softmax.dtype in HALF and any(map(_stores_masked_scores, paths.upstream(softmax))):
        raise CannotRepair("backward would save scores that overflow, and the softmax would read them rounded and not")
    scores = _floored(softmax.operand, softmax)
    shows_masked_scores = softmax.op is ops.LOG_SOFTMAX and softmax.numel
    if shows_masked_scores and softmax.option("dim") is not None:
        scores = insert(softmax, in_lost_rows, scores, softmax.operand)
    options = {name: x for name, x in (("dtype", scores.dtype), ("half_to_float", False)) if softmax.option(name)}
    substitute(softmax, repeat(softmax, {0: scores}, None, **options))


def _stores_masked_scores(step: Value) -> bool:
    """Backward computes an fp32 softmax again, from the last value that it cannot compute, such as an indexed write."""
    return step.op is ops.SETITEM and step.operand.dtype == torch.float16 and bool(mask_in(step.operand).constant)


def floor_shifted_scores(shifted: Value) -> None:
    """For a softmax by hand, which starts with `scores - scores.amax()`."""
    top = shifted.operands[1]
    maximum = paths.reduction_over(top)
    if maximum is None:
        raise CannotRepair("the maximum is not subtracted from the row that it was taken of")
    own = {step.dtype for step in paths.trail(shifted.operand)}
    if any(step.dtype in HALF and step.dtype not in own for x in (top, maximum.operand) for step in paths.trail(x)):
        raise CannotRepair("the maximum is rounded, and other code may make up for that")
    if top.requires_grad and not paths.same_elements(maximum.operand, shifted.operand, with_gradients=True):
        raise CannotRepair("the maximum has a gradient that the scores do not have")
    dims, is_detached = paths.reduced_dims(maximum), not top.requires_grad

    def shift(x: Tensor) -> Tensor:
        return x - (x.detach() if is_detached else x).amax(dims, keepdim=True)

    replace(shifted, shift, _floored(shifted.operand, shifted))


def _floored(scores: Value, at: Value, dtype: torch.dtype | None = None) -> Value:
    def floor(x: Tensor, is_meant: Tensor | None = None) -> Tensor:
        x = x.to(dtype or torch.promote_types(x.dtype, torch.float32))
        info = torch.finfo(x.dtype)
        # Where Inductor has dropped a cast, the number is too low and not yet infinite.
        is_too_low = (x == -math.inf) | (x < info.min) if dtype else x == -math.inf
        has_overflowed = is_too_low if is_meant is None else is_too_low & ~is_meant
        # What was the lowest number moves up by a step, and so still outweighs what has overflowed.
        result = torch.where(has_overflowed, info.min, torch.where(x == info.min, info.min * (1 - info.eps), x))
        return with_gradient(result, x) if scores.requires_grad else result

    is_meant = _literal_infinities(scores) if mask_in(scores).overflow else _infinities(scores, at)
    floored = insert(at, floor, scores, *filter(None, [is_meant]))
    if mask_in(scores).overflow:
        for value in sorted(_overflowed(scores)):
            _round_fill(value)
    return floored


def _overflowed(scores: Value) -> Iterator[Value]:
    return reach([scores], lambda value: (x for x in mask_in(value).sources if mask_in(x).overflow))


def _round_fill(fill: Value) -> None:
    """Outside Inductor, as under `scan`, torch refuses to fill with a number that the dtype cannot hold."""
    for index, x in enumerate(fill.operands):
        if not x.is_number or not overflows(mask_in(x).constant, fill) or fill.dtype not in HALF:
            continue
        if fill.op is ops.FULL:
            substitute(fill, repeat(fill, {}, dtype=torch.float32))
        elif fill.computes is ops.WHERE and fill.spelling != "where":
            wide = partial(torch.full, (), dtype=torch.float32, device=fill.device)
            set_operand(fill, index, cast(fill, insert(fill, wide, x), fill.dtype))


def _literal_infinities(scores: Value) -> Value | None:
    """Where a -inf has come in, and is no overflow. It is not followed through a write in place."""
    flags: dict[Value, Value | None] = {}
    for value in sorted(x for x in _overflowed(scores) if mask_in(x).has_infinity and not x.is_written):
        own = {x: flags.get(x) if mask_in(x).overflow else _infinities(x, value) for x in mask_in(value).sources}
        if found := list(filter(None, own.values())):
            flags[value] = _moved(value, own) if value.has(Trait.MOVES) else insert(value, _either, *found)
    return flags.get(scores)


def _infinities(value: Value, at: Value) -> Value | None:
    if not mask_in(value).has_infinity:
        return None
    return (
        insert(at, partial(torch.full, (), True, device=at.device))
        if value.is_number
        else insert(at, torch.isinf, value)
    )


def _either(*flags: Tensor) -> Tensor:
    return reduce(operator.or_, flags).clone()


def _moved(move: Value, flags: dict[Value, Value | None]) -> Value:
    """Moves the flags as `move` moves the scores."""
    operands: dict[int, Value] = {}
    for index, operand in enumerate(move.operands):
        if operand in flags and operand.is_number and move.op is not ops.WHERE:
            operands |= {index: move.read(True)} if flags[operand] else {}
        elif operand in flags and operand.is_number:
            operands[index] = move.read(flags[operand] is not None)
        elif operand in flags and (own := flags[operand]):
            operands[index] = insert(move, lambda flag, like: flag.expand(like.shape), own, operand)
        elif operand in flags:
            operands[index] = insert(move, partial(torch.zeros_like, dtype=torch.bool), operand)
    return repeat(move, operands)
