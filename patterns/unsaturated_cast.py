import torch

from fixed_inductor.patterns.core.edit import insert, set_operand
from fixed_inductor.patterns.core.numbers import Bounds, bounds, estimate, limits
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import FP8, Value
from fixed_inductor.patterns.core.walk import is_probed, is_transparent, is_view, origin, readers

_EXTREMES = ("amax", "amin", "aminmax", "maximum", "minimum", "norm", "max_pool1d", "max_pool2d")
_MODULAR = ("and", "or", "xor", "lshift", "rshift", "remainder")


class UnsaturatedCast(Rule):
    """A scaled value is cast to FP8, int8 or uint8 with no clamp.

    A value beyond the range becomes NaN or infinity in FP8, and wraps around in an integer: a pixel of 1.03 turns
    almost black. Static scales and image output both meet such values.

    ```python
    codes = (x / static_scale).to(torch.float8_e5m2)
    ```

    **Repair.** The value is clamped to the dtype's range first. NaN stays NaN.

    **Left alone.** A value that a clamp or its own range already bounds; a scale taken from the data's own maximum;
    a result that is tested for overflow, or masked and shifted as bits.
    """

    name = "unsaturated-cast"
    advice = "clamp to the range of the dtype before the cast"
    anchors = ("cast",)

    def check(self, value: Value) -> Defect | None:
        source = value.operand
        if value.dtype not in (*FP8, torch.int8, torch.uint8) or not source.is_float or source.dtype in FP8:
            return None
        scaling = _scaling(source)
        if scaling is None or _fits(source, value.dtype) or _has_own_scale(scaling) or is_probed(value):
            return None
        if any(reader.op in _MODULAR for reader, _ in readers(value, is_view) if value.is_integer):
            return None
        low, high = limits(value.dtype)

        def repair() -> None:
            set_operand(value, 0, insert(value, lambda x: x.clamp(low, high), source))

        problem = f"a scaled value is cast to {value.dtype} with no clamp to [{low:g}, {high:g}]"
        return Defect(value, problem, Repair("it saturates", repair), [scaling])


def _scaling(value: Value, depth: int = 6) -> Value | None:
    """The multiplication or division that `value` comes from, by way of rounding, an offset or a clamp."""
    value = origin(value, lambda step: is_transparent(step) or step.op in ("round", "clamp", "neg"))
    if value.op in ("add", "sub") and depth:
        return next(filter(None, (_scaling(operand, depth - 1) for operand in value.operands)), None)
    return value if value.op in ("mul", "div") and value.is_float else None


def _fits(source: Value, dtype: torch.dtype) -> bool:
    reach, (low, high) = bounds(source), limits(dtype)
    if dtype.is_floating_point:
        return reach.within(Bounds(low * 1.01, high * 1.01))  # So little beyond the end rounds down to it.
    is_clamped = any(step.op == "clamp" for step in source.ancestors(3)) and reach.high - reach.low < 256
    is_computed_limit = origin(source).op == "clamp" and all(x.tensor is not None for x in origin(source).operands)
    return is_clamped or is_computed_limit or (low - 1 < reach.low and reach.high < high + 1)


def _has_own_scale(scaling: Value) -> bool:
    """Whether one factor comes from an extreme of the data in another, which then cannot exceed the range."""
    factors = [scaling]
    for factor in factors:
        if origin(factor).op in ("mul", "div", "add", "sub") and len(factors) < 16:
            factors += origin(factor).operands
    leaves = [x for x in factors if origin(x).op not in ("mul", "div", "add", "sub") and estimate(x) is None]
    for scale in leaves:
        extremes = [x for x in scale.ancestors(48) if x.op in _EXTREMES]
        measured = {x for extreme in extremes for x in extreme.ancestors(12) if x.is_float}
        if any(x in measured for data in factors if not _contains(data, extremes) for x in data.ancestors(4)):
            return True
    return False


def _contains(value: Value, extremes: list[Value]) -> bool:
    return any(x in extremes for x in value.ancestors(48))
