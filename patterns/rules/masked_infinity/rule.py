from functools import partial, reduce
from itertools import zip_longest

import torch
from torch import Tensor

from fixed_inductor.lowering.gates import close_gate, open_gate
from fixed_inductor.patterns import (
    CannotRepair,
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
    insert,
    ops,
    paths,
    reach,
    repeat,
    set_operand,
    stored,
    substitute,
)
from fixed_inductor.patterns.rules.masked_infinity.hazards import (
    EXPONENTIALS,
    exposure,
    hazard,
    is_gated,
    is_logarithm,
    is_root,
)
from fixed_inductor.patterns.rules.masked_infinity.kernel_form import PATTERN, judge_exponential
from fixed_inductor.patterns.rules.masked_infinity.masks import are_related, masks_of

_EXPOSED = Var("x", lambda value: exposure(value) & Failure.NON_FINITE)
_MASK = Var("mask", lambda value: value.dtype == torch.bool)
_PRODUCT = Op(ops.MUL, Var("factor", masks_of), _EXPOSED)  # The mask first, since it is quicker to rule out.
_SELECTION = (
    Op(ops.WHERE, _MASK, _EXPOSED)
    | Op(ops.WHERE, _MASK, Var(), _EXPOSED)
    | Op(ops.GATHER, _EXPOSED, _MASK)
    | Op(ops.SETITEM, _EXPOSED, Var(), _MASK)
    | Op((ops.TRIL, ops.TRIU), _EXPOSED)
)
_LIMITS = (ops.CLAMP, ops.MINIMUM, ops.MAXIMUM)


class MaskedInfinity(Rule):
    """An `exp` overflows, or a root or logarithm meets 0, in elements that a mask or a clamp then discards.

    Zero times infinity is NaN. A product with a mask so spoils the value. `where` and `clamp` give the right value,
    and spoil the gradient, which they multiply by zero. Padded tokens and clipped ratios do this to RL losses.

    ```python
    gap = reference_logps - logps
    loss = ((gap.exp() - gap - 1) * completion_mask).sum()
    ```

    **Repair.** A product is 0 where its mask is. From the singular op to the mask, a gradient that is 0 stays 0. Only
    NaNs change: an infinity that nothing discards stays, and so does its gradient.

    **Left alone.** An operand that is known to be safe, as after a shift by the maximum, a clamp, an epsilon or an
    earlier mask; log-probabilities; an operand made of weights and positions alone; a `where` or a clamp that no
    gradient passes; a product that is tested for NaN. Masked exponentials that are summed for a logarithm or a
    division are left to `log-of-exp` and `unshifted-softmax`.

    **In a Triton kernel** it finds `exp(a - b) * mask`, which becomes a selection; a running maximum that starts at
    -inf and is subtracted while a row may still be all -inf, which then shifts by 0; and `log(1 + exp(x))`, which gets
    a threshold. A `tl.where` after the `exp`, a sigmoid, and a running maximum under a causal mask or over a row that
    fits one block are left alone.
    """

    name = "masked-infinity"
    advice = "mask or clamp the operand of the exp, root or logarithm as well as its result"
    fails_when = "large"
    pattern = _PRODUCT | _SELECTION | Op(_LIMITS, _EXPOSED)
    kernel_pattern = PATTERN

    def judge(self, match: Match, facts: Facts) -> Verdict:
        discard, x = match.root, match["x"]
        masks = masks_of(match["factor"]) if "factor" in match else (match["mask"],) if "mask" in match else ()
        if discard.op in _LIMITS and not _cuts_off(discard, x):
            return None
        if not (hazards := _hidden_hazards(x, masks)):
            return LeftAlone("the mask keeps some of the elements that one singular number would reach")
        if _is_normalised(discard, x):
            return LeftAlone("the exponentials that are kept overflow just the same, in a softmax or a logsumexp")

        spoiling = _spoiling_the_value(discard, x, masks, hazards) if "factor" in match else []
        steps = _singular_steps(x) if _is_differentiated(discard) else []
        culprits = spoiling or [each for each in hazards if any(_spoils(each, step) for step in steps)]
        if not culprits:
            return LeftAlone("neither the value nor a gradient is multiplied by the discarded elements")

        def repair() -> None:
            if spoiling and _meets_a_floor(discard):
                raise CannotRepair(
                    "a kept element may overflow too, and a clamp on the sum stops only a NaN's gradient"
                )
            if spoiling:
                set_operand(discard, discard.operands.index(x), insert(discard, _zero_where_masked, x, *masks))
            for step in steps:
                _gate(step)

        first = min(culprits)
        event = "overflows" if first.op in EXPONENTIALS else "is singular"
        problem = f"where {first.op} {event} in elements that are then discarded, the "
        problem += "result is NaN" if spoiling else "gradient is NaN"
        return Defect(first, problem, Repair("those elements give 0 and a zero gradient", repair), [discard, *culprits])

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_exponential(match)


def _cuts_off(limit: Value, x: Value) -> bool:
    """Whether a clamp, a minimum or a maximum discards an infinity in `x`, or the 0 of a root."""
    if is_root(paths.origin(x)):
        floors = [] if limit.op is ops.MINIMUM else [each for each in limit.operands[:2] if each is not x]
        return any(facts.range(floor).high > 0 for floor in floors)
    return any(not facts.failure_in(limit, x, infinity) for infinity in exposure(x) & Failure.INFINITY)


def _hidden_hazards(x: Value, masks: tuple[Value, ...]) -> list[Value]:
    """The hazards behind `x` that the masks can discard whole, at every step on their way."""

    def hidden(steps: list[Value]) -> list[Value]:
        return [step for step in steps if exposure(step) and all(_can_hide(mask, step) for mask in masks)]

    return [step for step in reach(hidden([x]), lambda step: hidden(step.data)) if hazard(step)]


def _can_hide(mask: Value, singular: Value) -> bool:
    """False if the singular value is broadcast along a dimension that the mask varies in."""
    shape = paths.origin(mask, lambda step: step.has(Trait.BROADCASTS)).shape
    sizes = zip_longest(reversed(shape), reversed(singular.shape), fillvalue=1)
    return singular.numel >= mask.numel or all(own > 1 or size == 1 for size, own in sizes)


def _totals(step: Value) -> bool:
    return paths.rearranges(step) or step.op in (ops.SUM, ops.CUMSUM, ops.ADD, ops.CLAMP)


def _is_total_of(divisor: Value, terms: Value) -> bool:
    return any(x.op is ops.SUM and paths.same_elements(x.operand, terms) for x in paths.upstream(divisor, _totals))


def _is_normalised(discard: Value, x: Value) -> bool:
    """Whether masked exponentials are summed to be divided by or for a logarithm, or are a share of their total."""
    exponential = paths.origin(x, paths.rearranges)
    if discard.op not in (ops.MUL, ops.WHERE) or exponential.op not in (ops.EXP, ops.EXP2):
        return False
    for reader, steps in paths.readers(discard, _totals):
        is_divisor = reader.op is ops.DIV and reader.operands[1] is steps[-1]
        if (is_divisor or is_logarithm(reader)) and any(step.op in (ops.SUM, ops.CUMSUM) for step in steps):
            return True
        if reader.op is ops.DIV and not is_divisor and _is_total_of(reader.operands[1], exponential):
            return True
    return False


def _meets_a_floor(product: Value) -> bool:
    """Whether its sum is differentiated through a clamp that an infinity passes.

    Where one element of the sum is kept and infinite, the repair would turn a NaN there into that infinity. The clamp
    would then pass on a gradient that it stops today, to every element of the sum.
    """

    def is_linear(step: Value) -> bool:
        return paths.rearranges(step) or step.has(Trait.ADDS | Trait.AVERAGES | Trait.SCALES)

    return any(
        reader.op is ops.CLAMP
        and _is_differentiated(reader)
        and facts.failure_in(reader, steps[-1], exposure(product) & Failure.INFINITY)
        and any(step.has(Trait.REDUCES) or step.op is ops.CUMSUM for step in steps)
        for reader, steps in paths.readers(product, is_linear)
    )


def _spoiling_the_value(product: Value, x: Value, masks: tuple[Value, ...], hazards: list[Value]) -> list[Value]:
    """The hazards whose infinity arrives where the product's masks are 0."""

    def sources(step: Value) -> list[Value]:
        is_own = step is x or not step.is_inserted
        if step.op is ops.WHERE and is_own and any(are_related(step.operand, mask) for mask in masks):
            return []
        failures = ((operand, exposure(operand) & Failure.NON_FINITE) for operand in step.data)
        return [each for each, failure in failures if failure and facts.failure_in(step, each, failure)]

    if facts.is_handled(product, Failure.NAN):
        return []
    # A root is NaN only below 0. A mask that is made from the same data shows that the program expects to go there.
    arriving = (step for step in reach([x], sources) if step in hazards)
    return [each for each in arriving if not is_root(each) or any(paths.shares_data(each, mask) for mask in masks)]


def _spoils(singular: Value, step: Value) -> bool:
    """A root is finite at 0, so only its own gradient suffers."""
    return step is singular or (not is_root(singular) and paths.is_computed_from(step, singular))


@stored
def _is_differentiated(value: Value) -> bool:
    is_tracked = value.operand.requires_grad if value.op is ops.SETITEM else value.requires_grad
    return is_tracked and any(user.is_result or _is_differentiated(user) for user in value.users)


def _singular_steps(x: Value) -> list[Value]:
    """The steps up to `x` that multiply a gradient by a derivative which a hazard may have made infinite or NaN."""
    tracked = reach([x], lambda step: filter(exposure, step.data) if step.requires_grad else ())
    return sorted(step for step in tracked if step.requires_grad and _has_exposed_slope(step) and not is_gated(step))


def _has_exposed_slope(step: Value) -> bool:
    if step.op is ops.MUL:
        return any(a.requires_grad and exposure(b) for a, b in (step.operands, step.operands[::-1]))
    if step.op is ops.DIV and not step.operands[1].requires_grad:
        return bool(exposure(step.operands[1]))
    return step.op is not ops.CAST and not step.has(Trait.MOVES | Trait.PICKS | Trait.ADDS | Trait.AVERAGES)


def _zero_where_masked(x: Tensor, *masks: Tensor) -> Tensor:
    return torch.where(reduce(torch.logical_or, [mask == 0 for mask in masks]), 0.0, x)


def _gate(step: Value) -> None:
    def opened(index: int, *operands: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
        dtype = step.dtype if step.op is ops.LERP else None  # It promotes only a weight with no dimensions.
        return open_gate(operands[index].to(step.device, dtype).expand(shape))[0]

    tracked = (index for index, operand in enumerate(step.operands) if operand.requires_grad)
    gates = {index: insert(step, partial(opened, index), *step.operands) for index in tracked}
    result = repeat(step, gates)
    for gate in gates.values():
        result = insert(step, close_gate, result, repeat(gate, {}, step, index=1))
    substitute(step, result)
