import math
from collections.abc import Callable

import torch

from fixed_inductor.patterns.core.bounds import bounds, limits, reduced_count
from fixed_inductor.patterns.core.edit import insert, repeat, replace, replay, substitute
from fixed_inductor.patterns.core.numbers import estimate, literal, scale_factor
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.statistics import looks_like_mask
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import AVERAGE_POOLS
from fixed_inductor.patterns.core.walk import is_probed, is_view, origin, readers, rearranges, same_elements, trail
from fixed_inductor.patterns.core.widen import widen

_MOVES = ("where", "stack", "cat", "tril", "triu", "pad", "maximum", "amax")
_CARRIERS = ("sum", "cumsum", "add", "sub", "neg", "abs", "addcmul", *_MOVES)
_MEANS = ("mean", *AVERAGE_POOLS)
_SATURATING = ("exp", "tanh", "sigmoid", "erf")
_MAX_STEPS = 12

Uses = list[tuple[Value, list[Value]]]


class Fp16Overflow(Rule):
    """An fp16 square, sum or matmul can overflow just before a division, root or scale would bring it back.

    fp16 ends at 65504, which is 256 squared. transformers 5.27 does this in PatchTST's scaler, whose predictions are
    all non-finite once the input's standard deviation reaches about 12.

    ```python
    variance = x.pow(2).sum(-1, keepdim=True) / count
    return x / (variance + 1e-5).sqrt()
    ```

    A variance counts as a square, and so does an fp32 square or sum that is cast to fp16 too early.

    **Repair.** The region runs in fp32. A matmul that is scaled by a constant stays in fp16, and its operands take the
    power of two in the scale first, which changes no digit.

    **Left alone.** A large value that something else reads; a result that is tested for infinity, or that saturates
    in an `exp` or a `tanh`; values known to be small, such as probabilities and masks; a mere halving; a matmul with
    a weight, which is a layer and not a statistic.
    """

    name = "fp16-overflow"
    advice = "compute it in float32, or apply the scale first"
    anchors = ("pow", "mul", "var", "mse_loss", "sum", "cumsum", "matmul", "cast")

    def check(self, value: Value) -> Defect | None:
        kind = _kind(value) if value.dtype == torch.float16 else None
        uses = list(readers(value, _carries, _MAX_STEPS)) if kind else []
        reliefs = [reader for reader, _ in uses]
        if not uses or not all(map(_relieves, reliefs)) or all(map(_saturates, reliefs)):
            return None
        if bounds(value).within(limits(torch.float16)) or _is_count(value, uses) or is_probed(value):
            return None
        if any(_shrinks(reader) and _total_scale([*steps[1:], reader]) >= 1 for reader, steps in uses):
            return None
        problem = f"a float16 {kind} can overflow before it is scaled back down"
        if kind == "matmul" and all(map(_shrinks, reliefs)):
            return Defect(value, problem, Repair("an operand is scaled first", lambda: _scale_first(uses)), reliefs)
        if kind == "matmul" and any(reader.op == "mean" for reader in reliefs):
            return None
        return Defect(value, problem, Repair("it is computed in float32", lambda: widen(_region(uses))), reliefs)


def _kind(value: Value) -> str | None:
    operands = value.operands
    if value.op == "cast" and value.operand.dtype == torch.float32:
        source = origin(value.operand, lambda step: is_view(step) or step.op in ("mean", "add"))
        return None if source.op in ("cast", "matmul") else _kind(source)
    if value.op == "matmul":
        is_layer = any(source.input and source.input.is_state for source in map(origin, operands))
        is_average = any(bounds(operand).magnitude <= 1 or origin(operand).op == "dropout" for operand in operands)
        return "matmul" if len(operands) == 2 and not is_layer and not is_average else None
    if value.op == "pow":
        exponent, is_reduced = estimate(operands[1]) or 0, all(x.op in ("sum", "mean") for x in value.users)
        return "square" if exponent == 2 else "power" if exponent > 2 and is_reduced else None
    if value.op == "mul":
        return "square" if same_elements(operands[0], operands[1]) else None
    return {"sum": "sum", "cumsum": "sum", "var": "square", "mse_loss": "square"}.get(value.op)


def _shrinks(value: Value) -> bool:
    return 0 < abs(scale_factor(value) or 0) < 0.5


def _total_scale(steps: list[Value]) -> float:
    return math.prod(abs(scale_factor(step) or 1) for step in steps)


def _is_root(value: Value) -> bool:
    """A root, an inverse or a logarithm, which is small for any large operand."""
    if value.op == "pow":
        exponent = estimate(value.operands[1])
        return exponent is not None and exponent < 1
    is_inverse = value.op == "div" and estimate(value.operand) is not None
    return is_inverse or value.op in ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10")


def _relieves(value: Value) -> bool:
    if value.op == "mul" and any(origin(x).op in ("rsqrt", "reciprocal") for x in value.operands):
        return True
    is_ratio = value.op == "div" and scale_factor(value) is None
    return is_ratio or value.op in _MEANS or _shrinks(value) or _is_root(value)


def _carries(value: Value) -> bool:
    """Whether a large operand gives a large result."""
    if value.op == "clamp":
        return estimate(value.operands[2]) == math.inf
    return rearranges(value) or value.op in _CARRIERS or (value.op in ("mul", "div") and not _relieves(value))


def _saturates(relief: Value) -> bool:
    """Whether all that overflows would have been far beyond the steep part of a `tanh` or an `exp` anyway."""
    uses = readers(relief, lambda step: _carries(step) or _shrinks(step), 6)
    largest = limits(torch.float16).high
    return _shrinks(relief) and all(x.op in _SATURATING and largest * _total_scale(steps) > 20 for x, steps in uses)


def _is_count(total: Value, uses: Uses) -> bool:
    is_divisor = all(reader.op == "div" and reader.operands[1] is steps[-1] for reader, steps in uses)
    is_short = total.op == "sum" and reduced_count(total) <= limits(torch.float16).high
    return is_divisor and is_short and looks_like_mask(total.operand)


def _region(uses: Uses) -> list[Value]:
    region = [step for reader, steps in uses for step in (*steps, *_until_small(reader))]
    # The products that a sum adds up, or that a ratio divides by, are as large as it is.
    terms = [trail(value.operands[-1]) for value in region if value.op in ("sum", "div")]
    return region + [step for steps in terms if steps[0].op == "mul" and len(steps[0].users) == 1 for step in steps]


def _until_small(relief: Value) -> list[Value]:
    """A mean of squares may still be too large, so the region goes on to the root, and to what that normalises."""
    region = [relief]
    for reader, steps in readers(relief, lambda step: _carries(step) or step.op == "mean" or _shrinks(step), 8):
        if not _is_root(relief) and (_is_root(reader) or (reader.op == "div" and reader.operands[1] is steps[-1])):
            region += [*steps, reader]
    for root in filter(_is_root, list(region)):
        for reader, steps in readers(root, lambda step: rearranges(step) or step.op in ("add", "clamp"), 4):
            if reader.op in ("mul", "div"):
                region += [*steps, reader]
    return region


def _scale_first(uses: Uses) -> None:
    product = uses[0][1][0]
    exponent = min(math.floor(math.log2(_total_scale([*steps[1:], reader]))) for reader, steps in uses)
    # Beyond 2^-6 the other operand takes a share, so that small elements do not underflow.
    shares = [exponent, 0] if exponent >= -6 else [exponent // 2, exponent - exponent // 2]
    operands = zip(product.operands, shares, strict=True)
    smaller = repeat(product, {i: insert(product, _times(2.0**e), x) for i, (x, e) in enumerate(operands) if e})

    (scale, steps), *others = uses
    is_whole_scale = scale_factor(scale) == 2.0**exponent and any(literal(x) for x in scale.operands)
    if is_whole_scale and not others and all(map(rearranges, steps[1:])):
        replace(scale, lambda x: x, replay(steps[1:], smaller))
    else:
        restored = substitute(product, insert(product, lambda x: x.float() * 2.0**-exponent, smaller))
        widen([*trail(restored), *(step for reader, steps in uses for step in (*steps[1:], reader))])


def _times(factor: float) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x * factor
