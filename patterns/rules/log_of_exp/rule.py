import math

import torch

from fixed_inductor.patterns import (
    Defect,
    Facts,
    Failure,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Var,
    Verdict,
    facts,
    ops,
    paths,
    replace,
    replay,
)
from fixed_inductor.patterns.rules.log_of_exp.divergence import from_logarithms, judge_divergence
from fixed_inductor.patterns.rules.log_of_exp.entropy import judge_entropy, may_be_logarithm, pairs_elements
from fixed_inductor.patterns.rules.log_of_exp.log_domain import (
    EXPONENTIALS,
    Form,
    Term,
    argument_of,
    logarithm,
    term_of,
)

#: What the natural logarithm is divided by.
_BASES = {ops.LOG: 1.0, ops.LOG1P: 1.0, ops.XLOGY: 1.0, ops.LOG2: math.log(2), ops.LOG10: math.log(10)}
_PROBABILITIES = (ops.SIGMOID, Form.COMPLEMENT, ops.SOFTMAX, ops.SOFTMIN)
_SUMS = (ops.ADD, ops.SUM, ops.MEAN, ops.CUMSUM)
_P, _LOGARITHM = Var("p"), Var("logarithm", may_be_logarithm)


class LogOfExp(Rule):
    """A logarithm is taken of a sigmoid, softmax or exponential that may have become 0 or infinity.

    `log(sigmoid(-120))` is -inf in fp32, with a NaN gradient. Reward and preference losses meet such margins.
    `log1p(-exp(x))` is -inf for a log-probability just below 0, as in ORPO. `p * log(p)` is NaN where `p` is 0, as for
    a masked logit, and so is the gradient that `F.kl_div` gives such a target.

    ```python
    loss = -torch.log(torch.sigmoid(chosen - rejected))
    ```

    Sums, products and ratios of these count too, such as `log(1 + exp(x))` and `log(exp(x) / exp(x).sum())`.

    **Repair.** `logsigmoid`, `log_softmax`, softplus, `logsumexp` or `log(-expm1(x))` takes its place, with that
    function's gradient. A sum whose terms are all masked has the gradient 0. `p * log(p)` is 0 where `p` is 0.
    An `F.kl_div` that reads the logarithm takes its target's by the same route.

    **Left alone.** An added epsilon; a clamp or a `where` that guards the logarithm, before or after; an exponent that
    is known to be safe, such as `-abs(x)` or `x - x.max()`; a result that is tested for infinity; `F.kl_div` with a
    target that needs no gradient, unless logits are masked with -inf.
    """

    name = "log-of-exp"
    fails_when = "small"
    advice = "use F.logsigmoid, F.log_softmax, F.softplus, torch.logsumexp, torch.expm1 or torch.xlogy"
    pattern = (
        Op(_BASES) | _P * _LOGARITHM | Op(ops.MATMUL, _P, _LOGARITHM) | Op(ops.MATMUL, _LOGARITHM, _P) | Op(ops.KL_DIV)
    )

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if "p" in match:
            return judge_entropy(match.root, match["p"], match["logarithm"]) if pairs_elements(match.root) else None
        if match.root.op is ops.KL_DIV:
            return judge_divergence(match.root)
        log = match.root
        if (argument := argument_of(log)) is None or not any(map(_has_stable_form, terms := argument.in_order())):
            return None
        dtypes = (value.dtype for value in (log, *(term.value for term in terms)) if value.dtype and value.is_float)
        info = min(map(torch.finfo, dtypes), key=lambda info: info.max)
        if not _can_vanish(terms, info) and not any(_can_overflow(term, info) for term in terms):
            return LeftAlone("the exponents are known to be safe")
        if facts.is_handled(log, _failure(log)):
            return LeftAlone("the program handles the infinite result")

        leaves = [term for term in terms if term.argument is not None and term.form != Form.MASK]
        form = leaves[0].form
        fate = "is 0 for an x just below 0" if form == Form.REST else "leaves the dtype's range for large inputs"
        problem = f"a logarithm is taken of {form}(x), which {fate}"
        repair = Repair("the stable form takes its place", lambda: _stabilise(log, argument))
        return Defect(log, problem, repair, [leaf.value for leaf in leaves])


def _stabilise(log: Value, argument: Term) -> None:
    stable = logarithm(argument, log)
    if log.op in (ops.LOG, ops.LOG1P):
        _stabilise_divergences(log, stable)
    if log.op is ops.XLOGY:
        replace(log, lambda x, y: x * torch.where((x == 0) & y.isinf(), 0.0, y), log.operand, stable)
    else:
        replace(log, lambda y: y if _BASES[log.op] == 1 else y / _BASES[log.op], stable)


def _stabilise_divergences(log: Value, stable: Value) -> None:
    for reader, steps in list(paths.readers(log, paths.rearranges)):
        if target := _target_of(reader, steps[-1]):
            from_logarithms(reader, replay(steps, stable), logarithm(target, log))


def _target_of(divergence: Value, prediction: Value) -> Term | None:
    """The target that a `kl_div` compares `prediction` with, if the logarithm that it takes has a stable form too."""
    if divergence.op is not ops.KL_DIV or divergence.option("log_target") or divergence.obstacle:
        return None
    if divergence.operand is not prediction or prediction.shape != divergence.operands[1].shape:
        return None  # "batchmean" divides by the prediction's first size, so that must not be broadcast.
    target = term_of(divergence.operands[1])
    return target if target and any(map(_has_stable_form, target.in_order())) else None


def _failure(log: Value) -> Failure:
    low, high = facts.range(log)
    return Failure.MINUS_INFINITY if high < math.inf else Failure.PLUS_INFINITY if low > -math.inf else Failure.INFINITY


def _has_stable_form(term: Term) -> bool:
    """A bare `log(exp(x))` has none: it is how a positive parameter, such as a Gaussian's scale, is written."""
    is_probability = term.form is ops.EXP and paths.origin(term.value.operand).op in (ops.LOG_SOFTMAX, ops.LOG_SIGMOID)
    return is_probability or term.form in (*_PROBABILITIES, *_SUMS, Form.REST)


def _is_shifted(term: Term) -> bool:
    """Whether a maximum was subtracted from an exponent, so that the largest exponential is about 1."""

    def rescales(step: Value) -> bool:
        return paths.is_transparent(step) or step.op in (ops.DIV, ops.MUL)

    exponent = paths.origin(term.argument or term.value.operand, rescales)
    if exponent.op not in (ops.SUB, ops.NEG):
        return exponent.op is ops.LOG_SOFTMAX
    shift = paths.upstream(exponent.operands[-1], lambda step: rescales(step) or step.op is ops.WHERE)
    return any(step.has(Trait.PICKS) or step.op is ops.LOGSUMEXP for step in shift)


def _can_overflow(term: Term, info: torch.finfo) -> bool:
    is_exponential = term.form in EXPONENTIALS
    return is_exponential and facts.sampled_range(term.value).high > info.max and not _is_shifted(term)


def _can_vanish(terms: list[Term], info: torch.finfo) -> bool:
    """Of the last of `terms`, each of which comes after its parts."""
    vanishing, mixtures, large = set[Term](), set[Term](), set[Term]()
    for term in terms:
        is_weighted = term.form is ops.MUL and not any(x.is_number for x in term.value.operands)
        if is_weighted or not mixtures.isdisjoint(term.parts):
            mixtures.add(term)
        if (_is_shifted(term) if term.form is ops.EXP else term.form in _PROBABILITIES) or not large.isdisjoint(
            term.parts
        ):
            large.add(term)

        if term.form in (Form.COMPLEMENT, Form.REST):
            vanishes = 1 - facts.sampled_range(term.value).high < info.eps
        elif not term.parts:
            is_exponential = term.argument is not None and term.form != Form.MASK
            vanishes = is_exponential and facts.sampled_range(term.value).low < info.tiny
        elif term.form in _SUMS:
            vanishes = (term in mixtures or term not in large) and vanishing.issuperset(term.parts)
        else:
            vanishes = not vanishing.isdisjoint(term.parts)
        vanishing |= {term} if vanishes else set()
    return terms[-1] in vanishing
