import dataclasses
import math
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from fixed_inductor.lowering.gradients import scaled_bmm, with_gradient
from fixed_inductor.lowering.rounding import floored_difference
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
    Verdict,
    facts,
    insert,
    ops,
    paths,
    reach,
    replace,
    replay,
    substitute,
    widen,
)
from fixed_inductor.patterns.rules.fp16_overflow.attention import Attention
from fixed_inductor.patterns.rules.fp16_overflow.contraction import Contraction
from fixed_inductor.patterns.rules.fp16_overflow.fusion import fuse
from fixed_inductor.patterns.rules.fp16_overflow.kernel_form import judge_product
from fixed_inductor.patterns.rules.fp16_overflow.scores import Scores, within_range

_LARGEST = torch.finfo(torch.float16).max
_SQUARES, _SUMS = (ops.POW, ops.MUL, ops.VAR, ops.MSE_LOSS), (ops.SUM, ops.CUMSUM, ops.NORM)
_MAKES_LARGE = (*_SQUARES, *_SUMS, ops.MATMUL, ops.BADDBMM, ops.CAST)

#: Each op that brings the value back down, with the trail that leads to it.
Uses = list[tuple[Value, list[Value]]]


class Fp16Overflow(Rule):
    """An fp16 square, sum or matmul can overflow just before a division, root or scale would bring it back.

    fp16 ends at 65504, which is 256 squared. transformers 5.27 does this in PatchTST's scaler, whose predictions are
    all non-finite once the input's standard deviation reaches about 12.

    ```python
    variance = x.pow(2).sum(-1, keepdim=True) / count
    return x / (variance + 1e-5).sqrt()
    ```

    A variance counts as a square, a 1-norm as a sum, and so does an fp32 square or sum that is cast to fp16 too early.
    The division may be a product with an inverse, even inside an `einsum`, as in linear attention.

    **Repair.** Attention becomes one `scaled_dot_product_attention`, which accumulates in fp32 and never stores the
    scores; a row that -inf hides whole then gives 0. Any other matmul stays in fp16, and is scaled before it is
    rounded. So is attention whose weights have another reader. Other regions run in fp32.

    **Left alone.** A large value that something else reads; a result that is tested for infinity, or that saturates
    in an `exp` or a `tanh`; values known to be small, such as probabilities and masks; a mere halving; a matmul with
    a weight, which is a layer and not a statistic; a scaled square that is added in place, which may be an `addcmul_`;
    a value that is subtracted from an fp16 number under a root, and so is no larger.

    **In a Triton kernel** it finds an fp16 square that is then divided or widened, or any product that is widened for
    a sum, and computes it in fp32. A `tl.dot` and a factor that is cast down on purpose are left alone.
    """

    name = "fp16-overflow"
    fails_when = "large"
    advice = "compute it in float32, or apply the scale first"
    pattern = Op(_MAKES_LARGE, dtype=[torch.float16])
    kernel_pattern = Op(ops.MUL, dtype=[torch.float16])

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if inverse := _inverse_applied_last(match.root):
            return _judge_normalised_product(match.root, inverse)
        # Attention is judged at its end, once the rules for its masks have had their turn.
        if (attention := Attention.ending_in(match.root)) is None:
            verdict = _judge(match.root)
            return None if isinstance(verdict, Defect) and Attention.of(match.root) else verdict
        if not isinstance(verdict := _judge(attention.scores.steps[0]), Defect):
            return None
        fusion = Repair("the attention runs as one fused call, with its scores in float32", partial(fuse, attention))
        return dataclasses.replace(verdict, remedy=fusion)

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_product(match.root)


def _judge(value: Value) -> Verdict:
    if (kind := _kind(value)) is None:
        return None
    scores = Scores.of(value)
    temperatures = [x.step for x in scores.factors if facts.sample(_is_small, x.value)] if scores else []
    uses: Uses = []
    for reader, steps in paths.readers(value, lambda step: _carries(step) and step not in temperatures):
        if not _reduces_magnitude(reader) and reader not in temperatures:
            return LeftAlone(f"the large value itself is read, by {reader.op}")
        uses.append((reader, steps))
    reliefs = [reader for reader, _ in uses]
    if all(map(_saturates, reliefs)):
        return LeftAlone("all that overflows would saturate anyway")
    if facts.sampled_range(value).magnitude <= _LARGEST or _is_count(value, uses):
        return LeftAlone("the value is known to be small")
    if value.op is ops.MUL and all(map(_is_added_in_place, reliefs)):
        return LeftAlone("torch 2.11 traces addcmul_ like this, which computes in float32")
    if any(_shrinks(reader) and abs(_scale([*steps, reader])) >= 1 for reader, steps in uses):
        return LeftAlone("it is scaled up as much as down")
    if all(_is_root(reader) and _is_taken_from_a_narrow_number(steps) for reader, steps in uses):
        return LeftAlone("it is no larger than the float16 number that it is subtracted from, whose rounding it shares")
    if facts.is_checked(value, Failure.INFINITY):
        return LeftAlone("the program tests the result for infinity")
    if kind == "matmul" and any(reader.op is ops.MEAN for reader in reliefs):
        return LeftAlone("a mean of products is as large as they are")
    problem = f"a float16 {kind} can overflow before it is scaled back down"
    return Defect(value, problem, _repair(value, uses, scores), reliefs)


def _inverse_applied_last(product: Value) -> list[Value]:
    """The trail from an inverse to an `einsum` that applies it after it has multiplied two other operands."""
    trails = (paths.trail(x) for x in product.operands[2:]) if product.spelling == "einsum" else ()
    return next((steps for steps in trails if _is_inverse(steps[0])), [])


def _judge_normalised_product(product: Value, inverse: list[Value]) -> Verdict:
    if _is_layer(product.operands[:2]):
        return None
    if facts.is_checked(product, Failure.INFINITY):
        return LeftAlone("the program tests the result for infinity")
    problem = "a float16 matmul can overflow before it is multiplied by an inverse"
    return Defect(
        product, problem, Repair("it is computed in float32", lambda: widen([*inverse, product])), inverse[:1]
    )


def _repair(value: Value, uses: Uses, scores: Scores | None) -> Repair:
    """A matmul in fp32 would be many times as slow, and would save wider factors for backward."""
    product, early = Contraction.of(value), "it is scaled before it is rounded"
    if product is not None and not value.obstacle:
        # A scale that is applied in fp32 may give numbers too small for fp16. Only a softmax does not mind.
        keeps_small_numbers = scores is not None or not _is_scaled_in_float32(uses)
        if keeps_small_numbers and all(_is_constant_scale(x) for reader, steps in uses for x in (*steps[1:], reader)):
            return Repair(early, partial(_scale_in_accumulator, product, uses))
        if scores is not None and scores.scales_queries:
            return Repair(early, partial(_scale_queries, scores))
        if all(_has_given_scale(reader) for reader, _ in uses):
            return Repair(early, lambda: _resume(value, product.unrounded(), uses))
    return Repair("it is computed in float32", partial(_widen, value, uses))


def _widen(value: Value, uses: Uses) -> None:
    """Terms that fp16 rounds to one number may differ in fp32, which must not turn the root of 0 into a NaN."""
    for step in filter(_is_difference_under_a_root, sorted(set(_region(value, uses)))):
        replace(step, floored_difference, *step.operands)
    widen(_region(value, uses))


def _is_difference_under_a_root(step: Value) -> bool:
    if step.op is not ops.SUB or step.dtype != torch.float16 or any(x.is_number for x in step.operands):
        return False
    later = paths.readers(step, lambda x: _carries(x) and x.op not in (ops.CLAMP, ops.ABS, ops.MAXIMUM))
    return any(x.op is ops.SQRT or (x.op is ops.POW and _is_root(x)) for x, _ in later)


def _is_small(scale: Tensor) -> bool:
    return scale.is_floating_point() and bool((scale.abs() < 0.5).all())


def _kind(value: Value) -> str | None:
    operands = value.operands
    if value.op is ops.CAST and value.operand.dtype == torch.float32:
        source = paths.origin(value.operand, lambda step: paths.is_view(step) or step.op in (ops.MEAN, ops.ADD))
        return None if source.op is ops.CAST or source.has(Trait.CONTRACTS) else _kind(source)
    if value.op in (ops.MATMUL, ops.BADDBMM):
        operands = operands[1:] if value.op is ops.BADDBMM else operands
        return None if len(operands) > 2 or _is_layer(operands) else "matmul"
    if value.op is ops.POW:
        exponent = facts.sampled_value(operands[1]) or 0
        is_reduced = all(user.op in (ops.SUM, ops.MEAN) for user in value.users)
        return "square" if exponent == 2 else "power" if exponent > 2 and is_reduced else None
    if value.op is ops.MUL:
        return "square" if paths.same_elements(operands[0], operands[1]) else None
    if value.op in _SUMS:
        return "sum" if value.op is not ops.NORM or value.option("p") == 1 else None
    return "square" if value.op in (ops.VAR, ops.MSE_LOSS) else None


def _is_layer(factors: list[Value]) -> bool:
    has_state = any(x.input and x.input.is_state for x in map(paths.origin, factors))
    return has_state or any(map(_holds_weights, factors))


def _holds_weights(operand: Value) -> bool:
    """A product with probabilities is an average."""
    source = paths.origin(operand, lambda step: paths.is_transparent(step) and step.op is not ops.DROPOUT)
    return source.op is ops.DROPOUT or facts.sampled_range(operand).magnitude <= 1


def _shrinks(value: Value) -> bool:
    return 0 < abs(facts.sampled_scale(value) or 0) < 0.5


def _scale(steps: list[Value]) -> float:
    """What a trail does to the value that it starts from."""
    return math.prod(facts.sampled_scale(step) or 1 for step in steps[1:])


def _is_root(value: Value) -> bool:
    """A root, an inverse or a logarithm, which is small for any large operand."""
    if value.op is ops.POW:
        return (exponent := facts.sampled_value(value.operands[1])) is not None and exponent < 1
    return value.has(Trait.REDUCES_MAGNITUDE) or (
        value.op is ops.DIV and facts.sampled_value(value.operand) is not None
    )


def _is_inverse(value: Value) -> bool:
    """Of a tensor, or of its root."""
    if value.op is ops.POW:
        return (facts.sampled_value(value.operands[1]) or 0) < 0
    is_quotient = value.op is ops.DIV and facts.literal(value.operand) == 1 and facts.sampled_value(value) is None
    return is_quotient or value.op in (ops.RSQRT, ops.RECIPROCAL)


def _reduces_magnitude(value: Value) -> bool:
    if value.op is ops.MUL and any(_is_inverse(paths.origin(x)) for x in value.operands):
        return True
    is_ratio = value.op is ops.DIV and facts.sampled_scale(value) is None
    return is_ratio or value.has(Trait.AVERAGES) or _shrinks(value) or _is_root(value)


def _carries(value: Value) -> bool:
    """Whether a large operand gives a large result."""
    if value.op is ops.CLAMP:
        return facts.sampled_value(value.operands[2]) == math.inf
    if value.has(Trait.SCALES):
        return not value.has(Trait.MAKES_WHOLE) and not _reduces_magnitude(value)
    is_linear = paths.is_transparent(value) or value.has(Trait.MOVES | Trait.ADDS)
    return (is_linear and value.is_float) or value.op in (ops.ABS, ops.MAXIMUM, ops.AMAX)


def _saturates(relief: Value) -> bool:
    """Whether all that overflows would have been far beyond the steep part of a `tanh` or an `exp` anyway."""
    return _shrinks(relief) and all(
        (reader.has(Trait.SATURATES) or reader.op is ops.EXP) and _LARGEST * abs(_scale([relief, *steps])) > 20
        for reader, steps in paths.readers(relief, lambda step: _carries(step) or _shrinks(step))
    )


def _is_taken_from_a_narrow_number(steps: list[Value]) -> bool:
    """Whether a trail goes through `n - value`, with `n` in fp16, and then keeps its sign."""
    for index, (value, step) in enumerate(pairwise(steps), 1):
        if step.op is ops.SUB and step.operands[1] is value and paths.origin(step.operand).dtype == torch.float16:
            return all(paths.rearranges(x) or x.op in (ops.ADD, ops.CLAMP) for x in steps[index + 1 :])
    return False


def _is_added_in_place(scaled: Value) -> bool:
    totals = scaled.users if scaled.op is ops.MUL else []
    return len(totals) == 1 and totals[0].computes is ops.ADD and _is_stored(totals[0])


def _is_stored(total: Value) -> bool:
    """An ATen graph may return what is written to an input."""
    is_aten = isinstance(total.target, torch._ops.OpOverload)
    return total.op is not total.computes or any(x.op == "copy_" or (is_aten and x.is_result) for x in total.users)


def _is_count(total: Value, uses: Uses) -> bool:
    is_divisor = all(reader.op is ops.DIV and reader.operands[1] is steps[-1] for reader, steps in uses)
    is_short = total.op is ops.SUM and facts.reduced_count(total) <= _LARGEST
    return is_divisor and is_short and facts.looks_like_mask(total.operand)


def _carriers(value: Value) -> list[Value]:
    return list(reach([value], lambda step: filter(_carries, step.users)))


def _region(value: Value, uses: Uses) -> list[Value]:
    region = [*_carriers(value), *(step for reader, _ in uses for step in _until_small(reader))]
    # The terms of a sum or of a ratio are as large as it is.
    terms = [
        paths.trail(x, paths.rearranges) for step in region if step.op in (ops.SUM, ops.DIV) for x in step.operands
    ]
    large = [
        steps for steps in terms if steps[0].op is ops.EXP or (steps[0].op is ops.MUL and len(steps[0].users) == 1)
    ]
    # So is the gradient of an inverse that it is multiplied by.
    factors = (paths.trail(x) for reader, _ in uses if reader.op is ops.MUL for x in reader.operands)
    large += [steps for steps in factors if _is_inverse(steps[0]) and steps[0].requires_grad]
    return region + [step for steps in large for step in steps]


def _until_small(relief: Value) -> list[Value]:
    """A mean of squares may still be too large, so the region goes on to the root, and to what that normalises."""
    region = [relief]
    if not _is_root(relief):
        for reader, steps in paths.readers(relief, lambda x: _carries(x) or x.op is ops.MEAN or _shrinks(x)):
            if _is_root(reader) or (reader.op is ops.DIV and reader.operands[1] is steps[-1]):
                region += [*steps, reader]
    for root in filter(_is_root, list(region)):
        for reader, steps in paths.readers(root, lambda x: paths.rearranges(x) or x.op in (ops.ADD, ops.CLAMP)):
            region += [*steps, reader] if reader.op in (ops.MUL, ops.DIV) else []
    return region


def _is_constant_scale(step: Value) -> bool:
    """Whether a step after a matmul scales it by the same in every call, if at all."""
    if step.has(Trait.SCALES):
        has_literal = any(facts.literal(operand) is not None for operand in step.operands)
        return step.op in (ops.MUL, ops.DIV) and facts.sampled_scale(step) is not None and has_literal
    return _carries(step) and not step.has(Trait.REDUCES)


def _is_scaled_in_float32(uses: Uses) -> bool:
    return any(reader.dtype != torch.float16 for reader, _ in uses)


def _has_given_scale(relief: Value) -> bool:
    """As opposed to a statistic, which may be so large that the gradient needs fp32 too."""
    return relief.has(Trait.SCALES) and any(x.is_number or paths.origin(x).input for x in relief.operands)


def _scale_in_accumulator(product: Contraction, uses: Uses) -> None:
    scale = max((_scale([*steps, reader]) for reader, steps in uses), key=abs)
    (reader, steps), *others = uses
    scaled = product.scaled(scale)
    if _is_scaled_in_float32(uses):  # Its gradient may fit fp16 only once it is scaled.
        wide = insert(product.value, lambda x, y: with_gradient(x.float() / scale, y), scaled, product.unrounded())
        _resume(product.value, wide, uses)
    elif not others and all(map(paths.rearranges, steps[1:])):
        replace(reader, lambda x: x, replay(steps[1:], scaled))
    else:
        _resume(product.value, insert(product.value, lambda x: x.float() / scale, scaled), uses)


def _scale_queries(scores: Scores) -> None:
    """A softmax does not mind the digits that a small query may lose. Gradients do, so theirs stay as they were."""
    product, last = scores.product, scores.factors[-1].step
    later = _scale(scores.steps[scores.steps.index(last) :])

    def multiply(q: Tensor, k: Tensor, scale: float) -> Tensor:
        a, b = (k, q) if scores.is_swapped else (q, k)
        return product.multiply(a, b, partial(scaled_bmm, scale=scale))

    def scaled(q: Tensor, k: Tensor, *factors: Tensor) -> Tensor:
        operands = within_range(q, scores.scaled_queries(q.detach(), *factors), k.detach())
        result = multiply(*operands, scores.scale / later)
        rest = scores.rest_of_the_scale(*(x.detach() if isinstance(x, Tensor) else x for x in factors))
        as_written = (multiply(q, k, 1.0) * (rest * (scores.scale / later))).to(result.dtype)
        return with_gradient(result, result + as_written) if last.requires_grad else result

    replace(last, scaled, *scores.queries_and_keys, *(factor.value for factor in scores.factors))


def _resume(product: Value, wide: Value, uses: Uses) -> None:
    """Goes on from the product in fp32, until it is scaled down."""
    later = [*_carriers(product)[1:], *(reader for reader, _ in uses)]
    widen([*paths.trail(substitute(product, wide)), *later])
