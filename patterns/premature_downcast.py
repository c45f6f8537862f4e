import torch

from fixed_inductor.patterns.core.numbers import estimate, literal
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.statistics import looks_like_mask, statistic
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_view, origin, readers, rearranges, same_elements, trail
from fixed_inductor.patterns.core.widen import widen
from fixed_inductor.patterns.kernels import Kernel, KernelDefect, narrowed_statistics

_MAX_STEPS = 32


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
    quantization; a cast before the next layer's norm; a weighted term of a loss. A cast down and straight up again, on
    fp32 data, is only reported.
    """

    name = "premature-downcast"
    advice = "keep the statistic in float32, and cast the difference"
    anchors = ("sub", "add", "cast", "mean")

    def check(self, value: Value) -> Defect | None:
        return _check_average(value) if value.op in ("cast", "mean") else _check_difference(value)

    def check_kernel(self, kernel: Kernel) -> list[KernelDefect]:
        return narrowed_statistics(kernel)


def _check_difference(difference: Value) -> Defect | None:
    if not difference.is_float or (subtrahend := _subtrahend(difference)) is None:
        return None
    minuend = next((x for x in difference.operands if x is not subtrahend), subtrahend)
    return _check_side(difference, subtrahend, minuend) or _check_side(difference, minuend, subtrahend)


def _check_side(difference: Value, side: Value, other: Value) -> Defect | None:
    steps = _carried(side)
    region = [value for step in steps for value in statistic(step)]
    narrowed = [value for value in (*region, *steps) if value.dtype in HALF and not is_view(value)]
    if not region or not narrowed or estimate(other) is not None:
        return None
    first = min(narrowed, key=lambda value: value.node)
    if side is not _subtrahend(difference) and first.op != "cast" and not _is_taken_over(other, region):
        return None  # The first term of a loss, or of a variance.

    uses = [use for step in steps if step in narrowed for use in readers(step, _carries) if _is_ours(use[1], steps)]
    if not all(_subtrahend(reader) and not _is_rounding_error(reader) for reader, _ in uses):
        return None
    region += [*steps, *(value for reader, path in uses for value in (*path, reader))]
    if others := [value for step in _carried(other) for value in statistic(step)]:
        region += [*others, *_carried(other)]

    problem = f"a statistic is rounded to {first.dtype} before it is subtracted"
    if _is_round_trip(first) and not any(value.dtype in HALF for value in trail(other)):
        return Defect(first, problem, "a cast down and straight up again may be fake quantization", [difference])
    repair = Repair("it stays in float32 until after the subtraction", lambda: widen(region))
    return Defect(first, problem, repair, [difference])


def _check_average(narrowing: Value) -> Defect | None:
    if narrowing.dtype not in HALF or narrowing.operand.dtype not in (torch.float32, torch.float64):
        return None
    if narrowing.is_inserted or _is_rounding_error(narrowing.operand):
        return None
    region = [narrowing]
    if narrowing.op == "cast":
        uses = list(readers(narrowing, lambda step: step.op == "sum" or (_carries(step) and step.dtype in HALF)))
        if len(uses) != 1 or uses[0][0].op == "logsumexp" or not (average := statistic(uses[0][0])):
            return None
        region += [*uses[0][1], *average, *(x for step in uses[0][1] if step.op == "stack" for x in _carried(step))]
    problem = f"float32 values are rounded to {narrowing.dtype} only to be averaged"
    return Defect(narrowing, problem, Repair("they are averaged first", lambda: widen(region)), region)


def _carries(value: Value) -> bool:
    return bool(_cargo(value))


def _cargo(value: Value) -> list[Value]:
    """The operands that `value` only rearranges, retypes, negates or masks."""
    if rearranges(value) or value.op in ("neg", "nan_to_num"):
        return [value.operand]
    if value.op in ("stack", "cat"):
        return value.operands
    candidates = value.operands[value.op == "where" :] if value.op in ("where", "mul") else []
    data = [x for x in candidates if literal(x) not in (0, -1) and not looks_like_mask(x)]
    return data if len(data) == 1 else []


def _carried(value: Value) -> list[Value]:
    """`value`, and the values upstream whose elements it carries."""
    steps = [value]
    for step in steps:
        steps += _cargo(step) if len(steps) < _MAX_STEPS else []
    return steps


def _is_ours(path: list[Value], steps: list[Value]) -> bool:
    """False for a path that takes another part, such as the variance, out of a stack of statistics."""
    stacks = [step for step in steps if step.op in ("stack", "cat")]
    if all(any(map(statistic, _carried(part))) for stack in stacks for part in stack.operands):
        return True
    picks = [step for step in path if step.spelling in ("slice", "select", "getitem")]
    return not picks or any(same_elements(picks[0], step) for step in steps)


def _subtrahend(value: Value) -> Value | None:
    """The operand that is subtracted, if `value` is a difference in any spelling."""
    if value.op not in ("add", "sub"):
        return None
    left, right = value.operands
    is_left_negative, is_right_negative = _is_negated(left), _is_negated(right) != (value.op == "sub")
    return None if is_left_negative == is_right_negative else left if is_left_negative else right


def _is_negated(value: Value) -> bool:
    signs = [x for x in _carried(value) if x.op == "neg" or (x.op == "mul" and -1 in map(literal, x.operands))]
    return len(signs) % 2 == 1


def _is_taken_over(data: Value, region: list[Value]) -> bool:
    source = origin(data, lambda step: rearranges(step) or step.op == "amax")
    return any(origin(operand) is source for value in region for operand in value.operands)


def _is_rounding_error(value: Value) -> bool:
    """The low half of a hi/lo split."""
    sources = [_carried(operand)[-1] for operand in value.operands]
    return _subtrahend(value) is not None and same_elements(sources[0], sources[1])


def _is_round_trip(narrowing: Value) -> bool:
    is_written_out = narrowing.op == "cast" and not narrowing.is_inserted
    return is_written_out and all(x.op == "cast" and x.frames[:1] == narrowing.frames[:1] for x in narrowing.users)
