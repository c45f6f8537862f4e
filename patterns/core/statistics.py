"""Recognises a mean or a logsumexp, however it is put together."""

import math

from fixed_inductor.patterns.core.bounds import reduced_count
from fixed_inductor.patterns.core.numbers import estimate, scale_factor
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import AVERAGE_POOLS
from fixed_inductor.patterns.core.walk import is_mask, origin, trail

_WHOLE = ("mean", "logsumexp", "part of logsumexp", *AVERAGE_POOLS)
_COUNT = Var("count")
_TOTAL = Op(("sum", "cumsum", "matmul"), name="total")
_TOTAL_OVER_COUNT = _TOTAL / _COUNT | _TOTAL * (1 / _COUNT)
_WEIGHTS = Var("mask") / _COUNT
_LOG_OF_SUM = Op("log", Op("sum", Op("exp")))
_LOG_SUM_EXP = _LOG_OF_SUM | _LOG_OF_SUM + Op("amax")


def statistic(value: Value) -> list[Value]:
    """The nodes that compute `value`, if it is a mean, a sum over a count or a logsumexp."""
    if not value.is_float:
        return []
    if value.op in _WHOLE:
        return [value]
    if value.op in ("log", "add"):
        return list(match.inner) if (match := _LOG_SUM_EXP.match(value)) else []
    if value.op == "sum":
        return _sum_of_shares(value)
    return _sum_over_count(value) if value.op in ("div", "mul") else []


def looks_like_mask(value: Value) -> bool:
    """A mask, or an argument that holds only zeros and ones in the call being compiled."""
    source = origin(value, lambda step: step.op in ("view", "cast")).input
    data = None if source is None or source.is_state else source.data
    return is_mask(value) or (data is not None and bool(((data == 0) | (data == 1)).all()))


def _sum_over_count(value: Value) -> list[Value]:
    if (factor := scale_factor(value)) is not None and value.op == "mul":
        steps = next((steps for steps in map(trail, value.operands) if steps[0].op == "sum"), [])
        is_mean = steps and steps[0].is_float and math.isclose(factor * reduced_count(steps[0]), 1, rel_tol=1e-3)
        return [value, *steps, *_products(steps[0])] if is_mean else []
    match = _TOTAL_OVER_COUNT.match(value)
    if match is None or not match["total"].is_float:
        return []
    if not _is_count(match["count"], match["total"]):
        return []
    return [*match.inner, *_products(match["total"]), *_counting(match["count"])]


def _is_count(count: Value, total: Value) -> bool:
    """As opposed to a norm, or to the temperature of a dot product."""
    factors = total.operands if total.op == "matmul" else total.operand.operands if total.operand.op == "mul" else []
    if total.op == "matmul" and not any(map(looks_like_mask, factors)):
        return False
    if (number := estimate(count)) is not None:
        is_dot_product = factors and not any(looks_like_mask(x) or x.tensor is None for x in factors)
        return number > 1 and (not is_dot_product or number >= reduced_count(total) - 1)
    source = origin(count, _keeps_count)
    is_size = source.op == "sum" and origin(source.operand).op in ("abs", "pow")
    return not source.is_float or (source.op in ("sum", "cumsum", "arange", "input") and not is_size)


def _sum_of_shares(total: Value) -> list[Value]:
    """`(x / n).sum()`, and `(x * (mask / count)).sum()`."""
    steps = trail(total.operand)
    if math.isclose((scale_factor(steps[0]) or 0) * reduced_count(total), 1, rel_tol=1e-3):
        return [total, *steps]
    for match in map(_WEIGHTS.match, steps[0].operands if steps[0].op == "mul" else ()):
        if match is not None and looks_like_mask(match["mask"]):
            return [total, *steps, *match.inner, *_counting(match["count"])]
    return []


def _products(total: Value) -> list[Value]:
    return [term for term in total.operands if term.op == "mul" and len(term.users) == 1]


def _counting(count: Value) -> list[Value]:
    """The floating-point steps of a count, which half precision would round beyond a few hundred."""
    return [step for step in trail(count, _keeps_count) if step.is_float and step.op != "input"]


def _keeps_count(value: Value) -> bool:
    is_guard = value.op in ("add", "maximum") and estimate(value.operands[1]) is not None
    return is_guard or value.op in ("view", "cast", "clamp")
