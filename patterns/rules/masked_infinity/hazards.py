"""The exponentials, roots and logarithms that may be singular, and the values that they would spoil."""

import math

from fixed_inductor.patterns import Failure, Trait, Value, compute, facts, ops, paths, stored
from fixed_inductor.patterns.rules.masked_infinity.masks import is_mask

EXPONENTIALS = (ops.EXP, ops.EXP2, ops.EXPM1)
_NONE = Failure(0)


@stored
def exposure(value: Value) -> Failure:
    """What the hazards behind `value` may leave in it. Where that is `WRONG` alone, only a gradient can show it."""
    if not passes_on(value):
        return _NONE
    found = hazard(value)
    for operand in value.data:
        if failure := exposure(operand):
            is_masked = value.op is ops.MUL and any(map(is_mask, value.operands))  # An infinity keeps its sign.
            left = facts.failure_in(value, operand, failure)
            found |= (left & (failure | Failure.NAN) if is_masked else left) | Failure.WRONG
    return found


def passes_on(value: Value) -> bool:
    """Whether the gradient of an operand's element comes only from the elements that are computed from it."""
    is_local = value.has(Trait.ELEMENTWISE | Trait.MOVES | Trait.ADDS | Trait.AVERAGES)
    return value.is_float and is_local and not value.has(Trait.UNREPEATABLE)


def is_gated(step: Value) -> bool:
    return any(user.op is ops.CLOSE_GATE for user in step.users)


def is_logarithm(value: Value) -> bool:
    return value.has(Trait.LOGARITHM) or value.op is ops.LOG1P


def is_root(value: Value) -> bool:
    return value.op is ops.SQRT or (value.op is ops.POW and 0 < _fraction(value) < 1)


def _fraction(power: Value) -> float:
    """The exponent, if it is a constant and no whole number."""
    exponent = facts.sampled_value(power.operands[1]) or 0
    return exponent if exponent % 1 else 0


@stored
def hazard(value: Value) -> Failure:
    """What `value` gives where it is singular, unless its operand is known to be safe."""
    if value.op in EXPONENTIALS:
        failure = Failure.PLUS_INFINITY
    elif is_logarithm(value):
        failure = Failure.MINUS_INFINITY
    elif is_root(value):
        failure = Failure.NAN
    elif value.op is ops.RSQRT or (value.op is ops.POW and _fraction(value) < 0):
        failure = Failure.PLUS_INFINITY
    else:
        return _NONE
    if paths.origin(value.operand, lambda step: step.op is ops.VIEW).op is ops.OPEN_GATE:
        return failure
    if value.is_inserted or not _is_data(value.operand):
        return _NONE
    is_unsafe = _may_overflow(value) if value.op in EXPONENTIALS else _may_meet_pole(value)
    return failure if is_unsafe else _NONE


def _may_overflow(exponential: Value) -> bool:
    bounds, fill = facts.exponential_range(exponential), _fill(exponential.operand)
    is_filled = fill is not None and fill <= 1
    return bounds is not None and bounds.high == math.inf and not is_filled


def _may_meet_pole(value: Value) -> bool:
    operand, pole = value.operand, -1 if value.op is ops.LOG1P else 0
    if pole and facts.product(operand).coefficient > 0:  # Only `log1p(-p)` is written for operands that go so low.
        return False
    fill = _fill(operand)
    return facts.sampled_range(operand).low <= pole and not _has_floor(operand) and (fill is None or fill <= pole)


@stored
def _has_floor(value: Value) -> bool:
    """Whether the program keeps it off zero, by an epsilon or a bound that ranges do not show to be enough."""
    if paths.rearranges(value) or value.op in (ops.ABS, ops.SQRT, ops.NEG):
        return _has_floor(value.operand)
    if value.op is ops.CLAMP:
        return facts.range(value.operands[1]).high > 0 or _has_floor(value.operand)
    if value.op is ops.MAXIMUM:
        return any(x.numel == 1 and facts.range(x).high > 0 for x in value.operands)
    if value.op is ops.WHERE:
        return all(facts.literal(branch) is None for branch in value.data)
    if value.op is ops.ADD:
        return any(_has_floor(x) or _is_epsilon(x) for x in value.operands)
    if value.op is ops.SUB and facts.literal(value.operand):  # `1 - p`, with `p` clamped.
        return paths.origin(value.operands[1]).op is ops.CLAMP
    data = [x for x in value.operands if _is_data(x)] if value.has(Trait.SCALES) else []
    return bool(data) and all(map(_has_floor, data))


def _is_epsilon(term: Value) -> bool:
    """A number for all elements, or for those that a mask picks, as in `x + (x == 0) * 1e-16`."""
    if term.numel == 1:
        return facts.range(term).high > 0
    factors = facts.product(term)
    return factors.coefficient > 0 and all(map(is_mask, factors.powers))


@stored
def _fill(value: Value) -> float | None:
    """The number in the elements that were masked beforehand, if it is known."""
    if (number := facts.literal(value)) is not None:
        return number
    if paths.rearranges(value) or value.op is ops.MUTATED:
        return _fill(value.operands[-1] if value.op is ops.MUTATED else value.operand)
    if value.computes in (ops.WHERE, ops.SETITEM):
        return next((number for branch in value.data if (number := facts.literal(branch)) is not None), None)
    if value.op is ops.MUL and (any(map(is_mask, value.operands)) or 0 in map(_fill, value.operands)):
        return 0
    if value.computes in (ops.TRIL, ops.TRIU):
        return 0
    if value.op in (ops.SUM, ops.CUMSUM, ops.MEAN, ops.DIV) and _fill(value.operand) == 0:
        return 0
    numbers = [_fill(operand) for operand in value.operands] if value.op.fold else [None]
    return None if None in numbers else compute(value.op, *(number or 0 for number in numbers))


@stored
def _is_data(value: Value) -> bool:
    """False for what is computed from weights, scalars, masks and positions alone, which no padding can reach."""
    if value.op is ops.INPUT:
        return value.is_float and value.numel > 1 and not (value.input and value.input.is_state)
    is_lookup = value.op is ops.GATHER and any(paths.origin(index).op is ops.INPUT for index in value.selectors)
    return value.is_float and (is_lookup or value.has(Trait.CONTRACTS) or any(map(_is_data, value.data)))
