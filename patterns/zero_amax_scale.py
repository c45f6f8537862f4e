import math

import torch

from fixed_inductor.patterns.core.bounds import bounds
from fixed_inductor.patterns.core.edit import insert, set_operand
from fixed_inductor.patterns.core.factors import factors
from fixed_inductor.patterns.core.numbers import estimate, literal
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_probed, is_transparent, origin, readers, rearranges, same_elements

_X = Var("x")
_MAX, _MIN = Op("amax", _X), Op("amin")
_TOP = _MAX | Op("abs", _MAX) | Op(("clamp", "maximum"), _MAX, 0)
_BOTTOM = _MIN | Op("clamp", _MIN, Var(), 0) | Op("minimum", _MIN, 0)
_ABS_MAX = Op("amax", Op("abs", _X)) | Op("maximum", _TOP, -_BOTTOM | Op("abs", _BOTTOM))
_ROUNDED_LOG = Op("round", Op("log2", _X))
_EXPONENT = _ROUNDED_LOG | _ROUNDED_LOG + Var() | _ROUNDED_LOG - Var()
_POWER_OF_TWO = Op("exp2", _EXPONENT) | Op("pow", 2, _EXPONENT)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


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
    something else to the maximum, such as a relative error; a result that is tested for NaN or reduced by a NaN-aware
    op.
    """

    name = "zero-amax-scale"
    advice = "divide by torch.where(scale == 0, 1, scale), or clamp the maximum from below"
    anchors = ("div", "reciprocal", "pow")

    def check(self, value: Value) -> Defect | None:
        if not value.is_float or (value.op == "pow" and estimate(value.operands[1]) != -1):
            return None
        index = 1 if value.op == "div" else 0
        scale, steps = value.operands[index], list[Value]()
        if not (measured := _measured(scale, steps)):
            return None
        dividends = [x for x, power in factors(value.operand) if power > 0 and estimate(x) is None] if index else []
        later = [x for reader, _ in readers(value) if reader.op == "mul" for x in reader.operands]
        if dividends and not any(_is_among(factor, measured) for factor in (*dividends, *later)):
            return None
        if is_probed(value) or _is_masked(value, steps, measured) or (not dividends and _is_limited(value)):
            return None

        def repair() -> None:
            set_operand(value, index, insert(value, lambda s: torch.where(s == 0, 1.0, s), scale))

        problem = "a scale from the largest magnitude is zero for an all-zero row, and dividing by it gives NaN"
        return Defect(value, problem, Repair("a scale of exactly zero divides as 1", repair), steps)


def _measured(value: Value, steps: list[Value]) -> list[Value]:
    """The tensors whose largest magnitude `value` is zero with. Adds the values on the way to `steps`."""
    if value.tensor is None or not value.is_float or value.dtype == torch.float8_e8m0fnu or len(steps) > 32:
        return []
    steps.append(value)
    if value.op == "norm":
        return [value.operand] if estimate(value.read(value.option("p"))) == math.inf else []
    if value.op in ("amax", "maximum") and (match := _ABS_MAX.match(value)):
        return [origin(match["x"], lambda step: step.op == "aminmax")]
    if value.op in ("maximum", "stack", "cat"):
        each = [_measured(operand, steps) for operand in value.operands]
        return [x for measured in each for x in measured] if all(each) else []
    return next(filter(None, (_measured(operand, steps) for operand in _zero_with(value))), [])


def _zero_with(value: Value) -> list[Value]:
    """The operands that make `value` zero by being zero."""
    if value.op in ("mul", "minimum"):
        return value.operands
    if value.op in ("exp2", "pow") and (match := _POWER_OF_TWO.match(value)):
        return [match["x"]]
    if value.op == "mutated":
        return [value.writer] if value.writer.shape == value.shape else []
    if value.op in ("copy_", "copy"):
        return value.operands[1:]
    has_no_floor = value.op == "clamp" and (floor := literal(value.operands[1])) is not None and floor <= 0
    return [value.operand] if rearranges(value) or has_no_floor or value.op in ("div", "amax", "abs", "sqrt") else []


def _is_among(value: Value, measured: list[Value], depth: int = 2) -> bool:
    """Whether `value` is one of the tensors, a part of one or a factor of one."""
    source = origin(value, lambda step: rearranges(step) or step.op in ("abs", "neg", "pad"))
    for tensor in (origin(x, lambda step: rearranges(step) or step.op == "pad") for x in measured):
        is_made_of = depth and tensor.op in ("cat", "stack", "mul", "div")
        if same_elements(source, tensor) or (is_made_of and _is_among(source, tensor.operands, depth - 1)):
            return True
    return False


def _is_masked(quotient: Value, steps: list[Value], measured: list[Value]) -> bool:
    """Whether the quotient is only masked, or a later select tests the scale or looks for zeros in the data."""
    if all(use.op == "where" and any(literal(x) is not None for x in use.operands) for use, _ in readers(quotient)):
        return True

    def is_test(value: Value) -> bool:
        if value.op in ("eq", "ne", "any", "count_nonzero") and _is_among(value.operand, measured):
            return True
        return value.dtype == torch.bool and any(_measured(origin(x), []) or x in steps for x in value.operands)

    selects = (user for user in quotient.descendants(16) if user.op in ("where", "setitem"))
    conditions = (x for select in selects for x in select.operands if x.dtype == torch.bool)
    return any(is_test(x) for condition in conditions for x in condition.ancestors(4))


def _is_limited(inverse: Value) -> bool:
    """Whether the infinity that an inverted scale has is capped or only compared, as in gradient clipping."""

    def only_rescales(step: Value) -> bool:
        return is_transparent(step) or (step.op == "mul" and any(estimate(x) for x in step.operands))

    def is_safe(use: Value) -> bool:
        is_cap = use.op == "clamp" and (use.operands[2].op != "number" or bounds(use).high < math.inf)
        return is_cap or use.op in ("minimum", *_COMPARISONS)

    return all(is_safe(use) for use, _ in readers(inverse, only_rescales))
