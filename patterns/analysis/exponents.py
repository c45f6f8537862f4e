"""Can an exponential leave its dtype's range, or has the program seen to that?

This is a judgement of intent, and no proof: it reads the scalars of the call being compiled, and takes any subtracted
maximum for a shift. It may only decide whether a rule speaks.
"""

import math

import torch
from torch import Tensor

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import literal, rounded
from fixed_inductor.patterns.analysis.intervals import Range, exp, hull
from fixed_inductor.patterns.analysis.paths import origin, rearranges, same_elements
from fixed_inductor.patterns.analysis.products import product
from fixed_inductor.patterns.analysis.ranges import range_of
from fixed_inductor.patterns.analysis.samples import sample, sampled_value
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import Value

_EXTREMES = (ops.AMAX, ops.AMIN, ops.MAXIMUM, ops.MINIMUM, ops.LOGSUMEXP, ops.SCATTER_REDUCE)
#: The likeliest entry of a row of log-probabilities is above this.
_LEAST_LIKELY = -30


def exponential_range(exponential: Value) -> Range | None:
    """What an `exp`, `exp2` or `expm1` is expected to give, less any -1. None if its largest element is about 1."""
    exponent = exponential.operand
    if _is_shifted(exponent):
        return None
    rate = math.log(2) if exponential.op is ops.EXP2 else 1
    return _bounds(exponent).map(lambda end: rounded(exp(rate * end), exponential.dtype))


def _bounds(exponent: Value) -> Range:
    """Factor by factor, so that a temperature counts at its value, and a quotient of squares has a sign."""
    factors = product(exponent)
    bounds = hull(factors.coefficient)
    for factor, power in factors.powers.items():
        own = _expected(factor) if power % 2 else _expected(factor).absolute()
        if power < 0:
            own = Range(low=0) if own.low == 0 else own.inverse()
        for _ in range(abs(power)):
            bounds = bounds.times(own)
    known = range_of(exponent, True)
    return Range(max(bounds.low, known.low), min(bounds.high, known.high))


@stored
def _expected(value: Value) -> Range:
    """Its range, if a loss is not negative, and a limit that is held in a tensor stays where it is."""
    if (number := sampled_value(value)) is not None:
        return hull(number)
    low, high = range_of(value, True)
    keeps_sign = rearranges(value) or value.op in (ops.SUM, ops.MEAN)
    if value.op in ops.LOSSES or (keeps_sign and _expected(value.operand).low >= 0):
        low = max(low, 0)
    ceilings = value.operands if value.op is ops.MINIMUM else value.operands[2:] if value.op is ops.CLAMP else []
    return Range(low, min([high, *(_expected(ceiling).high for ceiling in ceilings)]))


@stored
def _is_shifted(exponent: Value) -> bool:
    """Whether it is a multiple of a log-probability, or of a distance from a maximum."""
    if rearranges(exponent) or exponent.op is ops.CLAMP:
        return _is_shifted(exponent.operand)
    if exponent.op is ops.INPUT:
        return bool(sample(_holds_log_probabilities, exponent))
    if exponent.op is ops.WHERE:
        return all(literal(branch) is not None or _is_shifted(branch) for branch in exponent.data)
    if exponent.op in (ops.MUL, ops.DIV, ops.NEG):
        factors = product(exponent)
        data = [factor for factor in factors.numerator if factor.numel > 1 and factor is not exponent]
        return len(data) == 1 and (factors.coefficient > 0 or data[0].op is ops.SUB) and _is_shifted(data[0])
    if exponent.op not in (ops.ADD, ops.SUB):
        return exponent.op in (ops.LOG_SOFTMAX, ops.LOG_SIGMOID)
    left, right = exponent.operands
    if exponent.op is ops.SUB and same_elements(left, right):  # A ratio of 1, which is there for its gradient.
        return True
    if _is_extreme_of(right, left) or _is_extreme_of(left, right):
        return True
    is_ratio = exponent.op is ops.SUB and origin(left, rearranges).op not in (ops.ADD, ops.SUB)
    return not is_ratio and not _is_shifted(right) and _is_shifted(left)


def _is_extreme_of(shift: Value, data: Value) -> bool:
    """The maximum of the elements that a mask keeps says nothing of the others."""
    extreme = _extreme(shift)
    return extreme is not None and (origin(extreme.operand).op is not ops.WHERE or origin(data).op is ops.WHERE)


@stored
def _extreme(shift: Value) -> Value | None:
    """The maximum or the minimum that `shift` is, once it is guarded, scaled or moved."""
    if shift.computes in _EXTREMES:
        return shift
    adjusts = shift.op in (ops.CAST, ops.CLAMP, ops.NAN_TO_NUM, ops.NEG, ops.ADD, ops.MUTATED)
    if not adjusts and not shift.has(Trait.MOVES | Trait.SCALES):
        return None
    return next(filter(None, map(_extreme, shift.data)), None)


def _holds_log_probabilities(x: Tensor) -> bool:
    if not x.numel() or not x.is_floating_point():
        return False
    likeliest = torch.atleast_1d(x).amax(-1)
    return bool(((likeliest <= 0) & (likeliest > _LEAST_LIKELY)).all() and (x < 0).any())
