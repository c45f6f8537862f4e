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
    repeat,
    replace,
    replay,
    set_operand,
)
from fixed_inductor.patterns.rules.zero_amax_scale.kernel_form import judge_quotient
from fixed_inductor.patterns.rules.zero_amax_scale.maximum import Maximum, moves, zero_with_maximum

_SCALE = Var("scale")


class ZeroAmaxScale(Rule):
    """A scale taken from `amax(abs(x))` is zero for an all-zero row, and is divided by.

    The row becomes NaN. Padding, dead ReLUs and zero-initialised adapters all make such rows. torchao 0.18 does this
    in its float8 quantizer, and in its blockwise Triton kernels.

    ```python
    scale = x.abs().amax(-1, keepdim=True) / 448
    codes = (x / scale).to(torch.float8_e4m3fn)
    ```

    **Repair.** Where the scale is exactly zero, the division uses 1. Every other row keeps its bits. The scale may be
    inverted, limited from above, rounded to a power of two, or shared by several tensors.

    **Left alone.** A scale that is already guarded, before or after the division; a maximum with no `abs`; a ratio of
    something else to the maximum, such as a relative error; an infinite inverse that loses a `min` or a clamp, or that
    scales nothing; a result that is tested for NaN or reduced by a NaN-aware op. In a Triton kernel: a NaN that meets
    only comparisons, or a clamp, which drops it there.
    """

    name = "zero-amax-scale"
    fails_when = "small"
    advice = "divide by torch.where(scale == 0, 1, scale), or clamp the maximum from below"
    pattern = Op(ops.DIV, Var("numerator"), _SCALE) | Op(ops.RECIPROCAL, _SCALE) | Op(ops.POW, _SCALE, -1)
    kernel_pattern = Op(ops.DIV, Var("numerator"), _SCALE)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        quotient, scale = match.root, match["scale"]
        if (maximum := zero_with_maximum(scale)) is None:
            return None
        factors = facts.product(match["numerator"]).numerator if "numerator" in match else []
        dividends = [factor for factor in factors if facts.sampled_value(factor) is None]
        later = [x for reader, _ in paths.readers(quotient) if reader.op is ops.MUL for x in reader.operands]
        if dividends and not any(map(maximum.is_taken_of, (*dividends, *later))):
            return LeftAlone("something else is divided by the maximum, as in a relative error")
        if not dividends and (_is_capped(quotient, maximum) or not _is_multiplier(quotient)):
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

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_quotient(match.root)


def _is_capped(inverse: Value, maximum: Maximum) -> bool:
    """Whether it loses a `min` or a clamp, perhaps times a step or a limit. Only the measured data is 0 beside it."""

    def stays_infinite(step: Value) -> bool:
        is_scaled = step.op is ops.MUL and step.numel == inverse.numel
        return paths.is_transparent(step) or (is_scaled and not any(map(maximum.is_taken_of, step.operands)))

    multiples = {inverse, *(steps[-1] for _, steps in paths.readers(inverse, stays_infinite))}
    return any(facts.is_absorbed(x, Failure.PLUS_INFINITY) for x in multiples)


def _rescales(step: Value, inverse: Value) -> bool:
    return facts.sampled_scale(step) is not None and step.numel == inverse.numel


def _is_multiplier(inverse: Value) -> bool:
    """Whether it scales data or is handed on. In a formula such as `exp(-1 / amax)`, an infinity may be right."""

    def hands_on(step: Value) -> bool:
        is_move = moves(step) or step.has(Trait.MOVES | Trait.PICKS) or step.op is ops.CAST
        return is_move or _rescales(step, inverse)

    def scales(reader: Value, operand: Value) -> bool:
        if _inverts(reader, operand):
            return _is_divisor(reader)
        is_use = reader.computes.traits & (Trait.SCALES | Trait.CONTRACTS) or reader.op is ops.LOG2
        may_quantize = reader.op.is_opaque and len(reader.operands) > 1
        return bool(is_use) or may_quantize or reader.is_result or reader.op is ops.MUTATED

    uses = paths.readers(inverse, hands_on)
    return not _divides_other_data(inverse) and any(scales(reader, steps[-1]) for reader, steps in uses)


def _inverts(reader: Value, operand: Value) -> bool:
    is_division = reader.op is ops.DIV and reader.operands[1] is operand and facts.literal(reader.operand) is not None
    return is_division or reader.op is ops.RECIPROCAL


def _is_divisor(value: Value) -> bool:
    return any(x.op is ops.DIV and x.operands[1] is steps[-1] for x, steps in paths.readers(value))


def _keep_inverses_zero(multiplier: Value, scale: Value) -> None:
    """The scale that dequantizes an all-zero row is 0, which is right as it is."""
    for reader, steps in list(paths.readers(multiplier, lambda x: paths.is_transparent(x) or _rescales(x, multiplier))):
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
