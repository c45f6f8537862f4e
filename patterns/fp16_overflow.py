import math
from collections.abc import Callable

import torch

from fixed_inductor.patterns.core.edit import insert, repeat, replace, replay
from fixed_inductor.patterns.core.numbers import bounds, estimate, limits
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_probed, is_transparent, origin, readers, rearranges, same_elements
from fixed_inductor.patterns.core.widen import widen

_CARRIES = ("sum", "cumsum", "add", "sub", "neg", "abs", "maximum", "where")


class Fp16Overflow(Rule):
    """An fp16 square, sum or matmul can overflow just before a division, root or scale would bring it back.

    fp16 ends at 65504, which is 256 squared. transformers 5.27 does this in PatchTST's scaler, whose predictions are
    all non-finite once the input's standard deviation reaches about 12.

    ```python
    variance = x.pow(2).sum(-1, keepdim=True) / count
    return x / (variance + 1e-5).sqrt()
    ```

    **Repair.** The region runs in fp32. A matmul stays in fp16, and one of its operands takes the power of two in the
    scale first, which changes no digit.

    **Left alone.** A large value that something else reads; a result that is tested for infinity; values known to be
    small, such as probabilities and masks; a matmul with a weight, which is a layer and not a statistic.
    """

    name = "fp16-overflow"
    advice = "compute it in float32, or apply the scale first"
    anchors = ("pow", "mul", "sum", "matmul")

    def check(self, value: Value) -> Defect | None:
        kind = _kind(value)
        if kind is None or bounds(value).within(limits(torch.float16)):
            return None
        uses = list(readers(value, _carries))
        if not uses or not all(_relieves(reader) for reader, _ in uses) or is_probed(value):
            return None
        reliefs = [reader for reader, _ in uses]
        problem = f"a float16 {kind} can overflow before it is scaled back down"
        if kind == "matmul" and all(_shrinks(reader) and all(map(rearranges, steps[1:])) for reader, steps in uses):
            return Defect(value, problem, Repair("an operand is scaled first", lambda: _scale_first(uses)), reliefs)
        if kind == "matmul" and any(reader.op == "mean" for reader in reliefs):
            return None
        region = [step for reader, steps in uses for step in (*steps, *_until_small(reader))]
        return Defect(value, problem, Repair("it is computed in float32", lambda: widen(region)), reliefs)


def _kind(value: Value) -> str | None:
    if value.dtype != torch.float16:
        return None
    operands = value.operands
    if value.op == "matmul":
        is_layer = any(source.input and source.input.is_state for source in map(origin, operands))
        is_average = any(bounds(operand).magnitude <= 1 for operand in operands)
        return "matmul" if len(operands) == 2 and not is_layer and not is_average else None
    if value.op == "sum":
        return "sum"
    is_square = estimate(operands[1]) == 2 if value.op == "pow" else same_elements(*operands)
    return "square" if is_square else None


def _factor(value: Value) -> float | None:
    """The constant that a multiplication or a division scales its other operand by."""
    if value.op == "mul":
        return estimate(value.operands[1]) or estimate(value.operand)
    divisor = estimate(value.operands[1]) if value.op == "div" else None
    return 1 / divisor if divisor else None


def _shrinks(value: Value) -> bool:
    return 0 < abs(_factor(value) or 0) < 1


def _is_root(value: Value) -> bool:
    if value.op == "pow":
        exponent = estimate(value.operands[1])
        return exponent is not None and exponent < 1
    return value.op in ("sqrt", "rsqrt", "reciprocal")


def _carries(value: Value) -> bool:
    """Whether a large operand gives a large result."""
    if value.op == "mul":
        is_masked = any(bounds(x).magnitude <= 1 and _factor(value) is None for x in value.operands)
        return not _shrinks(value) and not _is_inverse_product(value) and (is_masked or _factor(value) is not None)
    if value.op == "clamp":
        return estimate(value.operands[2]) == math.inf
    return rearranges(value) or value.op in _CARRIES


def _is_inverse_product(value: Value) -> bool:
    return value.op == "mul" and any(origin(x).op in ("rsqrt", "reciprocal") for x in value.operands)


def _relieves(reader: Value) -> bool:
    if reader.op == "div" and _factor(reader) is None:
        return True
    return reader.op == "mean" or _shrinks(reader) or _is_root(reader) or _is_inverse_product(reader)


def _until_small(relief: Value) -> list[Value]:
    """A mean of squares may still be too large, so the region goes on to the root, and to what that normalises."""
    region = [relief]
    for reader, steps in readers(relief, lambda step: _carries(step) or step.op == "mean" or _shrinks(step)):
        divides = reader.op == "div" and reader.operands[1] is steps[-1]
        if len(steps) < 8 and not _is_root(relief) and (_is_root(reader) or divides):
            region += [*steps, reader]
    for root in filter(_is_root, list(region)):
        for reader, steps in readers(root, is_transparent):
            if reader.op in ("mul", "div"):
                region += [*steps, reader]
    return region


def _scale_first(uses: list[tuple[Value, list[Value]]]) -> None:
    product = uses[0][1][0]
    exponent = min(math.floor(math.log2(abs(_factor(reader) or 1))) for reader, _ in uses)
    # Beyond 2^-6 the other operand takes a share, so that small elements do not underflow.
    shares = [exponent, 0] if exponent >= -6 else [exponent // 2, exponent - exponent // 2]
    operands = zip(product.operands, shares, strict=True)
    scaled = {i: insert(product, _times(2.0**share), x) for i, (x, share) in enumerate(operands) if share}
    smaller = repeat(product, scaled)
    for reader, steps in uses:
        start = replay(steps[1:], smaller)
        factor = next(x for x in reader.operands if x is not steps[-1])
        if factor.op == "number" and isinstance(factor.example, int | float) and _factor(reader) == 2.0**exponent:
            replace(reader, lambda x: x, start)
        elif reader.op == "div":
            replace(reader, lambda x, d, dtype=reader.dtype: x.to(dtype) / (d * 2.0**exponent), start, factor)
        else:
            replace(reader, lambda x, f, dtype=reader.dtype: x.to(dtype) * (f / 2.0**exponent), start, factor)


def _times(factor: float) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x * factor
