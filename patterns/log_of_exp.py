import math
from functools import partial
from itertools import pairwise

import torch

from fixed_inductor.patterns.core.bounds import bounds
from fixed_inductor.patterns.core.edit import insert, repeat, replace, set_operand
from fixed_inductor.patterns.core.log_domain import Term, argument_of, logarithm
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_probed, is_screened, is_transparent, origin, readers, same_elements

_BASES = {"log": 1.0, "log1p": 1.0, "xlogy": 1.0, "log2": math.log(2), "log10": math.log(10)}
_PROBABILITIES = ("sigmoid", "1 - sigmoid", "softmax", "softmin")
_SUMS = ("add", "sum", "mean", "cumsum")
_LOG_PROBABILITIES = ("log_softmax", "log_sigmoid")


class LogOfExp(Rule):
    """A logarithm is taken of a sigmoid, softmax or exponential that may have become 0 or infinity.

    `log(sigmoid(-120))` is -inf in fp32, with a NaN gradient. Reward and preference losses meet such margins.
    `p * log(p)` is NaN where `p` is 0, as for a masked logit.

    ```python
    loss = -torch.log(torch.sigmoid(chosen - rejected))
    ```

    Sums, products and ratios of these count too, such as `log(1 + exp(x))` and `log(exp(x) / exp(x).sum())`.

    **Repair.** `logsigmoid`, `log_softmax`, softplus or `logsumexp` takes its place, with that function's gradient.
    `p * log(p)` is 0 where `p` is 0.

    **Left alone.** An added epsilon; a clamp or a `where` that guards the logarithm, before or after; an exponent that
    is known to be safe, such as `-abs(x)` or `x - x.max()`; a result that is tested for infinity.
    """

    name = "log-of-exp"
    advice = "use F.logsigmoid, F.log_softmax, F.softplus, torch.logsumexp or torch.xlogy"
    anchors = (*_BASES, "mul")

    def check(self, value: Value) -> Defect | None:
        defect = _check_entropy(value) if value.op == "mul" else _check_logarithm(value)
        return None if defect is None or is_probed(value) else defect


def _check_logarithm(log: Value) -> Defect | None:
    argument = argument_of(log)
    if argument is None or not any(map(_has_stable_form, argument)) or _is_guarded(log):
        return None
    dtypes = [value.dtype for value in (log, *(term.value for term in argument)) if value.dtype and value.is_float]
    info = min(map(torch.finfo, dtypes), key=lambda info: info.max)
    if not _can_vanish(argument, info) and not any(_can_overflow(term, info) for term in argument):
        return None
    leaves = [term for term in argument if term.argument is not None and term.form != "mask"]
    problem = f"a logarithm is taken of {leaves[0].form}(x), which leaves the dtype's range for large inputs"
    repair = Repair("the stable form takes its place", lambda: _stabilise(log, argument))
    return Defect(log, problem, repair, [leaf.value for leaf in leaves])


def _stabilise(log: Value, argument: Term) -> None:
    stable = logarithm(argument, log)
    if log.op == "xlogy":
        replace(log, lambda x, y: x * torch.where((x == 0) & y.isinf(), 0.0, y), log.operand, stable)
    else:
        replace(log, lambda y: y if _BASES[log.op] == 1 else y / _BASES[log.op], stable)


def _has_stable_form(term: Term) -> bool:
    """A bare `log(exp(x))` has none: it is how a positive parameter, such as a Gaussian's scale, is written."""
    is_probability = term.form == "exp" and origin(term.value.operand).op in _LOG_PROBABILITIES
    return is_probability or term.form in (*_PROBABILITIES, *_SUMS)


def _is_shifted(term: Term) -> bool:
    """Whether a maximum was subtracted from an exponent, so that the largest exponential is about 1."""
    exponent = origin(term.value.operand, lambda step: is_transparent(step) or step.op in ("div", "mul"))
    shift = exponent.operands[-1].ancestors(3) if exponent.op in ("sub", "neg") else ()
    return exponent.op == "log_softmax" or any(x.op in ("amax", "maximum", "logsumexp", "clamp") for x in shift)


def _can_overflow(term: Term, info: torch.finfo) -> bool:
    return term.form in ("exp", "exp2") and bounds(term.value).high > info.max and not _is_shifted(term)


def _can_vanish(term: Term, info: torch.finfo) -> bool:
    if term.form == "1 - sigmoid":
        return 1 - bounds(term.value).high < info.eps
    if not term.parts:
        return term.argument is not None and term.form != "mask" and bounds(term.value).low < info.tiny
    if term.form not in _SUMS:
        return any(_can_vanish(part, info) for part in term.parts)
    is_mixture = any(x.form == "mul" and not _rescales(x.value) for x in term)
    has_large_term = any(_is_shifted(x) if x.form == "exp" else x.form in _PROBABILITIES for x in term)
    return (is_mixture or not has_large_term) and all(_can_vanish(part, info) for part in term.parts)


def _is_guarded(log: Value) -> bool:
    uses = readers(log, lambda step: _rescales(step) or step.op in ("view", "add"), 4)
    return all(reader.op in ("clamp", "maximum") or is_screened(reader, log) for reader, _ in uses)


def _check_entropy(product: Value) -> Defect | None:
    for index, (factor, term) in ((1, product.operands), (0, product.operands[::-1])):
        p = _unscaled(factor)[0]
        if not p.is_float or not (steps := _from_logarithm(p, term)) or bounds(p).low > 0 or _has_epsilon(p):
            continue
        if product.flow.is_written(product.node) or any(x.op == "where" for x, _ in readers(product, _rescales)):
            return None
        repair = Repair("it is 0 there", partial(_zero_at_zero, product, index, p, steps))
        return Defect(product, "p * log(p) is NaN where p is 0", repair, steps[:1])
    return None


def _from_logarithm(p: Value, term: Value) -> list[Value]:
    """The values from the logarithm of `p` to `term`, if that is all the term is, or a divergence."""
    steps = _unscaled(term)
    log = steps[0]
    if p.op == "exp" and same_elements(p.operand, log):
        return steps if _is_log_probability(origin(log)) else []
    if (p.op, log.op) == ("softmax", "log_softmax") and same_elements(p.operand, log.operand):
        return steps if (p.option("dim", -1) - log.option("dim", -1)) % len(p.shape) == 0 else []
    if log.op in ("log", "log2", "log10"):
        return steps if any(same_elements(p, x) for x in _ratio(log.operand)) else []
    inner = (_from_logarithm(p, x) for x in log.operands if log.op == "sub")
    return next(([*found, *steps] for found in inner if found), [])


def _is_log_probability(value: Value) -> bool:
    if value.input is not None:
        return value.input.data is not None and bool((value.input.data <= 0).all())
    return value.op in _LOG_PROBABILITIES or (value.op == "sub" and origin(value.operands[1]).op == "logsumexp")


def _has_epsilon(p: Value) -> bool:
    return p.op == "add" and any(0 < (literal(x) or 0) < 1 for x in p.operands)


def _ratio(value: Value) -> list[Value]:
    return value.operands if value.op == "div" else [value]


def _rescales(value: Value) -> bool:
    if value.op in ("mul", "div"):
        return any(x.tensor is None for x in value.operands[value.op == "div" :])
    return value.op in ("neg", "cast") and value.is_float and value.operand.is_float


def _unscaled(value: Value) -> list[Value]:
    """The values from the one that `value` is a constant multiple of, to `value`."""
    return [*_unscaled(next(x for x in value.operands if x.tensor is not None)), value] if _rescales(value) else [value]


def _zero_at_zero(product: Value, index: int, p: Value, steps: list[Value]) -> None:
    log, term = steps[0], steps[-1]
    if log.op in _BASES:  # A copy of the logarithm that never sees 0, where its gradient would be 0 / 0.
        parts = _ratio(log.operand)
        own = next(x for x in parts if same_elements(p, x))
        safe = [insert(log, lambda p, x: torch.where(p == 0, 1.0, x), own, x) for x in parts]
        term = repeat(log, {0: insert(log, torch.div, *safe) if len(safe) == 2 else safe[0]})
        for before, step in pairwise(steps):
            term = repeat(step, {step.operands.index(before): term})
    set_operand(product, index, insert(product, lambda p, y: torch.where(p == 0, 0.0, y), p, term))
