import math

import torch
from torch import Tensor

from fixed_inductor.lowering.gradients import with_gradient
from fixed_inductor.patterns import (
    BYTES,
    FP8,
    HALF,
    Defect,
    Facts,
    Failure,
    LeftAlone,
    Match,
    Op,
    Range,
    Repair,
    Rule,
    Trait,
    Value,
    Var,
    Verdict,
    facts,
    insert,
    limits,
    ops,
    paths,
    rounded,
    set_operand,
    stored,
    widen,
)

_NARROW = (*FP8, *BYTES)
_WORDS = (torch.int16, torch.uint16)
_TARGETS = (*_NARROW, *_WORDS)
#: A scale below this leaves so much room in 16 bits that the dtype was chosen to be wide enough.
_FULL_SCALE = 2**12


class UnsaturatedCast(Rule):
    """A scaled value is cast to FP8, or to an integer of 8 or 16 bits, with no clamp.

    A value beyond the range becomes NaN or infinity in FP8, and wraps around in an integer: a pixel of 1.03 turns
    almost black, and a loud audio sample clicks. Static scales, image output and PCM all meet such values.

    ```python
    codes = (x / static_scale).to(torch.float8_e5m2)
    ```

    **Repair.** The value is clamped to the dtype's range first. Gradients pass as they did, and in FP8 a NaN or an
    infinity that comes in is cast as before. A copy into a tensor of such a dtype counts as a cast.

    **Left alone.** A value that a clamp or its own range already bounds; a scale taken from the data's own maximum,
    unless it is plainly too small, as `amax / 128` is for int8; a result that is tested for overflow, masked and
    shifted as bits, or used as an angle; 16 bits under a scale below 4096, or on the way to a clamp or to 8 bits. A
    cast from a wider integer wraps by definition, and is only reported unless a zero point was added to a rounded
    value. So is a cast whose offset is added afterwards, in the narrow dtype.
    """

    name = "unsaturated-cast"
    fails_when = "large"
    advice = "clamp to the range of the dtype before the cast"
    pattern = Op(ops.CAST, dtype=_TARGETS) | Op(
        (ops.SETITEM, "copy_"), Var(where=lambda target: target.dtype in _TARGETS)
    )

    def judge(self, match: Match, facts: Facts) -> Verdict:
        conversion = match.root
        source, dtype = conversion.data[-1], conversion.dtype or conversion.operand.dtype
        if dtype is None or source.dtype in (*_NARROW, dtype) or (scaling := _scaling(source)) is None:
            return None
        if dtype in _WORDS and (not _is_full_scale(source, scaling) or _is_intermediate(conversion)):
            return LeftAlone("16 bits are there to give room, as for coordinates or before a clamp")
        if _fits(facts.sampled_range(source), dtype) or _is_bounded(source, scaling, dtype):
            return LeftAlone("the value is in range already")
        if facts.is_handled(conversion, Failure.NON_FINITE if dtype.is_floating_point else Failure.WRAP):
            return LeftAlone("the result is tested for overflow, or read as bits")
        if source.is_integer and any(x.has(Trait.MODULAR) or x.op is ops.FLOORDIV for x, _ in paths.readers(source)):
            return LeftAlone("an integer is split into its bytes")

        low, high = limits(dtype)
        problem = f"a scaled value is cast to {dtype} with no clamp to [{low:g}, {high:g}]"
        repair = Repair("it saturates", lambda: _saturate(conversion, scaling, dtype))
        return Defect(conversion, problem, _doubt(conversion, source, dtype) or repair, [scaling])


def _doubt(conversion: Value, source: Value, dtype: torch.dtype) -> str | None:
    if source.is_integer and not _is_affine_code(source, dtype):
        return "a cast between integers wraps by definition, which may be meant"
    has_offset = paths.origin(source, _keeps_size).op in (ops.ADD, ops.SUB)
    sums = (x for x, _ in paths.readers(conversion) if x.computes in (ops.ADD, ops.SUB))
    if not has_offset and any(x.dtype in (*BYTES, conversion.dtype) for x in sums):
        return "an offset is added in the narrow dtype afterwards, which may undo the wrap"
    return None


def _is_full_scale(source: Value, scaling: Value) -> bool:
    """Whether data of size 1 would fill much of 16 bits, or is rounded to codes by scales of its own."""
    product = facts.product(scaling)
    is_quantizer = any(x.op is ops.ROUND and x.spelling == "round" for x in paths.trail(source, _keeps_size))
    has_scales = any(x.numel > 1 and x.input is not None for x in product.denominator)
    return abs(_gain(scaling)) >= _FULL_SCALE or (is_quantizer and has_scales)


def _is_intermediate(conversion: Value) -> bool:
    uses = paths.readers(conversion, lambda x: x.dtype in _WORDS and (x.has(Trait.MOVES) or x.op in (ops.ADD, ops.SUB)))
    return any(reader.op is ops.CLAMP or reader.dtype in BYTES for reader, _ in uses)


def _gain(scaling: Value) -> float:
    """The product of the constants and the scalars among its factors."""
    product = facts.product(scaling)
    return product.coefficient * math.prod((facts.sampled_value(x) or 1) ** n for x, n in product.powers.items())


def _saturate(conversion: Value, scaling: Value, dtype: torch.dtype) -> None:
    """An infinity that comes in must go on, for a loss scaler to see. One that fp16 makes on the way must not."""
    source, (low, high) = conversion.data[-1], limits(dtype)
    index, keeps_infinities = conversion.operands.index(source), dtype.is_floating_point
    if keeps_infinities and scaling.dtype == torch.float16:
        widen(x for x in paths.upstream(source) if paths.is_computed_from(x, scaling))
        source = paths.origin(conversion.operands[index], lambda x: x.op is ops.CAST and x.is_inserted)

    def saturated(x: Tensor) -> Tensor:
        x = x.float() if dtype in _WORDS and x.dtype in HALF else x  # Half precision cannot hold the limits.
        limited = torch.where(x.abs() < math.inf, x.clamp(low, high), x) if keeps_infinities else x.clamp(low, high)
        return with_gradient(limited, x) if keeps_infinities and conversion.data[-1].requires_grad else limited

    set_operand(conversion, index, insert(conversion, saturated, source))


def _keeps_size(value: Value) -> bool:
    is_move = paths.rearranges(value) or value.op in (ops.CAST, ops.ROUND, ops.NEG, ops.ABS, ops.NAN_TO_NUM)
    return is_move and value.dtype not in _NARROW


@stored
def _scaling(value: Value) -> Value | None:
    """The multiplication or division that `value` comes from, by way of rounding, an offset or a clamp."""
    value = paths.origin(
        value, lambda step: _keeps_size(step) or (step.op is ops.CLAMP and not _has_unknown_limit(step))
    )
    if value.op is not ops.MUL and value.has(Trait.SCALES):
        return value if value.is_float else None
    is_product = value.op is ops.MUL and value.is_float and not any(map(paths.is_mask, value.operands))
    if is_product and any(_is_scale(factor, value) for factor in value.operands):
        return value
    passes_on = value.op in (ops.ADD, ops.SUB, ops.MUL) or value.has(Trait.JOINS)
    return next(filter(None, map(_scaling, value.operands)), None) if passes_on else None


def _is_scale(factor: Value, product: Value) -> bool:
    """A scale is a constant, is broadcast, or is passed in and positive. The product of two activations has none."""
    source = paths.origin(factor, lambda step: paths.rearranges(step) or step.op is ops.RECIPROCAL)
    is_broadcast = min(source.numel, factor.numel) < max(product.numel, 2)
    return is_broadcast or facts.literal(source) is not None or bool(facts.sample(_is_positive, source))


def _is_positive(x: Tensor) -> bool:
    return bool((x.float() > 0).all())


def _is_affine_code(source: Value, dtype: torch.dtype) -> bool:
    """`round(x / scale) + zero_point`, which is a quantizer's and no checksum. An unsigned one is never below 0."""
    total = paths.origin(source, _keeps_size)
    offset = (facts.literal(total.operands[-1]) or 0) if total.op in (ops.ADD, ops.SUB) else 0
    if not dtype.is_signed and (-offset if total.op is ops.SUB else offset) < 0:
        return False
    terms = (paths.origin(term, lambda x: x.op in (ops.CAST, ops.VIEW)) for term in total.operands)
    return total.op in (ops.ADD, ops.SUB) and any(term.op is ops.ROUND and term.spelling == "round" for term in terms)


def _has_unknown_limit(value: Value) -> bool:
    return value.op is ops.CLAMP and any(facts.literal(limit) is None for limit in value.operands[1:])


def _fits(reach: Range, dtype: torch.dtype) -> bool:
    low, high = limits(dtype)
    if dtype.is_floating_point:
        return reach.within((low * 1.01, high * 1.01))  # So little beyond the end rounds down to it.
    return low - 1 < reach.low and reach.high < high + 1


def _is_bounded(source: Value, scaling: Value, dtype: torch.dtype) -> bool:
    """Whether the program has kept the value in range by means that intervals do not show."""
    last, product = paths.origin(source, _keeps_size), facts.product(scaling)
    width = facts.range(last).high - facts.range(last).low
    if last.op is ops.CLAMP and not dtype.is_floating_point and width < 256**dtype.itemsize:
        is_rounded_up = dtype in _WORDS and last.dtype in HALF  # In half precision, a limit of 32767 is 32768.
        return not is_rounded_up  # A signed type is stored in the unsigned one, or the other way round.
    if any(map(_has_unknown_limit, product.powers)):
        return True

    scalars, gain = {x for x in product.powers if facts.sampled_value(x)}, _gain(scaling)
    gain = rounded(gain, scaling.dtype) if dtype in _WORDS else gain
    data, divisors = ([x for x in part if x not in scalars] for part in (product.numerator, product.denominator))
    extreme = _own_extreme(source)
    if last is scaling and len(data) == 1 == product.powers[data[0]]:
        if not divisors and _fits(facts.sampled_range(data[0]).times(Range(gain, gain)), dtype):
            return True
        steps = (
            paths.trail(divisors[0], lambda x: paths.rearranges(x) or x.op is ops.CLAMP) if len(divisors) == 1 else []
        )
        if steps and steps[0] is extreme:  # The quotient is at most 1, unless the maximum is capped.
            is_capped = any(x.op is ops.CLAMP and facts.range(x).high < limits(torch.float16)[1] for x in steps)
            return _fits(Range(0, abs(gain)), dtype) and not is_capped
    return extreme is not None


def _is_extreme(value: Value) -> bool:
    return value.op is ops.NORM or (value.has(Trait.PICKS) and value.op not in (ops.CLAMP, ops.THRESHOLD))


def _own_extreme(source: Value) -> Value | None:
    """A maximum or a norm that `source` is computed from, together with the data that it was taken of."""
    nearby = list(
        paths.upstream(source, lambda x: paths.within_layer(x) and not _is_extreme(x) and x.dtype not in _NARROW)
    )
    seen = set(nearby)
    for extreme in filter(_is_extreme, nearby):
        measured = list(paths.upstream(extreme))[1:]
        if any(x in seen and facts.literal(x) is None for x in measured):
            return extreme
        seen.update(measured if extreme.op in (ops.AMAX, ops.NORM) else ())  # The maximum of a block, over that of all.
    return None
