import torch

from fixed_inductor.patterns.core.numbers import estimate
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_view, origin, readers, rearranges, share_data, trail
from fixed_inductor.patterns.core.widen import widen
from fixed_inductor.patterns.kernels import Kernel, KernelDefect, narrowed_statistics

_COUNT, _FRACTION = Var("count"), Var(where=lambda value: 0 < (estimate(value) or 0) < 1)
_SUM = Op("sum", name="sum")
_SUM_OVER_COUNT = _SUM / _COUNT | _SUM * (1 / _COUNT) | _SUM * _FRACTION
_SUM_OVER_COUNT |= Op("sum", Var() / Var(where=lambda value: (estimate(value) or 0) > 1), name="sum")
_LOG_SUM_EXP = Op("log", Op("sum", Op("exp"), name="sum"))
_LOG_SUM_EXP |= _LOG_SUM_EXP + Op("amax")


class PrematureDowncast(Rule):
    """A mean is rounded to fp16 or bf16 before it is subtracted.

    The subtraction exists to find small differences, and the rounding removes them. For the bf16 row
    `[1, 1.0078125]`, the result is `[0, 0.0078125]` where `[-0.00390625, 0.00390625]` is right. liger-kernel 0.8.5
    does this in the Triton kernel of its sparsemax backward.

    ```python
    mean = grad.float().mean(-1, keepdim=True).to(grad.dtype)
    return grad - mean
    ```

    A mean, a sum over a count and a logsumexp all count, whether they are cast or computed in half precision, in a
    forward, a hand-written backward or a Triton kernel. So do fp32 values that are narrowed only to be averaged.

    **Repair.** The region stays in fp32, and is rounded once, after the subtraction. Output dtypes do not change.

    **Left alone.** A rounded mean that is also returned, stored or added back; hi/lo splits and error feedback; fake
    quantization; a cast before the next layer's norm. A cast down and straight up again, on fp32 data, is only
    reported.
    """

    name = "premature-downcast"
    advice = "keep the statistic in float32, and cast the difference"
    anchors = ("sub", "add", "mean", "sum")

    def check(self, value: Value) -> Defect | None:
        return _check_average(value) if value.op in ("mean", "sum") else _check_difference(value)

    def check_kernel(self, kernel: Kernel) -> list[KernelDefect]:
        return narrowed_statistics(kernel)


def _check_difference(difference: Value) -> Defect | None:
    if not difference.is_float:
        return None
    left, right = difference.operands
    return _check_side(difference, right, left) or _check_side(difference, left, right)


def _check_side(difference: Value, side: Value, other: Value) -> Defect | None:
    steps = _carried(side)
    region = [value for step in steps for value in _statistic(step)]
    narrowed = [value for value in (*region, *steps) if value.dtype in HALF and not is_view(value)]
    if not region or not narrowed or not _subtracts(difference) or estimate(other) is not None:
        return None
    first = min(narrowed, key=lambda value: value.node)
    is_cast = first.op == "cast" and not first.is_inserted
    if origin(other, _carries) in region or not (is_cast or any(share_data(other, value) for value in region)):
        return None  # The rounding error itself, or a mean that has nothing to do with the other operand.

    uses = [use for step in steps if step in narrowed for use in readers(step, _carries)]
    if not all(_subtracts(reader) and len({origin(x, _carries) for x in reader.operands}) > 1 for reader, _ in uses):
        return None
    region += [*steps, *(value for reader, path in uses for value in (*path, reader))]
    region += [value for step in _carried(other) if _statistic(step) for value in (*_statistic(step), *_carried(other))]

    problem = f"a statistic is rounded to {first.dtype} before it is subtracted"
    if is_cast and _is_round_trip(first) and not any(value.dtype in HALF for value in trail(other)):
        return Defect(first, problem, "a cast down and straight up again may be fake quantization", [difference])
    repair = Repair("it stays in float32 until after the subtraction", lambda: widen(region))
    return Defect(first, problem, repair, [difference])


def _check_average(average: Value) -> Defect | None:
    steps = trail(average.operand, is_view)
    narrowing = steps[0]
    if narrowing.op != "cast" or narrowing.dtype not in HALF or narrowing.operand.dtype != torch.float32:
        return None
    if narrowing.is_inserted or any(reader is not average for reader, _ in readers(narrowing, is_view)):
        return None
    region = [*steps, average]
    if average.op == "sum":
        divisions = list(readers(average, is_view))
        if len(divisions) != 1 or average not in _statistic(divisions[0][0]):
            return None
        region += [*divisions[0][1], divisions[0][0]]
    problem = f"float32 values are rounded to {narrowing.dtype} only to be averaged"
    return Defect(narrowing, problem, Repair("they are averaged first", lambda: widen(region)), [average])


def _statistic(value: Value) -> list[Value]:
    """The nodes that compute `value`, if it is a mean, a sum over a count or a logsumexp."""
    if value.op in ("mean", "logsumexp") and value.is_float:
        return [value, value.operand] if value.spelling == "getitem" else [value]
    match = _SUM_OVER_COUNT.match(value) if value.op in ("div", "mul", "sum") else None
    match = match or (_LOG_SUM_EXP.match(value) if value.op in ("log", "add") else None)
    if match is None or not match["sum"].is_float:
        return []
    terms = [term for term in match["sum"].operands if term.op == "mul" and len(term.users) == 1]
    count = trail(match["count"], _keeps_count) if "count" in match else []
    counted = count if count and (count[0].op == "sum" or not count[0].is_float) else []
    return [*match.inner, *terms, *(step for step in counted if step.is_float)]


def _carried(value: Value) -> list[Value]:
    """`value`, and the values upstream that it only rearranges, retypes or negates."""
    steps = [value]
    for step in steps:
        if _carries(step) and len(steps) < 32:
            steps += step.operands if step.op in ("stack", "cat") else [step.operand]
    return [step for step in steps if step.op != "number"]


def _carries(value: Value) -> bool:
    return rearranges(value) or value.op in ("neg", "stack", "cat")


def _keeps_count(value: Value) -> bool:
    return value.op in ("view", "cast", "clamp") or (value.op == "add" and estimate(value.operands[1]) is not None)


def _subtracts(value: Value) -> bool:
    if value.op not in ("add", "sub"):
        return False
    negations = sum(step.op == "neg" for operand in value.operands for step in trail(operand, _carries))
    return negations % 2 == (value.op == "add")


def _is_round_trip(narrowing: Value) -> bool:
    return all(user.op == "cast" and user.frames[:1] == narrowing.frames[:1] for user in narrowing.users)
