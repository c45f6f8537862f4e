"""The `p * log(p)` inside `F.kl_div`. Its value is 0 where the target is 0, and its gradient there is 0 / 0."""

import math

import torch

from fixed_inductor.patterns import (
    Defect,
    Failure,
    LeftAlone,
    Repair,
    Value,
    Verdict,
    facts,
    insert,
    ops,
    paths,
    repeat,
    set_operand,
    substitute,
)
from fixed_inductor.patterns.rules.log_of_exp.entropy import guarded, is_positive, is_tracked_logarithm


def judge_divergence(divergence: Value) -> Verdict:
    prediction, target = divergence.operands
    is_logarithmic = bool(divergence.option("log_target"))
    if not target.is_float or prediction.shape != target.shape or _is_guarded(target, is_logarithmic):
        return None
    if _is_masked(target) and (is_logarithmic or _is_masked(prediction)):
        problem = "kl_div multiplies 0 by infinity where a logit is masked with -inf"
    elif is_logarithmic or not (target.requires_grad and divergence.requires_grad):
        return None
    elif is_positive(paths.origin(target)) or is_positive(target):
        return LeftAlone("the target has an epsilon, or is known to be positive")
    else:
        problem = "kl_div gives its target a NaN gradient where that is 0"
    if not target.requires_grad and facts.is_handled(divergence, Failure.NAN):
        return LeftAlone("the program handles the result")
    return Defect(
        divergence, problem, Repair("those terms are 0", lambda: _drop_empty_terms(divergence, is_logarithmic))
    )


def from_logarithms(divergence: Value, log_prediction: Value, log_target: Value) -> None:
    """Takes both logarithms by one route, so that equal distributions still cancel exactly."""
    stable = repeat(divergence, {0: log_prediction, 1: log_target}, log_target=True)
    _drop_empty_terms(stable, is_logarithmic=True)
    substitute(divergence, stable)


def _is_guarded(target: Value, is_logarithmic: bool) -> bool:
    """Whether a constant is put in some places. A 0 there is a guard too, since it stops the gradient."""
    source = paths.origin(target)
    fills = [facts.literal(branch) for branch in source.data] if source.op is ops.WHERE else []
    return any(fill is not None and not (is_logarithmic and math.isinf(fill)) for fill in fills)


def _is_masked(distribution: Value) -> bool:
    """Whether it is a softmax of logits that the program fills with -inf."""
    softmax = paths.origin(distribution, lambda step: paths.rearranges(step) or step.op in (ops.EXP, ops.LOG))
    if softmax.op not in (ops.SOFTMAX, ops.LOG_SOFTMAX):
        return False
    steps = paths.upstream(softmax.operand, lambda x: paths.rearranges(x) or x.op in (ops.ADD, ops.MUL, ops.DIV))
    return any(x.op is ops.WHERE and -math.inf in map(facts.literal, x.data) for x in steps)


def _drop_empty_terms(divergence: Value, is_logarithmic: bool) -> None:
    """With both operands 0, a term is 0 in either form. `where` lets no gradient through to what it replaces."""
    prediction, target = divergence.operands
    nothing = -math.inf if is_logarithmic else 0.0
    if not is_logarithmic and is_tracked_logarithm(prediction, divergence):
        prediction = guarded(prediction, target, divergence)
    for index, operand in enumerate((prediction, target)):
        kept = insert(divergence, lambda p, x: torch.where(p == nothing, 0.0, x), target, operand)
        set_operand(divergence, index, kept)
