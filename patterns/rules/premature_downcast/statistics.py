"""Recognises a mean or a logsumexp, however it is put together."""

import math

from fixed_inductor.patterns import (
    Op,
    Trait,
    Value,
    Var,
    facts,
    ops,
    paths,
)

_COUNT = Var("count")
_TOTAL = Op((ops.SUM, ops.CUMSUM, ops.MATMUL), name="total")
_TOTAL_OVER_COUNT = _TOTAL / _COUNT | _TOTAL * (1 / _COUNT)
_OTHERS_OVER_COUNT = (Op(ops.SUM, Var("x"), name="total") - Var("x")) / _COUNT
_WEIGHTS = Var("mask") / _COUNT
_LOG_OF_SUM = Op(ops.LOG, Op(ops.SUM, Op(ops.EXP)))
_LOG_SUM_EXP = _LOG_OF_SUM | _LOG_OF_SUM + Op(ops.AMAX)


def statistic(value: Value) -> list[Value]:
    """The nodes that compute `value`, if it is a mean, a sum over a count or a logsumexp."""
    if not value.is_float:
        return []
    if value.has(Trait.AVERAGES) or value.op in (ops.LOGSUMEXP, "part of logsumexp"):
        return [value]
    if value.op in (ops.LOG, ops.ADD):
        return list(match.inner) if (match := _LOG_SUM_EXP.match(value)) else []
    if value.op is ops.SUM:
        return _sum_of_shares(value)
    return _sum_over_count(value) if value.op in (ops.DIV, ops.MUL) else []


def _sum_over_count(value: Value) -> list[Value]:
    if (factor := facts.sampled_scale(value)) is not None and value.op is ops.MUL:
        steps = next((steps for steps in map(paths.trail, value.operands) if steps[0].op is ops.SUM), [])
        is_mean = steps and steps[0].is_float and math.isclose(factor * facts.reduced_count(steps[0]), 1, rel_tol=1e-3)
        return [value, *steps, *_products(steps[0])] if is_mean else []
    match = _TOTAL_OVER_COUNT.match(value) or _OTHERS_OVER_COUNT.match(value)
    if match is None or not match["total"].is_float:
        return []
    if not _is_count(match["count"], match["total"]):
        return []
    return [*match.inner, *_products(match["total"]), *_counting(match["count"])]


def _is_count(count: Value, total: Value) -> bool:
    """As opposed to a norm, or to the temperature of a dot product."""
    factors = (
        total.operands if total.op is ops.MATMUL else total.operand.operands if total.operand.op is ops.MUL else []
    )
    if total.op is ops.MATMUL and not any(map(facts.looks_like_mask, factors)):
        return False
    if (number := facts.sampled_value(count)) is not None:
        is_dot_product = factors and not any(facts.looks_like_mask(x) or x.is_number for x in factors)
        return number > 1 and (not is_dot_product or number >= facts.reduced_count(total) - 1)
    source = paths.origin(count, _keeps_count)
    is_size = source.op is ops.SUM and paths.origin(source.operand).op in (ops.ABS, ops.POW)
    return not source.is_float or (source.op in (ops.SUM, ops.CUMSUM, ops.ARANGE, ops.INPUT) and not is_size)


def _sum_of_shares(total: Value) -> list[Value]:
    """`(x / n).sum()`, and `(x * (mask / count)).sum()`."""
    steps = paths.trail(total.operand)
    if math.isclose((facts.sampled_scale(steps[0]) or 0) * facts.reduced_count(total), 1, rel_tol=1e-3):
        return [total, *steps]
    for match in map(_WEIGHTS.match, steps[0].operands if steps[0].op is ops.MUL else ()):
        if match is not None and facts.looks_like_mask(match["mask"]):
            return [total, *steps, *match.inner, *_counting(match["count"])]
    return []


def _products(total: Value) -> list[Value]:
    return [term for term in total.operands if term.op is ops.MUL and len(term.users) == 1]


def _counting(count: Value) -> list[Value]:
    """The floating-point steps of a count, which half precision would round beyond a few hundred."""
    return [step for step in paths.trail(count, _keeps_count) if step.is_float and step.op is not ops.INPUT]


def _keeps_count(value: Value) -> bool:
    is_guard = value.op in (ops.ADD, ops.MAXIMUM) and facts.sampled_value(value.operands[1]) is not None
    return is_guard or value.op in (ops.VIEW, ops.CAST, ops.CLAMP)
