"""Does a floating-point dtype hold a value with no rounding?"""

import math

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import literal
from fixed_inductor.patterns.analysis.paths import upstream
from fixed_inductor.patterns.analysis.ranges import range_of
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import Value


def is_exact(value: Value) -> bool:
    """Whether, in every call, each element has no more digits than the value's dtype holds."""
    assert value.dtype is not None
    return range_of(value, False).magnitude <= _grain(value) * 2 / torch.finfo(value.dtype).eps


@stored
def _grain(value: Value) -> float:
    """A power of two that every element is a multiple of, or 0 if none is known."""
    if (number := literal(value)) is not None:
        numerator, denominator = float(number).as_integer_ratio() if math.isfinite(number) else (0, 1)
        return (numerator & -numerator) / denominator if numerator else math.inf
    least = 0.0 if value.is_float or isinstance(value.example, torch.SymFloat) else 1.0
    if value.op is ops.ARANGE:
        return max(least, min(map(_grain, value.operands[::2])))
    if value.op is ops.MUL:
        grains = [_grain(operand) for operand in value.operands]
        return max(least, math.prod(grains) if all(grains) else 0.0)
    if value.op is ops.DIV:
        divisor = _grain(value.operands[1])
        return _grain(value.operand) / divisor if divisor == literal(value.operands[1]) else 0.0
    if value.op is ops.CAST or value.has(Trait.MOVES | Trait.ADDS):
        return max(least, min(map(_grain, value.data)))
    return least


def has_one_term(terms: Value) -> bool:
    """Whether a test of positions for equality zeroes all but one. Their sum is how a kernel indexes a block."""
    factors = upstream(terms, lambda step: step.op in (ops.MUL, ops.VIEW, ops.CAST))
    choices = [x.operand if x.op is ops.WHERE else x for x in factors]
    tests = (test for x in choices for test in upstream(x, lambda step: step.op in (ops.VIEW, ops.CAST, ops.AND)))
    sources = (x for test in tests if test.op is ops.EQ for x in upstream(test, lambda step: step.op is not ops.LOAD))
    return any(source.op is ops.ARANGE for source in sources)
