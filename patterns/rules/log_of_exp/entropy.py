"""`p * log(p)`, which is NaN where `p` is 0."""

from itertools import pairwise

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    Defect,
    Failure,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    cast,
    facts,
    insert,
    ops,
    paths,
    repeat,
    set_operand,
    stored,
)


def may_be_logarithm(term: Value) -> bool:
    """Also a difference of logarithms, and an input that holds one."""
    source = paths.origin(_unscaled(term)[0], paths.rearranges)
    return source.has(Trait.LOGARITHM) or source.op in (ops.LOG_SOFTMAX, ops.LOG_SIGMOID, ops.SUB, ops.INPUT)


def pairs_elements(product: Value) -> bool:
    """Whether each element of one factor meets only the element at its own place in the other."""
    if product.op is ops.MUL:
        return True
    if len(product.operands) != 2 or product.operand.shape != product.operands[1].shape:
        return False
    if product.spelling == "einsum":
        return len(set(str(product.option("equation")).replace(" ", "").partition("->")[0].split(","))) == 1
    is_inner = len(product.operand.shape) == 1 and product.spelling in ("dot", "inner", "matmul")
    return is_inner or product.spelling == "vecdot"


def is_positive(p: Value) -> bool:
    """Whether it has an epsilon or is known to be above 0, perhaps before it is normalised or summed."""
    if (p.op in (ops.DIV, ops.SUM, ops.MEAN) or paths.rearranges(p)) and is_positive(p.operand):
        return True
    return facts.range(p).low > 0 or (p.op is ops.ADD and any(0 < (facts.literal(x) or 0) < 1 for x in p.operands))


def judge_entropy(product: Value, factor: Value, term: Value) -> Verdict:
    p = _unscaled(factor)[0]
    if not p.is_float or not (steps := _from_logarithm(term, p)):
        return None
    if is_positive(p):
        return LeftAlone("p has an epsilon, or is known to be positive")
    is_masked = any(reader.op is ops.WHERE for reader, _ in paths.readers(product, _rescales))
    if is_masked or facts.is_handled(product, Failure.NAN):
        return LeftAlone("the program handles the result")
    repair = Repair("it is 0 there", lambda: _zero_at_zero(product, p, steps))
    return Defect(product, "p * log(p) is NaN where p is 0", repair, steps[:1])


@stored
def _from_logarithm(term: Value, p: Value) -> list[Value]:
    """The values from the logarithm of `p` to `term`, if that is all the term is, or a divergence."""
    steps = _unscaled(term)
    log = steps[0]
    if p.op is ops.EXP and paths.same_elements(p.operand, log):
        return steps if _is_log_probability(paths.origin(log)) else []
    if (p.op, log.op) == (ops.SOFTMAX, ops.LOG_SOFTMAX) and paths.same_elements(p.operand, log.operand):
        return steps if (p.option("dim", -1) - log.option("dim", -1)) % max(len(p.shape), 1) == 0 else []
    if log.has(Trait.LOGARITHM):
        return steps if any(paths.same_elements(p, x) for x in _ratio(log.operand)) else []
    inner = (_from_logarithm(x, p) for x in log.operands if log.op is ops.SUB)
    return next(([*found, *steps] for found in inner if found), [])


def _is_log_probability(value: Value) -> bool:
    if value.op is ops.INPUT:
        return bool(facts.sample(_is_never_positive, value))
    is_normalised = value.op is ops.SUB and paths.origin(value.operands[1]).op is ops.LOGSUMEXP
    return is_normalised or value.op in (ops.LOG_SOFTMAX, ops.LOG_SIGMOID)


def _is_never_positive(x: Tensor) -> bool:
    return bool((x <= 0).all())


def _ratio(value: Value) -> list[Value]:
    return value.operands if value.op is ops.DIV else [value]


def _rescales(value: Value) -> bool:
    """Whether it is its one tensor operand, in the same places, times a number."""
    if value.op in (ops.MUL, ops.DIV):
        return value.operands[1].is_number or (value.op is ops.MUL and value.operand.is_number)
    return value.op is ops.NEG or (value.op is ops.CAST and paths.is_transparent(value))


def _unscaled(value: Value) -> list[Value]:
    """The values from the one that `value` is a multiple of, to `value`."""
    steps = [value]
    while _rescales(steps[-1]) and (tensors := [x for x in steps[-1].operands if not x.is_number]):
        steps += tensors
    return steps[::-1]


def _zero_at_zero(product: Value, p: Value, steps: list[Value]) -> None:
    log, term = steps[0], steps[-1]
    index = product.operands.index(term)
    if log.has(Trait.LOGARITHM):  # A copy of the logarithm that never sees 0, where its gradient would be 0 / 0.
        own = next(x for x in _ratio(log.operand) if paths.same_elements(p, x))
        term = guarded(log, own, log)
        for before, step in pairwise(steps):
            # So would that of the other logarithm in a divergence, where both distributions are 0.
            others = {
                i: guarded(x, own, step)
                for i, x in enumerate(step.operands)
                if x is not before and is_tracked_logarithm(x, step)
            }
            term = repeat(step, others | {step.operands.index(before): term})
    set_operand(product, index, insert(product, lambda p, y: torch.where(p == 0, 0.0, y).to(steps[-1].dtype), p, term))


def is_tracked_logarithm(value: Value, reader: Value) -> bool:
    return value.has(Trait.LOGARITHM) and value.requires_grad and value.grad_scope == reader.grad_scope


def guarded(log: Value, p: Value, at: Value) -> Value:
    """Inserts a copy of the logarithm that is taken of 1 where `p` is 0."""
    safe = [
        x if x.is_number else insert(at, lambda p, x: torch.where(p == 0, 1.0, x), p, x) for x in _ratio(log.operand)
    ]
    return cast(at, repeat(log, {0: insert(at, torch.div, *safe) if len(safe) == 2 else safe[0]}, at), log.dtype)
