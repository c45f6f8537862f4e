import math

import torch

from fixed_inductor.patterns import (
    Access,
    Defect,
    Facts,
    Layout,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    facts,
    keep_in_int64,
    ops,
    paths,
    reach,
    stored,
)

_LIMIT = 2**31
_GROWS = (ops.MUL, ops.LSHIFT, ops.CAST)
_CARRIES = (ops.BRANCH, ops.LOOP, ops.LOOP_INDEX)
_KEEPS_SIZE = (ops.ADD, ops.SUB, ops.NEG, ops.VIEW, ops.WHERE, ops.MINIMUM, ops.MAXIMUM, *_CARRIES)
_SHRINKS = (ops.FLOORDIV, ops.CDIV, ops.RSHIFT)


class OffsetOverflow(Rule):
    """An int32 offset in a Triton kernel passes 2^31, and wraps to an address before the tensor.

    Program ids, `tl.arange` and integer arguments are 32 bits wide, and so are their products. The kernel is right
    until a tensor has 2^31 elements. liger-kernel 0.8.5 does this in `attn_res`.

    ```python
    row = tl.program_id(0)
    x = tl.load(x_ptr + row * stride + lanes)  # Or `(row * stride).to(tl.int64)`, which is too late.
    ```

    **Repair.** The first op that can overflow runs in int64, and so do the addresses and masks that follow from it.
    Where the sizes are symbolic and still fit, the program is compiled again once they do not.

    **Left alone.** Tensors whose offsets fit; hashes, random numbers and packed fields, which wrap on purpose; the
    offsets of a block pointer, which Triton widens itself; a loaded position within a row whose start is int64. `lint`
    knows no sizes, so it reports only a product that is widened too late.
    """

    name = "offset-overflow"
    advice = "convert the first factor with .to(tl.int64), before it is multiplied"
    kernel_pattern = Op((*_GROWS, ops.ADD, ops.SUB), dtype=[torch.int32])

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        value = match.root
        if value.is_inserted or not facts.may_wrap(value, is_sampled=False) or not _scales(value):
            return None
        if value.flow.is_supposed:
            if not _is_widened_too_late(value):
                return LeftAlone("only a launch can say whether it fits")
            problem = "if this product passes 2^31, it has wrapped in int32 before it is widened to an offset"
        elif (pointer := _outgrown(value)) is None:
            return LeftAlone("the tensors' offsets fit in 32 bits")
        elif not facts.may_wrap(value):
            facts.guard_against_wrap(value)
            return LeftAlone("it fits at these sizes")
        elif any(x < value and _wraps(x) for x in _terms(value)):
            return None  # The first overflow speaks for those that follow.
        else:
            assert pointer.input is not None
            problem = f"an int32 offset into `{pointer.input.name}` can pass 2^31 in this launch, and then wraps"
        outcome = "this graph launches a copy of the kernel that computes the offset in int64"
        return Defect(value, problem, Repair(outcome, lambda: keep_in_int64(_region(value))))


@stored
def _scales(value: Value) -> dict[Value, float]:
    """The pointers that `value` is an offset into, each with the least factor that it is multiplied by on the way."""
    factors, scales = {value: 1.0}, dict[Value, float]()
    for term in reach([value], lambda x: [user for user in x.users if user in factors]):
        for user in term.users:
            if user.is_pointer and user.op in (ops.ADD, ops.SUB) and (pointer := Access.pointed_into(user)):
                scales[pointer] = min(scales.get(pointer, math.inf), factors[term])
            elif user.is_integer and (factor := _factor(user, term)):
                factors.setdefault(user, factors[term] * factor)
    return scales


def _factor(user: Value, term: Value) -> float | None:
    """None if `user` keeps nothing of the size of `term`, as a residue or a hash does not."""
    if user.op is ops.CAST and user.dtype not in (torch.int32, torch.int64):
        return None
    if user.op in (*_KEEPS_SIZE, ops.CAST):
        return 1 if term in user.data else None
    if user.op is not ops.MUL and (user.op not in (ops.LSHIFT, *_SHRINKS) or user.operand is not term):
        return None
    other = facts.sampled_range(user.operands[user.operand is term]).absolute()
    if user.op in (ops.LSHIFT, ops.RSHIFT):
        return 2.0 ** min(other.low, 63) if user.op is ops.LSHIFT else 0.5 ** min(other.high, 63)
    return max(other.low, 1) if user.op is ops.MUL else 1 / max(min(other.high, _LIMIT), 1)


def _outgrown(value: Value) -> Value | None:
    """A pointer whose tensor is so large that `value` must pass 2^31 to reach its end."""
    if _drops_bits(value):
        return None
    for pointer, scale in _scales(value).items():
        layout, limit = Layout.of(pointer), math.ceil(_LIMIT * max(scale, 1))
        if layout and not facts.stays_below(layout.last, limit + _reached_without(value, pointer)):
            return pointer
    return None


def _reached_without(value: Value, pointer: Value) -> int:
    """How far int64 terms take the addresses that `value` is part of, if nothing but the tensor's size bounds it."""
    if not any(x.op is ops.LOAD or (x.op is ops.LOOP and math.isinf(facts.turns(x.loops[-1]))) for x in _terms(value)):
        return 0
    later = set(value.descendants())

    def is_sum(step: Value) -> bool:
        return step.is_pointer or (step.op in (ops.ADD, ops.VIEW) and step in later)

    def wide_part(address: Value) -> int:
        terms = (x for x in paths.upstream(address, is_sum) if x.dtype == torch.int64 and x not in later)
        return sum(int(max(facts.sampled_range(term).high, 0)) for term in terms)

    addresses = (each.value.operand for each in Access.all_in(value) if each.pointer is pointer)
    return min((wide_part(address) for address in addresses if address in later), default=0)


def _drops_bits(value: Value) -> bool:
    """Whether it is the low half of a pair, a field that is sign-extended, or a multiplicative hash."""
    if value.op is ops.CAST:
        return any(user.op is ops.RSHIFT for user in value.operand.users)
    moves_bits_up = value.op is ops.LSHIFT or any(abs(facts.literal(x) or 0) > 2**24 for x in value.operands)
    return moves_bits_up and any(user.op is ops.RSHIFT for user in value.users)


def _terms(value: Value) -> list[Value]:
    return list(
        reach([value], lambda x: (operand for operand in x.data if operand.is_integer and x.op is not ops.LOAD))
    )


def _wraps(value: Value) -> bool:
    is_arithmetic = value.dtype == torch.int32 and value.op in (*_GROWS, ops.ADD, ops.SUB)
    return is_arithmetic and facts.may_wrap(value) and _outgrown(value) is not None


def _is_widened_too_late(value: Value) -> bool:
    """The cast shows that the author expects a large offset, and nothing after it makes the offset larger."""
    sums = reach([value], lambda x: (user for user in x.users if user.op in (ops.ADD, ops.VIEW) and user.is_integer))
    casts = [user for x in sums if x.dtype == torch.int32 for user in x.users if user.op is ops.CAST]
    wide = reach([x for x in casts if x.dtype == torch.int64], lambda x: (u for u in x.users if u.is_integer))
    steps = list(wide)
    is_whole_offset = not any(x.has(Trait.SCALES) for x in steps) and any(u.is_pointer for x in steps for u in x.users)
    is_last = not any(x.op is ops.MUL and x < value and _is_widened_too_late(x) for x in value.operands)
    # An index times the size of a block is a position in one dimension, and a size that fits bounds that.
    has_stride = any(x.input and x.is_integer for x in facts.product(value).numerator)
    return value.op is ops.MUL and is_whole_offset and is_last and has_stride


def _region(value: Value) -> list[Value]:
    """The offset, and the indices and masks that are derived from it. A product counts only if it is an offset too."""

    def follows(user: Value) -> bool:
        if user.dtype != torch.int32:
            return False
        return bool(_scales(user)) if user.op in _GROWS else user.op in (*_KEEPS_SIZE, *_SHRINKS, ops.REMAINDER)

    return list(reach([value], lambda x: filter(follows, x.users)))
