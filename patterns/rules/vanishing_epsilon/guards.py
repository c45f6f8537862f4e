"""Finds the guards in a program, and follows the number that each leaves to the op that it protects."""

from itertools import pairwise

import torch

from fixed_inductor.patterns import Trait, Value, compute, facts, ops, paths, rounded

#: Ops with a guard of their own, and its default.
SELF_GUARDED = {ops.NORMALIZE: 1e-12, ops.COSINE_SIMILARITY: 1e-8, ops.LOGIT: 0.0}
_LARGEST_EPSILON = 0.01


def guards(value: Value) -> list[float]:
    """The constant operands that are close to 0, 1 or -1."""
    if not value.is_float:
        return []
    if value.op in SELF_GUARDED:
        epsilon = facts.sampled_value(value.read(value.option("eps", SELF_GUARDED[value.op]))) or 0.0
        return ([epsilon, 1 - epsilon] if value.op is ops.LOGIT else [epsilon]) if epsilon else []
    numbers = [_written_number(operand) for operand in value.data]
    small = [x for x in numbers if x and abs(x) < 1.5 and 0 < abs(x - round(x)) <= _LARGEST_EPSILON]
    return [guard for guard in small if None in numbers and (value.op is not ops.MUL or round(guard))]


def _written_number(operand: Value) -> float | None:
    """A constant, or an epsilon as it was before a scalar was folded into it, as Adam folds in its step size."""
    if (number := facts.sampled_value(operand)) is not None or not is_scaled(operand):
        return number
    return next(filter(None, map(facts.sampled_value, operand.operands)))


def is_scaled(operand: Value) -> bool:
    """Whether it is an epsilon times or over a scalar that is known only at run time."""
    if operand.op not in (ops.MUL, ops.DIV) or operand.shape != () or facts.sampled_value(operand) is not None:
        return False
    candidates = operand.operands if operand.op is ops.MUL else operand.operands[:1]
    return any(x.is_number and 0 < abs(facts.sampled_value(x) or 0) <= _LARGEST_EPSILON for x in candidates)


def is_needed(value: Value, guard: float) -> bool:
    data = next((x for x in value.operands if _written_number(x) is None), value)
    edge = -round(guard) if value.op is ops.ADD else round(guard)
    return value.op in (ops.WHERE, *SELF_GUARDED) or facts.sampled_range(data).holds(edge)


def trails_to_poles(start: Value) -> list[list[Value]]:
    """Each trail from a guard to an op that is infinite somewhere."""
    if start.op in SELF_GUARDED:
        return [[start]]

    def passes(step: Value) -> bool:
        if step.op is ops.DIV and step.operands[1].numel == 1:
            return not paths.is_computed_from(step.operands[1], start)
        return _keeps_number(step) or (step.op.fold is not None and not _may_have_pole(step))

    return [[*steps, end] for end, steps in paths.readers(start, passes) if _poles(end, steps[-1])]


def fails(guard: float, steps: list[Value], dtype: torch.dtype | None = None) -> bool:
    """Whether the worst case for the guard ends on a pole, if each step is rounded to `dtype` or to its own."""
    if len(steps) == 1:
        return rounded(guard, dtype or steps[0].dtype) == round(guard)
    return worst_case(guard, steps[:-1], dtype) in _poles(steps[-1], steps[-2])


def worst_case(guard: float, steps: list[Value], dtype: torch.dtype | None = None) -> float | None:
    """What the last step gives where the guard acts, if each is rounded to `dtype` or to its own."""
    number = rounded(guard, dtype or steps[0].dtype)
    if steps[0].has(Trait.ADDS):
        number -= round(guard)
    for before, step in pairwise(steps):
        if (result := _follow(step, before, number)) is None:
            return None
        number = rounded(result, dtype or step.dtype)
    return number


def _may_have_pole(value: Value) -> bool:
    """A division by a constant has none."""
    if value.op is ops.POW:
        return (facts.sampled_value(value.operands[1]) or 0) < 0
    return bool(value.op.poles) and facts.sampled_value(value.operands[value.op.pole_operand]) is None


def _poles(value: Value, operand: Value) -> tuple[int, ...]:
    is_read = _may_have_pole(value) and value.operands[value.op.pole_operand] is operand
    return value.op.poles or (0,) if is_read else ()


def _keeps_number(step: Value) -> bool:
    """Whether it gives a number if all that it combines is that number, or 0."""
    is_summary = (step.has(Trait.REDUCES) and step.has(Trait.PICKS)) or step.op in (ops.SUM, ops.MEAN)
    return paths.rearranges(step) or step.has(Trait.JOINS) or is_summary


def _follow(step: Value, operand: Value, number: float) -> float | None:
    """What `step` gives where `operand` is `number`, and its other operands are of no help."""

    def worst(other: Value) -> float:
        nearest_to_zero = sorted([0.0, *facts.sampled_range(other)])[1]
        return facts.sampled_value(other) or (1.0 if step.has(Trait.SCALES) else nearest_to_zero)

    return (
        number
        if _keeps_number(step)
        else compute(step.op, *(number if x is operand else worst(x) for x in step.operands))
    )
