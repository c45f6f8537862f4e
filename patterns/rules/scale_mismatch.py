from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch

from fixed_inductor.patterns import (
    BYTES,
    FP8,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Var,
    Verdict,
    facts,
    insert,
    ops,
    paths,
    repeat,
    replace,
    set_operand,
)

_POWER = Op(ops.ROUND, Op(ops.LOG2, Var("scale"), direct=True), name="rounding", direct=True)
_EXPONENT = _POWER | Op(ops.CLAMP, _POWER, direct=True)
_POWER_OF_TWO = Op(ops.EXP2, _EXPONENT, direct=True) | Op(ops.POW, 2, _EXPONENT, direct=True)
_SCALE_DTYPES = (*FP8, torch.float8_e8m0fnu)


class ScaleMismatch(Rule):
    """Codes are dequantized or returned with another scale than they were quantized with.

    A scale that is rounded to a power of two afterwards makes every value up to twice as large. One that is applied in
    the same direction both times makes it wrong by the square of the scale.

    ```python
    codes = (x / scale).to(torch.float8_e4m3fn)
    return codes, torch.exp2(torch.log2(scale).ceil())
    ```

    **Repair.** The data is quantized with the rounded scale. Codes that were divided by their own maximum are
    multiplied by it again.

    **Left alone.** A gain that is folded into the scale; scales that are applied after a product of codes; a scale that
    is stored in half precision, or was rounded before it was used; codes that also meet the scale that they were made
    with. These are only reported: a rounding that may push the codes out of range, where nothing clamps them; a scale
    that is cast to FP8 afterwards, as double quantization does on purpose; and a scale that is applied twice, where the
    graph does not show which time is wrong.
    """

    name = "scale-mismatch"
    advice = "round the scale first, divide by it to quantize, and multiply by it to dequantize"
    pattern = Op((ops.MUL, ops.DIV))

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if (scaling := _Scaling.of(match.root)) is None or not (uses := list(_uses_of_codes(match.root))):
            return None
        rescalings = [
            (each, steps) for reader, steps in uses if (each := _Scaling.of(reader)) and each.data is steps[-1]
        ]
        own = [each for each, _ in rescalings if paths.same_elements(each.scale, scaling.scale, exactly=True)]
        returned = [steps for reader, steps in uses if reader.op is ops.OUTPUT and _are_codes(steps[-1])]
        if any(each.power != scaling.power for each in own) or (returned and _is_handed_out(scaling.scale)):
            return LeftAlone("the codes meet the scale that they were made with")
        if own:
            return _judge_twice(scaling, own[0]) if _is_final(own[0].value) else None

        pairings = [(each.scale, steps) for each, steps in rescalings if each.power != scaling.power]
        results = [x for reader, _ in uses if reader.op is ops.OUTPUT for x in reader.operands if x.is_float]
        pairings += [(_scale_trail(x)[0], steps) for steps in returned for x in results]
        for scale, steps in pairings:
            if rounding := _rounding(scaling.scale, scale):
                return _judge_rounded(scaling, rounding, any(step.op is ops.CLAMP for step in steps))
        return None


@dataclass(frozen=True)
class _Scaling:
    """`data * scale ** power`, where the scale is no constant and has fewer elements than the data."""

    value: Value
    data: Value
    #: From the scale to the operand that it is, through views, casts and inverses.
    steps: list[Value]
    power: int

    @classmethod
    def of(cls, value: Value) -> _Scaling | None:
        if value.op not in (ops.MUL, ops.DIV) or not value.is_float:
            return None
        for data, factor in (value.operands, value.operands[::-1])[: 2 if value.op is ops.MUL else 1]:
            steps = _scale_trail(factor)
            is_scale = steps[0].is_float and not steps[0].is_number and not paths.is_mask(factor)
            if is_scale and steps[0].numel < data.numel and facts.literal(steps[0]) is None:
                inversions = sum(map(_inverts, steps[1:])) + (value.op is ops.DIV)
                return cls(value, data, steps, (-1) ** inversions)
        return None

    @property
    def scale(self) -> Value:
        return self.steps[0]


def _inverts(step: Value) -> bool:
    return step.op is ops.RECIPROCAL or (step.op is ops.DIV and facts.literal(step.operand) == 1)


def _moves_scale(step: Value) -> bool:
    return _inverts(step) or (
        paths.is_transparent(step) and (step.op is not ops.CAST or step.dtype not in _SCALE_DTYPES)
    )


def _scale_trail(factor: Value) -> list[Value]:
    steps = [factor]
    while _moves_scale(step := steps[-1]):
        steps.append(step.operands[1] if step.op is ops.DIV else step.operand)
    return steps[::-1]


def _is_handed_out(scale: Value) -> bool:
    """Whether the caller has it. A graph does not show that an input is returned."""
    return scale.op is ops.INPUT or any(reader.is_result for reader, _ in paths.readers(scale, _moves_scale))


def _are_codes(value: Value) -> bool:
    return value.dtype in (*FP8, *BYTES)


def _uses_of_codes(scaled: Value) -> Iterator[tuple[Value, list[Value]]]:
    """What reads the scaled data once it has been rounded to codes, with the trail from `scaled`."""

    def keeps_size(step: Value) -> bool:
        return step.op in (ops.VIEW, ops.CLAMP, ops.ROUND) or (step.op is ops.CAST and step.dtype != torch.bool)

    for reader, steps in paths.readers(scaled, keeps_size):
        is_data = all(step.operand is before for before, step in pairwise(steps))
        if is_data and any(_are_codes(step) or step.op is ops.ROUND for step in steps):
            yield reader, steps


# The same direction twice.


def _is_final(rescaled: Value) -> bool:
    """False if another factor follows, which may make up for it."""
    return not any(reader.has(Trait.SCALES) for reader, _ in paths.readers(rescaled))


def _judge_twice(first: _Scaling, second: _Scaling) -> Verdict:
    problem = f"data is {'multiplied' if first.power > 0 else 'divided'} by its scale to quantize and to dequantize"
    if _power_of_maximum(first.scale, first.data) * first.power >= 0:
        return Defect(second.value, problem, "the graph does not show which of the two is wrong", [first.value])
    inverse = torch.div if second.value.op is ops.MUL else torch.mul
    repair = Repair(
        "the second undoes the first", lambda: replace(second.value, inverse, second.data, second.steps[-1])
    )
    return Defect(second.value, problem, repair, [first.value])


def _power_of_maximum(scale: Value, data: Value) -> int:
    """1 if the scale grows with the data's largest element, and -1 if it shrinks."""

    def guards(step: Value) -> bool:
        return paths.is_transparent(step) or step.op in (ops.CLAMP, ops.ADD)

    powers = facts.product(paths.origin(scale, guards)).powers
    maxima = {factor: paths.origin(factor, guards) for factor in powers}
    return sum(powers[x] for x, top in maxima.items() if top.op is ops.AMAX and paths.shares_data(top, data))


# A scale that is rounded afterwards.


def _rounding(scale: Value, rounded: Value) -> list[Value]:
    """The steps from `scale` to `rounded`, if they make it a power of two or a byte, and leave its size otherwise."""
    if rounded.op is ops.CAST and rounded.dtype in _SCALE_DTYPES:
        source, steps = rounded.operand, [rounded]
    elif match := _POWER_OF_TWO.match(rounded):
        source, steps = match["scale"], sorted(match.inner)
    else:
        return []
    limited = paths.trail(source, lambda x: x.op is ops.CLAMP and paths.origin(x) is not scale)
    return [*limited, *steps] if paths.origin(limited[0]) is scale and not _is_rounded(scale, rounded) else []


def _is_rounded(scale: Value, rounded: Value) -> bool:
    """Whether the scale has been through the dtype of `rounded` already, or is made from a power of two."""
    steps = paths.upstream(scale, lambda step: not step.has(Trait.REDUCES) and step.numel <= scale.numel)
    return any(
        step.op in (ops.EXP2, ops.LDEXP, ops.BITCAST)
        or (step.op is ops.POW and facts.literal(step.operand) == 2)
        or (step.dtype in _SCALE_DTYPES and step.dtype in (rounded.dtype, torch.float8_e8m0fnu))
        for step in steps
    )


def _judge_rounded(scaling: _Scaling, rounding: list[Value], is_clamped: bool) -> Verdict:
    at, problem = scaling.value, "data is quantized with a scale that is rounded afterwards"
    if rounding[-1].dtype in FP8:
        return Defect(at, problem, "the scales may be quantized afterwards on purpose", [rounding[-1]])
    shrinks_codes = any(step.spelling == ("ceil" if scaling.power < 0 else "floor") for step in rounding[1:])
    if not shrinks_codes and not is_clamped:
        return Defect(at, problem, "the rounded scale may push the codes out of range", [rounding[-1]])

    def repair() -> None:
        rounded = _applied(rounding, scaling.scale, at)
        scale = insert(at, lambda x: x.to(scaling.scale.dtype), rounded)
        set_operand(at, at.operands.index(scaling.steps[-1]), _applied(scaling.steps, scale, at))

    return Defect(at, problem, Repair("it is quantized with the rounded scale", repair), [rounding[-1]])


def _applied(steps: list[Value], start: Value, at: Value) -> Value:
    """What the steps make of `start`, in place of their first."""
    for before, step in pairwise(steps):
        start = repeat(step, {step.operands.index(before): start}, at)
    return start
