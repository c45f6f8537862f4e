from collections.abc import Iterator
from itertools import pairwise

import torch

from fixed_inductor.patterns import (
    HALF,
    Defect,
    Facts,
    Failure,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Var,
    Verdict,
    compute,
    facts,
    ops,
    paths,
    rounded,
    widen,
)

#: Ops with a guard of their own, and its default.
_SELF_GUARDED = {ops.NORMALIZE: 1e-12, ops.COSINE_SIMILARITY: 1e-8, ops.LOGIT: 0.0}
_LARGEST_EPSILON = 0.01


class VanishingEpsilon(Rule):
    """A guard against dividing by zero, or against `log(0)`, rounds away in the tensor's dtype.

    In fp16, `1e-8` is 0 and `1 - 1e-4` is 1; in bf16, `1 - 1e-3` is 1. `F.normalize` has such a guard by default, so
    in fp16 transformers' Swinv2 gives NaN on a padded image.

    ```python
    return (x - low) / (high - low + 1e-8)
    ```

    The guard may be a sum, a clamp, a maximum, a `where` or a factor, and may be lost at once or in a later cast.

    **Repair.** The guard and the division or logarithm that it protects run in fp32. A guard that fp32 loses too,
    such as `1 - 1e-8`, is only reported.

    **Left alone.** An explicit 0; a guard that the dtype can hold; one that protects nothing, or that another guard
    backs up; a result that is tested for NaN.
    """

    name = "vanishing-epsilon"
    advice = "compute it in float32, or use an epsilon that the dtype can hold"
    pattern = Op((ops.ADD, ops.SUB, ops.MUL, ops.WHERE, *_SELF_GUARDED)) | Op(Trait.PICKS, Var(), Var())

    def judge(self, match: Match, facts: Facts) -> Verdict:
        value = match.root
        losses = [(guard, steps) for guard in _guards(value) for steps in _unprotected(value, guard)]
        if not losses:
            return None
        if not (losses := [(guard, steps) for guard, steps in losses if _is_needed(value, guard)]):
            return LeftAlone("the data never takes the value that the guard is there for")
        if not (losses := [loss for loss in losses if not facts.is_handled(loss[1][-1], Failure.NON_FINITE)]):
            return LeftAlone("the program handles the result")

        curable = [(guard, steps) for guard, steps in losses if not _fails(guard, steps, torch.float32)]
        guard, steps = (curable or losses)[0]
        dtype = next((step.dtype for step in steps if step.dtype in HALF), value.dtype)
        problem = f"the guard {guard!r} rounds to {round(guard)} in {dtype}"
        if not curable:
            return Defect(value, problem, "float32 cannot hold it either", steps)
        region = [x for _, steps in curable for x in (*steps, *_numerator_guard(steps[-1]), *_while_huge(steps[-1]))]
        # A constant made as a tensor, as by `full_like`, is already rounded.
        constants = [x for step in region for x in step.operands if facts.sampled_value(x) is not None]
        made = [x for constant in constants for x in paths.upstream(constant)]
        return Defect(value, problem, Repair("the guarded code runs in float32", lambda: widen(region + made)), region)


def _guards(value: Value) -> list[float]:
    """The constant operands that are close to 0, 1 or -1."""
    if not value.is_float:
        return []
    if value.op in _SELF_GUARDED:
        epsilon = facts.sampled_value(value.read(value.option("eps", _SELF_GUARDED[value.op]))) or 0.0
        return ([epsilon, 1 - epsilon] if value.op is ops.LOGIT else [epsilon]) if epsilon else []
    numbers = [facts.sampled_value(operand) for operand in value.data]
    guards = [x for x in numbers if x and abs(x) < 1.5 and 0 < abs(x - round(x)) <= _LARGEST_EPSILON]
    return [guard for guard in guards if None in numbers and (value.op is not ops.MUL or round(guard))]


def _is_needed(value: Value, guard: float) -> bool:
    data = next((x for x in value.operands if facts.sampled_value(x) is None), value)
    edge = -round(guard) if value.op is ops.ADD else round(guard)
    return value.op in (ops.WHERE, *_SELF_GUARDED) or facts.sampled_range(data).holds(edge)


def _unprotected(start: Value, guard: float) -> Iterator[list[Value]]:
    """Each trail from a guard to an op that is infinite where the guard should have acted."""
    if start.op in _SELF_GUARDED:
        trails = [[start]]
    else:
        ends = paths.readers(start, lambda step: _keeps_number(step) or (step.op.fold and not _may_have_pole(step)))
        trails = [[*steps, end] for end, steps in ends if _poles(end, steps[-1])]
    return (steps for steps in trails if _fails(guard, steps) and not _fails(guard, steps, torch.float64))


def _fails(guard: float, steps: list[Value], dtype: torch.dtype | None = None) -> bool:
    """Whether the worst case for the guard ends on a pole, if each step is rounded to `dtype` or to its own."""
    start, pole = steps[0], steps[-1]
    number = rounded(guard, dtype or start.dtype)
    if start is pole:
        return number == round(guard)
    if start.has(Trait.ADDS):
        number -= round(guard)
    for before, step in pairwise(steps[:-1]):
        if (result := _follow(step, before, number)) is None:
            return False
        number = rounded(result, dtype or step.dtype)
    return number in _poles(pole, steps[-2])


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


def _numerator_guard(pole: Value) -> list[Value]:
    """`(a + eps) / (b + eps)` is 1 at zero only if both guards hold."""
    steps = paths.trail(pole.operand)
    return steps if pole.op is ops.DIV and steps[0].op is ops.ADD and _guards(steps[0]) else []


def _while_huge(pole: Value) -> list[Value]:
    """An inverse is huge at zero, until it is multiplied by the data or its logarithm is taken."""
    if pole.has(Trait.LOGARITHM):
        return []
    is_inverse = len(facts.product(pole).numerator) == 0 or pole.op is ops.RSQRT or pole.op is ops.POW
    uses = paths.readers(pole, lambda x: paths.is_transparent(x) or x.op is ops.SQRT or facts.sampled_scale(x))
    ends = ((end, steps) for end, steps in uses if end.has(Trait.LOGARITHM) or (is_inverse and end.op is ops.MUL))
    return [step for end, steps in ends for step in (*steps, end)]
