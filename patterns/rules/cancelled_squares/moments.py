"""`E[ab] - E[a] E[b]`, of which a variance is the usual case."""

import math

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    BYTES,
    FP8,
    HALF,
    Defect,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    ops,
    paths,
    replace,
    widen,
)
from fixed_inductor.patterns.rules.cancelled_squares.squares import factors

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def judge_moments(difference: Value, moment: Value, product: Value) -> Verdict:
    if not difference.is_float or not (second := _average(moment)) or not (means := factors(product)):
        return None
    reduction, firsts = second[0], [_average(mean) for mean in means]
    if not all(firsts) or not (data := factors(reduction.operand)):
        return None
    if not all(_is_same_average(first, second) for first in firsts):
        return None
    averaged = [first[0].operand for first in firsts]
    if not any(all(map(_is_same_data, averaged, order)) for order in (data, data[::-1])):
        return None

    region = [*_trail(reduction.operand), *second, *firsts[0], *firsts[1], *_trail(product), difference]
    region += [x for x in difference.operands if x.op is ops.NEG]
    narrowest = min((x.dtype for x in region if x.dtype), key=lambda dtype: dtype.itemsize)
    is_window = reduction.op not in (ops.MEAN, ops.SUM)
    if narrowest not in HALF:
        if narrowest == torch.float64 or all(map(_was_narrow, data)):
            return LeftAlone("the moments have more bits than the data")
        if is_window or all(x.op in (ops.CLAMP, ops.MAXIMUM) for x, _ in paths.readers(difference)):
            return LeftAlone("in float32, the short formula may be meant")

    kind = "variance" if paths.same_elements(*data) else "covariance"
    problem = f"a {kind} is computed as a difference of moments, which cancel in {narrowest}"
    if is_window or data[0].shape != data[1].shape:
        return Defect(difference, problem, Repair("the moments are computed in float32", lambda: widen(region)))
    if any(step.grad_scope != difference.grad_scope for step in region):
        return Defect(difference, problem, "grad mode changes between the moments and their difference")
    return Defect(difference, problem, Repair("it is taken about the mean", lambda: _centre(difference, second, data)))


def _was_narrow(data: Value) -> bool:
    steps = paths.trail(data, lambda step: paths.is_transparent(step) or step.op is ops.CAST)
    return any(step.dtype in (*HALF, *FP8, *BYTES) for step in steps)


def _trail(value: Value) -> list[Value]:
    return paths.trail(value, paths.keeps_elements)


def _average(value: Value) -> list[Value]:
    """The steps from a reduction to `value`, if that is a mean, a sum over a number or a window's average."""
    steps = _trail(value)
    source = steps[0]
    if source.op is ops.DIV and source.operands[1].is_number:
        total = _trail(source.operand)
        return [*total, *steps] if total[0].op is ops.SUM and total[0].is_float else []
    if source.op in _CONVOLUTIONS:
        return steps if len(source.operands) == 2 and not source.operands[1].requires_grad else []
    return steps if source.has(Trait.AVERAGES) and source.spelling != "getitem" else []


def _count(average: list[Value]) -> list[Value]:
    return [step.operands[1] for step in average if step.op is ops.DIV]


def _is_same_average(a: list[Value], b: list[Value]) -> bool:
    if a[0].op is not b[0].op or a[0].shape != b[0].shape:
        return False
    if a[0].op in (ops.MEAN, ops.SUM):
        is_same_count = all(map(paths.same_elements, _count(a), _count(b)))
        return is_same_count and paths.reduced_dims(a[0]) == paths.reduced_dims(b[0])
    return all(map(paths.same_elements, a[0].operands[1:], b[0].operands[1:]))


def _is_same_data(a: Value, b: Value) -> bool:
    return a.requires_grad == b.requires_grad and paths.same_elements(a, b)


def _centre(difference: Value, average: list[Value], data: tuple[Value, Value]) -> None:
    dims, keepdim = paths.reduced_dims(average[0]), bool(average[0].option("keepdim"))
    is_variance = _is_same_data(*data)
    least = torch.promote_types(difference.example.dtype, torch.float32)

    def covariance(a: Tensor, b: Tensor, count: float | None = None) -> Tensor:
        a, b = (x.to(torch.promote_types(x.dtype, least)) for x in (a, b))
        if is_variance:  # With one upcast, the gradients add up in fp32.
            about_mean, b = a.var(dims, correction=0, keepdim=keepdim), a
        else:
            about_mean = ((a - a.mean(dims, keepdim=True)) * (b - b.mean(dims, keepdim=True))).mean(dims, keepdim)
        if count is None:
            return about_mean
        share = math.prod(a.shape[dim] for dim in dims) / count  # The divisor need not be the number of terms.
        return share * (about_mean + (1 - share) * a.mean(dims, keepdim) * b.mean(dims, keepdim))

    replace(difference, covariance, *data, *_count(average))
