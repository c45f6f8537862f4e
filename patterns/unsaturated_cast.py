import math
from collections.abc import Callable

import torch

from fixed_inductor.patterns.core.bounds import Bounds, bounds, limits
from fixed_inductor.patterns.core.edit import insert, set_operand
from fixed_inductor.patterns.core.factors import factors, numel
from fixed_inductor.patterns.core.numbers import estimate, literal
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import FP8, Value
from fixed_inductor.patterns.core.walk import is_mask, is_probed, is_view, origin, readers, rearranges, trail

_NARROW = (*FP8, torch.int8, torch.uint8)
_SCALINGS = ("div", "floordiv", "floor_divide", "ldexp", "addcmul", "addcdiv")
_EXTREMES = ("amax", "amin", "aminmax", "maximum", "minimum", "norm", "topk", "sort", "max_pool1d", "max_pool2d")
_MIXERS = ("matmul", "scaled_mm", "addmm", "attention", "conv1d", "conv2d", "conv3d")
_MODULAR = ("and", "or", "xor", "lshift", "rshift", "remainder")


class UnsaturatedCast(Rule):
    """A scaled value is cast to FP8, int8 or uint8 with no clamp.

    A value beyond the range becomes NaN or infinity in FP8, and wraps around in an integer: a pixel of 1.03 turns
    almost black. Static scales and image output both meet such values.

    ```python
    codes = (x / static_scale).to(torch.float8_e5m2)
    ```

    **Repair.** The value is clamped to the dtype's range first. NaN stays NaN. A copy into a tensor of such a dtype
    counts as a cast.

    **Left alone.** A value that a clamp or its own range already bounds; a scale taken from the data's own maximum,
    unless it is plainly too small, as `amax / 128` is for int8; a result that is tested for overflow, or masked and
    shifted as bits.
    """

    name = "unsaturated-cast"
    advice = "clamp to the range of the dtype before the cast"
    anchors = ("cast", "copy_", "setitem")

    def check(self, value: Value) -> Defect | None:
        index = 0 if value.op == "cast" else len(value.operands) - 1
        source, dtype = value.operands[index], value.dtype or value.operand.dtype
        if dtype not in _NARROW or source.dtype in _NARROW or (scaling := _scaling(source)) is None:
            return None
        if _fits(bounds(source), dtype) or _is_bounded(source, scaling, dtype) or _expects_overflow(value):
            return None
        low, high = limits(dtype)

        def repair() -> None:
            set_operand(value, index, insert(value, lambda x: x.clamp(low, high), source))

        problem = f"a scaled value is cast to {dtype} with no clamp to [{low:g}, {high:g}]"
        return Defect(value, problem, Repair("it saturates", repair), [scaling])


def _keeps_size(value: Value) -> bool:
    is_move = rearranges(value) or value.op in ("cast", "round", "neg", "abs", "nan_to_num")
    return is_move and value.dtype not in _NARROW


def _scaling(value: Value, depth: int = 4) -> Value | None:
    """The multiplication or division that `value` comes from, by way of rounding, an offset or a clamp."""
    value = origin(value, lambda step: _keeps_size(step) or (step.op == "clamp" and not _has_unknown_limit(step)))
    is_product = value.op == "mul" and value.is_float and not any(map(is_mask, value.operands))
    if (value.op in _SCALINGS and value.is_float) or (is_product and any(_is_scale(x, value) for x in value.operands)):
        return value
    operands = value.operands if depth and value.op in ("add", "sub", "mul", "cat", "stack") else []
    return next(filter(None, (_scaling(operand, depth - 1) for operand in operands)), None)


def _is_scale(factor: Value, product: Value) -> bool:
    """A scale is a constant, is broadcast, or is passed in and positive. The product of two activations has none."""
    source = origin(factor, lambda step: rearranges(step) or step.op == "reciprocal")
    if min(numel(source), numel(factor)) < max(numel(product), 2) or literal(source) is not None:
        return True
    data = source.input.data if source.input is not None else None
    return data is not None and bool((data.float() > 0).all())


def _has_unknown_limit(value: Value) -> bool:
    return value.op == "clamp" and any(literal(limit) is None for limit in value.operands[1:])


def _fits(reach: Bounds, dtype: torch.dtype) -> bool:
    low, high = limits(dtype)
    if dtype.is_floating_point:
        return reach.within(Bounds(low * 1.01, high * 1.01))  # So little beyond the end rounds down to it.
    return low - 1 < reach.low and reach.high < high + 1


def _is_bounded(source: Value, scaling: Value, dtype: torch.dtype) -> bool:
    """Whether the program has kept the value in range by means that intervals do not show."""
    last, terms = origin(source, _keeps_size), list(factors(scaling))
    if last.op == "clamp" and not dtype.is_floating_point and bounds(last).high - bounds(last).low < 256:
        return True  # One 8-bit type is stored in the other.
    if any(_has_unknown_limit(term) for term, _ in terms):
        return True

    # Scalar inputs count as their values in this call.
    gain = math.prod(number**power for term, power in terms if (number := estimate(term)))
    data = [term for term, power in terms if power > 0 and not estimate(term)]
    divisors = [term for term, power in terms if power < 0 and not estimate(term)]
    extreme = _own_extreme(source)
    if last is scaling and len(data) == 1:
        if not divisors and _fits(Bounds(*sorted(end * gain for end in bounds(data[0]))), dtype):
            return True
        steps = trail(divisors[0], lambda step: rearranges(step) or step.op == "clamp") if len(divisors) == 1 else []
        if steps and steps[0] is extreme:  # The quotient is at most 1, unless the maximum is capped.
            is_capped = any(step.op == "clamp" and bounds(step).high < limits(torch.float16).high for step in steps)
            return _fits(Bounds(0, abs(gain)), dtype) and not is_capped
    return extreme is not None


def _own_extreme(source: Value) -> Value | None:
    """A maximum or a norm that `source` is computed from, together with the data that it was taken of."""
    nearby = _upstream(source, lambda x: x.op not in (*_EXTREMES, *_MIXERS) and x.dtype not in _NARROW)
    seen = set(nearby)
    for extreme in (x for x in nearby if x.op in _EXTREMES):
        measured = _upstream(extreme, lambda x: x.op not in _MIXERS)[1:]
        if any(x in seen and literal(x) is None for x in measured):
            return extreme
        seen.update(measured if extreme.op in ("amax", "norm") else ())  # The maximum of a block, over that of all.
    return None


def _upstream(start: Value, passes: Callable[[Value], bool], limit: int = 96) -> list[Value]:
    """Like `ancestors`, but it goes only through what `passes`, and into what is written to a tensor."""
    found = [start]
    for value in found:
        if len(found) < limit and passes(value):
            sources = [value.writer] if value.op == "mutated" else value.operands
            found += [x for x in dict.fromkeys(sources) if x not in found and x.op != "number"]
    return found


def _expects_overflow(cast: Value) -> bool:
    is_modular = cast.is_integer and any(reader.op in _MODULAR for reader, _ in readers(cast, is_view))
    is_checked = any(
        reader.op in ("eq", "ne", "equal")
        and any(origin(x, _keeps_size) is origin(cast.operand, _keeps_size) for x in reader.operands)
        for reader, _ in readers(cast, _keeps_size)
    )
    return is_modular or is_checked or is_probed(cast)
