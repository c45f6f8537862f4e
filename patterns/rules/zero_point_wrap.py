import math
from itertools import pairwise

import torch

from fixed_inductor.patterns import (
    BYTES,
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
    cast,
    facts,
    insert,
    limits,
    ops,
    paths,
    repeat,
    substitute,
)

_CODES, _ZERO = Var("codes"), Var("zero")
_NEGATIVE = Var("minus zero", lambda value: value.is_number and (facts.literal(value) or 0) < 0)
#: What a whole range of bytes is mapped to, where it stands for a circle.
_TURNS = (1, 2 * math.pi, 180, 360)


class ZeroPointWrap(Rule):
    """A subtraction is done in 8 bits, and the difference is then scaled or squared.

    In uint8, `3 - 8` is 251, so every code below the zero point dequantizes to a large positive number. The squared or
    absolute error between two uint8 images, as in PSNR, is wrong in the same way.

    ```python
    return (codes - zero_point).float() * scale
    ```

    **Repair.** The subtraction is done in 32 bits, and so is its square. What is handed on in 8 bits stays as it was.

    **Left alone.** Modular arithmetic and bit unpacking, where the difference is masked, shifted, compared, read as
    the other 8-bit type or used as an angle; offset binary, such as `q - 128` in int8; unsigned codes that are
    cast to int8; operands that the program also compares; a difference that cannot wrap, such as `x - x.min()`; one
    that is neither scaled nor squared. Under a constant scale, these are only reported: two full-size tensors, a
    constant that is not the middle of a range, and a scale that maps the bytes to one turn, as for hues. So is
    a scaled difference between neighbours in one tensor, as of a counter's ticks.
    """

    name = "zero-point-wrap"
    advice = "widen the codes before subtracting the zero point"
    pattern = (
        Op(ops.SUB, _CODES, _ZERO, dtype=BYTES)
        | Op(ops.ADD, _CODES, Op(ops.NEG, _ZERO, direct=True), dtype=BYTES)
        | Op(ops.ADD, _CODES, _NEGATIVE, dtype=BYTES)
    )

    def judge(self, match: Match, facts: Facts) -> Verdict:
        difference, codes = match.root, match["codes"]
        zero = match["zero"] if "zero" in match else difference.read(-match["minus zero"].example)
        uses = paths.readers(difference, _stays_in_bytes)
        exits = [(reader, steps) for reader, steps in uses if _signed_uses(reader, steps)]
        if not (scalings := [use for reader, steps in exits for use in _signed_uses(reader, steps)]):
            return None
        if not _may_wrap(codes, zero, difference.dtype):
            return LeftAlone("the difference cannot wrap")
        if (number := facts.sampled_value(zero)) is not None and not Range(*limits(difference.dtype)).holds(number):
            return LeftAlone("the dtype cannot hold the zero point, so the wrap turns offset binary into signed codes")
        if _is_unsigned_in_int8(codes):
            return LeftAlone("the codes have wrapped on their way to int8, and the difference wraps back")
        if facts.is_handled(difference, Failure.WRAP) or _are_ordered(codes, zero):
            return LeftAlone("the wrap is tested for, or the result is read as bits or as an angle")

        def repair() -> None:
            exact = _subtract_exactly(difference, codes, zero)
            for reader, steps in exits:
                new = exact
                for old, step in pairwise([*steps, reader]):
                    alike = (i for i, x in enumerate(step.operands) if paths.same_elements(x, old, exactly=True))
                    new = repeat(step, dict.fromkeys(alike, new))
                substitute(reader, new)

        if any(map(_drops_sign, scalings)):
            problem, doubt = f"a difference wraps around in {difference.dtype} before its size is taken", None
        else:
            problem = f"a zero point is subtracted in {difference.dtype}, which wraps around"
            doubt = _doubt(difference, codes, zero, scalings)
        return Defect(difference, problem, doubt or Repair("it is subtracted in 32 bits", repair), scalings)


def _subtract_exactly(at: Value, codes: Value, zero: Value) -> Value:
    """In `q - zero - 1`, the first difference wraps too. That of `q - 128` may be meant."""
    if codes.op is ops.SUB and codes.dtype in BYTES and abs(facts.literal(codes.operands[1]) or 0) < 128:
        codes = _subtract_exactly(codes, *codes.operands)
    return insert(at, lambda a, b: a - b, *(x if x.is_number else cast(at, x, torch.int32) for x in (codes, zero)))


def _is_unsigned_in_int8(codes: Value) -> bool:
    source = paths.origin(codes, paths.rearranges)
    is_reread = source.op is ops.CAST and (source.operand.dtype, source.dtype) == (torch.uint8, torch.int8)
    return is_reread and not facts.range(source.operand).within(limits(torch.int8))


def _are_ordered(codes: Value, zero: Value) -> bool:
    """Whether the program asks which of the two is larger, and so knows where the difference wraps."""
    tests = (user for user in codes.users if user.op in (ops.LT, ops.LE, ops.GT, ops.GE))
    return any(paths.same_elements(x, zero) for test in tests for x in test.operands)


def _may_wrap(codes: Value, zero: Value, dtype: torch.dtype | None) -> bool:
    if facts.sampled_range(codes).plus(facts.sampled_range(zero).negated()).within(limits(dtype)):
        return False
    # Unsigned, `x - x.min()`, `x - (x >> 4 << 4)` and `x.clamp(min=z) - z` stay at or above zero.
    top, bottom = paths.origin(codes, paths.keeps_elements), paths.origin(zero)
    is_part = bottom.has(Trait.MODULAR | Trait.SCALES) and paths.is_computed_from(bottom, top)
    is_least = bottom.op in (ops.AMIN, ops.MINIMUM)
    is_raised = top.op in (ops.CLAMP, ops.MAXIMUM) and any(paths.same_elements(zero, x) for x in top.operands)
    return not is_part and not (dtype == torch.uint8 and (is_least or is_raised))


def _doubt(difference: Value, codes: Value, zero: Value, scalings: list[Value]) -> str | None:
    """A scale that is a tensor shows a dequantizer. Under a constant one, the zero point must show it."""
    if codes.shape == zero.shape and paths.origin(codes) is paths.origin(zero):
        return "both operands are elements of one tensor, so this may be a counter that wraps"
    constants = [facts.sampled_scale(x) if any(map(_is_constant, x.operands)) else None for x in scalings]
    if not all(constants):
        return None
    if _is_constant(zero):
        number = abs(facts.sampled_value(zero) or 0)
        is_middle = 96 <= number <= 160 or number in (4, 7, 8, 15, 16, 31, 32, 63, 64)
        return (
            None if is_middle else "the offset is not the middle of a range of codes, so this may be modular arithmetic"
        )
    if paths.origin(zero, paths.rearranges).numel >= zero.numel == difference.numel > 1:
        return "both operands are full-size, so this may be modular arithmetic"
    is_turn = any(math.isclose(256 * (scale or 0), turn, rel_tol=0.01) for scale in constants for turn in _TURNS)
    return "the scale maps the bytes to one turn, so this may be modular arithmetic" if is_turn else None


def _is_constant(value: Value) -> bool:
    return value.is_number or facts.literal(value) is not None


def _stays_in_bytes(value: Value) -> bool:
    return value.dtype in BYTES and (paths.rearranges(value) or value.has(Trait.JOINS) or _drops_sign(value))


def _drops_sign(value: Value) -> bool:
    """A square, a magnitude or a norm, which nobody takes of a number that is meant to be unsigned."""
    if value.op is ops.MUL:
        return paths.same_elements(*value.operands)
    return facts.literal(value.operands[1]) == 2 if value.op is ops.POW else value.op in (ops.ABS, ops.NORM)


def _keeps_numbers(value: Value) -> bool:
    """Whether a step after the difference hands on its numbers, or exact sums and multiples of them."""
    if value.op is ops.GATHER:
        return (
            paths.origin(value.operand, lambda x: x.op in (ops.VIEW, ops.CAST)).dtype in BYTES
            and value.dtype not in BYTES
        )
    is_exact_product = value.is_integer and (value.op is ops.MUL or value.has(Trait.CONTRACTS))
    keeps = value.op in (ops.VIEW, ops.CAST, ops.NEG, ops.SUM) or value.has(Trait.JOINS) or is_exact_product
    return keeps and value.dtype not in (*BYTES, torch.bool)


def _signed_uses(reader: Value, steps: list[Value]) -> list[Value]:
    """What shows that the difference is a signed number where it leaves 8 bits: a square, or a floating-point scale."""
    if reader.dtype in (*BYTES, torch.bool) or reader.is_result:
        return []
    if squares := list(filter(_drops_sign, steps)):
        return squares if reader.op in (ops.CAST, ops.SUM, ops.MEAN) or reader.has(Trait.SCALES) else []

    def passes(step: Value) -> bool:
        return _keeps_numbers(step) and not _drops_sign(step)

    ends = [end for end, _ in paths.readers(reader, passes)] if passes(reader) else [reader]
    return [end for end in ends if _drops_sign(end) or (end.has(Trait.SCALES | Trait.CONTRACTS) and end.is_float)]
