"""Sums of squares under a guard. In fp16 a square is 0 below 2e-4, long before a guard such as 1e-8 should act."""

import torch

from fixed_inductor.patterns import Defect, Trait, Value, Verdict, facts, ops, paths
from fixed_inductor.patterns.rules.vanishing_epsilon.guards import guards, trails_to_poles

_FP16 = torch.finfo(torch.float16)
_SUMS = (ops.ADD, ops.SCALED_ADD, ops.ADDCMUL, ops.LERP, ops.SUM, ops.MEAN, ops.MAXIMUM, ops.CLAMP)


def small_terms(guarded: Value, pole: Value) -> list[Value]:
    """The steps from each square under a guard to the pole, and those by which its base becomes the numerator."""
    bases = _bases(guarded)

    def passes(step: Value) -> bool:
        is_linear = _accumulates(step) or step.op is ops.SUB  # Dynamo may spell a `lerp` with a difference.
        return step not in bases and (step is pole or is_linear or _base(step) is not None)

    steps = filter(passes, paths.upstream(pole, passes) if bases else ())
    return [x for x in steps if not x.is_written and any(paths.is_computed_from(x, base, passes) for base in bases)]


def judge_state(store: Value) -> Verdict:
    """A running sum of squares that is kept in fp16 between calls, and that something is divided by."""
    total = paths.origin(store.data[-1], paths.keeps_elements)
    if not total.is_float or not _bases(total):
        return None
    terms = paths.upstream(total, lambda step: _accumulates(step) and not step.has(Trait.REDUCES))
    if not any(term.op is ops.INPUT and term.storage == store.storage for term in terms):
        return None
    for guarded, steps in paths.readers(total, lambda step: _accumulates(step) and not guards(step)):
        least = _FP16.tiny if any(map(_is_root, steps)) else _FP16.tiny * _FP16.eps
        if any(abs(guard) < least for guard in guards(guarded)) and trails_to_poles(guarded):
            problem = "a running sum of squares is stored in float16, so later calls divide as if small ones were 0"
            return Defect(store, problem, "the stored state itself must be float32 or bfloat16", [guarded])
    return None


def _bases(total: Value) -> set[Value]:
    """The tensors whose squares `total` is made of."""
    terms = paths.upstream(total, lambda step: _accumulates(step) and _base(step) is None)
    return {base for term in terms if (base := _base(term)) is not None}


def _base(value: Value) -> Value | None:
    """The tensor that `value` squares."""
    if value.op is ops.ADDCMUL:
        return paths.origin(value.operands[1]) if paths.same_elements(*value.operands[1:]) else None
    powers = facts.product(value).powers if value.op in (ops.MUL, ops.POW) else {}
    return next((factor for factor, power in powers.items() if power == 2 and factor.shape), None)


def _is_root(value: Value) -> bool:
    return value.op is ops.SQRT or (value.op is ops.POW and facts.sampled_value(value.operands[1]) == 0.5)


def _accumulates(value: Value) -> bool:
    """A sum, a running mean or maximum, a root, or a product with a scalar."""
    if not value.is_float:
        return False
    if value.op is ops.MUL:
        return any(x.numel == 1 for x in value.operands)
    if value.op is ops.DIV:
        return value.operands[1].numel == 1
    return value.op in _SUMS or _is_root(value) or paths.is_transparent(value)
