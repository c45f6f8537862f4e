import math
from typing import NamedTuple

import torch

from fixed_inductor.patterns import (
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
    facts,
    insert,
    ops,
    paths,
    reach,
    repeat,
    replace,
    replay,
    set_operand,
    stored,
)

_X = Var("x")
_MAX, _MIN = Op(ops.AMAX, _X), Op(ops.AMIN)
_TOP = _MAX | Op(ops.ABS, _MAX) | Op((ops.CLAMP, ops.MAXIMUM), _MAX, 0)
_BOTTOM = _MIN | Op(ops.CLAMP, _MIN, Var(), 0) | Op(ops.MINIMUM, _MIN, 0)
_ABS_MAX = Op(ops.AMAX, Op(ops.ABS, _X)) | Op(ops.MAXIMUM, _TOP, -_BOTTOM | Op(ops.ABS, _BOTTOM))
_ROUNDED_LOG = Op(ops.ROUND, Op(ops.LOG2, _X))
_EXPONENT = _ROUNDED_LOG | _ROUNDED_LOG + Var() | _ROUNDED_LOG - Var()
_POWER_OF_TWO = Op(ops.EXP2, _EXPONENT) | Op(ops.POW, 2, _EXPONENT)
_SCALE = Var("scale")


class ZeroAmaxScale(Rule):
    """A scale taken from `amax(abs(x))` is zero for an all-zero row, and is divided by.

    The row becomes NaN. Padding, dead ReLUs and zero-initialised adapters all make such rows. torchao 0.18 does this
    in its float8 quantizer.

    ```python
    scale = x.abs().amax(-1, keepdim=True) / 448
    codes = (x / scale).to(torch.float8_e4m3fn)
    ```

    **Repair.** Where the scale is exactly zero, the division uses 1. Every other row keeps its bits. The scale may be
    inverted, limited from above, rounded to a power of two, or shared by several tensors.

    **Left alone.** A scale that is already guarded, before or after the division; a maximum with no `abs`; a ratio of
    something else to the maximum, such as a relative error; an infinite inverse that loses a `min` or a clamp, or that
    scales nothing; a result that is tested for NaN or reduced by a NaN-aware op.
    """

    name = "zero-amax-scale"
    fails_when = "small"
    advice = "divide by torch.where(scale == 0, 1, scale), or clamp the maximum from below"
    pattern = Op(ops.DIV, Var("numerator"), _SCALE) | Op(ops.RECIPROCAL, _SCALE) | Op(ops.POW, _SCALE, -1)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        quotient, scale = match.root, match["scale"]
        if (maximum := _zero_with_maximum(scale)) is None:
            return None
        factors = facts.product(match["numerator"]).numerator if "numerator" in match else []
        dividends = [factor for factor in factors if facts.sampled_value(factor) is None]
        later = [x for reader, _ in paths.readers(quotient) if reader.op is ops.MUL for x in reader.operands]
        if dividends and not any(map(maximum.is_taken_of, (*dividends, *later))):
            return LeftAlone("something else is divided by the maximum, as in a relative error")
        if not dividends and (facts.is_absorbed(quotient, Failure.PLUS_INFINITY) or not _is_multiplier(quotient)):
            return LeftAlone("the infinite inverse does its job, as in gradient clipping")
        if facts.is_handled(quotient, Failure.NAN if dividends else Failure.PLUS_INFINITY):
            return LeftAlone("the program handles the result")
        if all(_fills_with_a_constant(reader) for reader, _ in paths.readers(quotient)):
            return LeftAlone("the result is masked")

        def repair() -> None:
            if not dividends:
                _keep_inverses_zero(quotient, scale)
            safe = insert(quotient, lambda scale: torch.where(scale == 0, 1.0, scale), scale)
            set_operand(quotient, int("numerator" in match), safe)

        problem = "a scale from the largest magnitude is zero for an all-zero row, and dividing by it gives NaN"
        return Defect(quotient, problem, Repair("a scale of exactly zero divides as 1", repair), maximum.steps)


class _Maximum(NamedTuple):
    """The largest magnitude of `tensors`, and the `steps` from there to a scale."""

    tensors: tuple[Value, ...]
    steps: tuple[Value, ...]

    def is_taken_of(self, value: Value) -> bool:
        """Whether `value` is one of the tensors, a part or a factor of one, or the maximum of a part."""
        source = paths.origin(value, lambda step: _moves(step) or step.op in (ops.ABS, ops.NEG))
        wholes = reach(self.tensors, lambda x: x.data if _moves(x) or x.has(Trait.JOINS | Trait.SCALES) else ())
        return any(paths.same_elements(source, whole) for whole in (*wholes, *self.steps))


def _moves(value: Value) -> bool:
    return paths.rearranges(value) or value.op is ops.PAD


@stored
def _zero_with_maximum(value: Value) -> _Maximum | None:
    """The maximum that `value` is zero with."""
    if not value.is_float or value.dtype == torch.float8_e8m0fnu:
        return None
    if value.op is ops.NORM and facts.sampled_value(value.read(value.option("p"))) == math.inf:
        return _Maximum((value.operand,), (value,))
    if value.op in (ops.AMAX, ops.MAXIMUM) and (match := _ABS_MAX.match(value)):
        return _Maximum((paths.origin(match["x"], lambda step: step.op is ops.AMINMAX),), match.inner)
    if value.op is ops.MAXIMUM or value.has(Trait.JOINS):
        found = list(filter(None, map(_zero_with_maximum, value.operands)))
        found = found if len(found) == len(value.operands) else []
    else:
        found = list(filter(None, map(_zero_with_maximum, _zero_with(value))))[:1]
    tensors, steps = (tuple(dict.fromkeys(x for maximum in found for x in maximum[field])) for field in (0, 1))
    return _Maximum(tensors, (*steps, value)) if found else None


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


def _is_multiplier(inverse: Value) -> bool:
    """Whether it scales data or is handed on. In a formula such as `exp(-1 / amax)`, an infinity may be right."""

    def rescales(step: Value) -> bool:
        is_constant_scale = facts.sampled_scale(step) is not None and step.numel == inverse.numel
        return is_constant_scale or _moves(step) or step.has(Trait.MOVES | Trait.PICKS) or step.op is ops.CAST

    def scales(reader: Value, operand: Value) -> bool:
        if _inverts(reader, operand):
            return _is_divisor(reader)
        is_use = reader.computes.traits & (Trait.SCALES | Trait.CONTRACTS) or reader.op is ops.LOG2
        may_quantize = reader.op.is_opaque and len(reader.operands) > 1
        return bool(is_use) or may_quantize or reader.is_result or reader.op is ops.MUTATED

    uses = paths.readers(inverse, rescales)
    return not _divides_other_data(inverse) and any(scales(reader, steps[-1]) for reader, steps in uses)


def _inverts(reader: Value, operand: Value) -> bool:
    is_division = reader.op is ops.DIV and reader.operands[1] is operand and facts.literal(reader.operand) is not None
    return is_division or reader.op is ops.RECIPROCAL


def _is_divisor(value: Value) -> bool:
    return any(x.op is ops.DIV and x.operands[1] is steps[-1] for x, steps in paths.readers(value))


def _keep_inverses_zero(multiplier: Value, scale: Value) -> None:
    """The scale that dequantizes an all-zero row is 0, which is right as it is."""
    for reader, steps in list(paths.readers(multiplier)):
        if _inverts(reader, steps[-1]) and not _is_divisor(reader) and scale.shape == multiplier.shape:
            is_zero = insert(multiplier, lambda scale: scale == 0, scale)
            replace(
                reader, lambda x, is_zero: torch.where(is_zero, 0.0, x), repeat(reader, {}), replay(steps[1:], is_zero)
            )


def _divides_other_data(inverse: Value) -> bool:
    """Dividing by the infinity gives a 0 that is right."""
    divisions = (x for x, steps in paths.readers(inverse) if x.op is ops.DIV and x.operands[1] is steps[-1])
    return any(x.operand.numel > 1 and not paths.is_computed_from(x.operand, inverse, bool) for x in divisions)


def _fills_with_a_constant(value: Value) -> bool:
    return value.op is ops.WHERE and any(facts.literal(branch) is not None for branch in value.data)
