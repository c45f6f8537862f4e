import math

import torch

from fixed_inductor.patterns.core.edit import insert, set_operand
from fixed_inductor.patterns.core.numbers import bounds, estimate
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_probed, readers, rearranges, share_data

_X = Var("x")
_ABS_MAX = Op("amax", Op("abs", _X))
_ABS_MAX |= Op("maximum", Op("amax", _X) | Op("abs", Op("amax", _X)), -Op("amin") | Op("abs", Op("amin")))


class ZeroAmaxScale(Rule):
    """A scale taken from `amax(abs(x))` is zero for an all-zero row, and is divided by.

    The row becomes NaN. Padding, dead ReLUs and zero-initialised adapters all make such rows. torchao 0.18 does this
    in its float8 quantizer.

    ```python
    scale = x.abs().amax(-1, keepdim=True) / 448
    codes = (x / scale).to(torch.float8_e4m3fn)
    ```

    **Repair.** Where the scale is exactly zero, the division uses 1. Every other row keeps its bits.

    **Left alone.** A scale that is already guarded, before or after the division; a maximum with no `abs`; a result
    that is tested for NaN or reduced by a NaN-aware op.
    """

    name = "zero-amax-scale"
    advice = "divide by torch.where(scale == 0, 1, scale), or clamp the maximum from below"
    anchors = ("div", "reciprocal", "pow")

    def check(self, value: Value) -> Defect | None:
        if not value.is_float or (value.op == "pow" and estimate(value.operands[1]) != -1):
            return None
        index = 1 if value.op == "div" else 0
        scale = value.operands[index]
        steps = _steps_from_abs_max(scale)
        if not steps or (index and estimate(value.operand) is None and not share_data(value.operand, steps[-1])):
            return None
        if is_probed(value) or _is_guarded_afterwards(value, steps):
            return None

        def repair() -> None:
            set_operand(value, index, insert(value, lambda s: torch.where(s == 0, 1.0, s), scale))

        problem = "a scale from the largest magnitude is zero for an all-zero row, and dividing by it gives NaN"
        return Defect(value, problem, Repair("a scale of exactly zero divides as 1", repair), steps)


def _steps_from_abs_max(scale: Value) -> list[Value]:
    """The values from `scale` back to the largest magnitude that it is a constant multiple of."""
    steps = [scale]
    while not _is_abs_max(steps[-1]):
        if (source := _rescaled(steps[-1])) is None:
            return []
        steps.append(source)
    return steps


def _rescaled(value: Value) -> Value | None:
    """The operand, if `value` is zero where that is."""
    if rearranges(value) or (value.op in ("mul", "div") and estimate(value.operands[1])):
        return value.operand
    return value.operands[1] if value.op == "mul" and estimate(value.operand) else None


def _is_abs_max(value: Value) -> bool:
    if value.op == "norm":
        return value.option("p") == math.inf
    return value.op in ("amax", "maximum") and _ABS_MAX.match(value) is not None


def _is_guarded_afterwards(quotient: Value, steps: list[Value]) -> bool:
    """A select that depends on the data hides the NaN, and an upper limit on an inverted scale removes the infinity."""
    selects = (user for user in quotient.descendants(16) if user.op == "where")
    if any(share_data(select.operand, steps[-1], limit=8) for select in selects):
        return True
    is_inverse = quotient.op != "div" or estimate(quotient.operand) is not None
    uses = [reader for reader, _ in readers(quotient, lambda step: _rescaled(step) is not None)]
    return is_inverse and all(use.op in ("clamp", "minimum") and bounds(use).high < math.inf for use in uses)
