import math
from functools import partial, reduce

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    CannotRepair,
    Defect,
    Facts,
    Failure,
    LeftAlone,
    Match,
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
)
from fixed_inductor.patterns.rules.unshifted_softmax.terms import Term, finite

_NUMERATOR, _DIVISOR = Var("numerator"), Var("divisor")


class UnshiftedSoftmax(Rule):
    """Exponentials are divided by their sum, and no maximum was subtracted from the exponents.

    An exponent above 11 overflows fp16, and one above 88 overflows fp32 and bf16. The quotient is then NaN. A cosine
    at a temperature of 0.07 is enough in fp16.

    ```python
    weights = scores.exp() * mask
    return weights / (weights.sum(-1, keepdim=True) + 1e-8)
    ```

    The numerator may be some of the exponentials, or a sum that they weight, as in pooling. The divisor may be several
    sums, as in InfoNCE.

    **Repair.** The largest exponent that is not masked is subtracted from all, in fp32. An epsilon or a floor keeps its
    meaning.

    **Left alone.** An exponent that is bounded above, such as a negated loss, or from which a maximum was subtracted;
    one made of weights alone; a result that is tested for NaN. A quotient whose logarithm is taken is left to
    `log-of-exp`, unless it has weights that are not boolean.
    """

    name = "unshifted-softmax"
    advice = "use torch.softmax, or subtract the maximum before the exp"
    fails_when = "large"
    pattern = _NUMERATOR / _DIVISOR | _NUMERATOR * (1 / _DIVISOR)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        quotient = match.root
        if (numerator := Term.of(match["numerator"])) is None or not _is_aligned(match):
            return None
        divisor, floor = _without_floor(match["divisor"])
        parts = _addends(divisor)
        constants = [number for part in parts if (number := facts.literal(part)) is not None]
        terms = [term for part in parts if (term := Term.of(part)) and not term.has_values]
        if len(terms) + len(constants) != len(parts) or not all(0 < number < math.inf for number in constants):
            return None
        if not any(_is_share_of(numerator, term) for term in terms) or (len(parts) == 1 and not terms[0].total):
            return None
        if not (culprits := [term.exponential for term in terms if _may_overflow(term.exponential)]):
            return LeftAlone("the exponents are bounded, shifted, or made of weights alone")
        if facts.is_handled(quotient, Failure.NAN):
            return LeftAlone("the program handles the result")
        is_bare = not floor and sum(constants) in (0, 1) and not any(x.has_weights for x in (numerator, *terms))
        if is_bare and all(x.has(Trait.LOGARITHM) for x, _ in paths.readers(quotient, paths.rearranges)):
            return LeftAlone("only its logarithm is used")

        repair = partial(_divide, quotient, numerator, terms, sum(constants), floor)
        problem = f"exponentials can overflow {culprits[0].dtype} before they are divided by their sum"
        return Defect(culprits[0], problem, Repair("the largest exponent is subtracted first", repair), [quotient])


def _is_aligned(match: Match) -> bool:
    """False if an inverse is rearranged on its way to the product."""
    return all(map(paths.keeps_elements, match.steps["divisor"]))


def _without_floor(divisor: Value) -> tuple[Value, float]:
    clamp = paths.origin(divisor, paths.keeps_elements)
    if clamp.op is ops.CLAMP and facts.literal(clamp.operands[2]) == math.inf:
        floor = facts.literal(clamp.operands[1]) or 0
        return (clamp.operand, floor) if floor > 0 else (divisor, 0)
    return divisor, 0


def _addends(value: Value) -> list[Value]:
    pending, found = [value], []
    while pending:
        source = paths.origin(part := pending.pop(), paths.keeps_elements)
        if source.op is ops.ADD and source.is_float and (part is value or len(source.users) == 1):
            pending += source.operands
        else:
            found.append(part)
    return found[::-1]


def _is_share_of(numerator: Term, term: Term) -> bool:
    """Whether the two are exponentials of the same scores, or of scores that have a common input, as in InfoNCE."""
    a, b = numerator.exponential.operand, term.exponential.operand
    if paths.same_elements(paths.origin(a, paths.rearranges), paths.origin(b, paths.rearranges)):
        return True
    return bool(term.total) and not numerator.total and paths.shares_data(a, b)


def _may_overflow(exponential: Value) -> bool:
    bounds = facts.exponential_range(exponential)
    sources = (x for x in exponential.ancestors() if x.op is ops.INPUT and not x.is_number)
    return bounds is not None and bounds.high == math.inf and any(not (x.input and x.input.is_state) for x in sources)


def _divide(quotient: Value, numerator: Term, terms: list[Term], constant: float, floor: float) -> None:
    def divide(top: Tensor, exponent: Tensor, *parts: Tensor) -> Tensor:
        mantissas, exponents = parts[::2], parts[1::2]
        shift = reduce(torch.maximum, exponents)
        shift = finite(shift.clamp(min=math.log(constant + floor)) if constant or floor else shift)
        total = reduce(torch.add, (x * (own - shift).exp() for x, own in zip(mantissas, exponents, strict=True)))
        total = total + (math.log(constant) - shift).exp() if constant else total
        if floor:  # It stops the gradient of a NaN total. That may be infinite here, with the masked terms gone.
            total = total.clamp(min=(math.log(floor) - shift).exp()).clamp(max=torch.finfo(total.dtype).max)
        return top * (exponent - shift).exp() / total

    if any(step.grad_scope != quotient.grad_scope for term in (numerator, *terms) for step in term.steps):
        raise CannotRepair("grad mode changes between the exponential and the division")
    replace(quotient, divide, *(part for term in (numerator, *terms) for part in term.scaled(quotient)))
