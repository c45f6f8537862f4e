"""`E[ab] - E[a] E[b]`, of which a variance is the usual case."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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


class _Average(NamedTuple):
    data: Value
    #: From the first reduction of the data to the result.
    steps: list[Value]

    @property
    def convolutions(self) -> list[Value]:
        return [step for step in self.steps if step.op in _CONVOLUTIONS]


def judge_moments(difference: Value, moment: Value, product: Value) -> Verdict:
    if not difference.is_float or not (second := _average(moment)) or not (means := factors(product)):
        return None
    reduction = second.steps[0]
    firsts = [first for mean in means if (first := _average(mean, len(second.convolutions)))]
    if len(firsts) < len(means) or not (data := factors(second.data)):
        return None
    if not all(_is_same_average(first, second) for first in firsts):
        return None
    averaged = [first.data for first in firsts]
    if not any(all(map(_is_same_data, averaged, order)) for order in (data, data[::-1])):
        return None

    region = [*_trail(second.data), *second.steps, *firsts[0].steps, *firsts[1].steps, *_trail(product), difference]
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
    joint = _joint_variances(means, averaged)
    if is_window or joint or data[0].shape != data[1].shape:
        region += joint
        region += [x for each in (second, *firsts) for step in each.convolutions for x in _making_of(step.operands[1])]
        region += [reduction.operand] if reduction.operand.op is ops.CAT else []
        return Defect(difference, problem, Repair("the moments are computed in float32", lambda: widen(region)))
    if any(step.grad_scope != difference.grad_scope for step in region):
        return Defect(difference, problem, "grad mode changes between the moments and their difference")
    repair = Repair("it is taken about the mean", lambda: _centre(difference, second.steps, data))
    return Defect(difference, problem, repair)


def _joint_variances(means: Sequence[Value], data: Sequence[Value]) -> list[Value]:
    """The steps of each `E[a² + b²] - E[a]² - E[b]²`. In SSIM, its rounding makes up for that of the covariance."""

    def is_term(step: Value) -> bool:
        return paths.keeps_elements(step) or step.op in (ops.POW, ops.MUL, ops.ADD)

    def is_step(step: Value) -> bool:
        return step not in data and (is_term(step) or step.op is ops.SUB or _average(step) is not None)

    differences = {reader for mean in means for reader, _ in paths.readers(mean, is_term) if reader.op is ops.SUB}
    regions = (list(filter(is_step, paths.upstream(each, is_step))) for each in sorted(differences))
    return [step for region in regions if any(map(_averages_a_sum, region)) for step in region]


def _averages_a_sum(step: Value) -> bool:
    average = _average(step)
    terms = paths.origin(average.data, paths.keeps_elements) if average else None
    return terms is not None and terms.op is ops.ADD and all(map(factors, terms.operands))


def _was_narrow(data: Value) -> bool:
    steps = paths.trail(data, lambda step: paths.is_transparent(step) or step.op is ops.CAST)
    return any(step.dtype in (*HALF, *FP8, *BYTES) for step in steps)


def _trail(value: Value) -> list[Value]:
    return paths.trail(value, paths.keeps_elements)


def _average(value: Value, passes: float = math.inf) -> _Average | None:
    """A mean, a sum over a number or a window's average. A separable window takes several `passes`."""
    steps = _trail(value)
    source = steps[0]
    if source.op is ops.DIV and source.operands[1].is_number:
        total = _trail(source.operand)
        return _Average(total[0].operand, [*total, *steps]) if total[0].op is ops.SUM and total[0].is_float else None
    if passes > 1 and _is_window(source) and _is_window(source.operand):
        earlier = _average(source.operand, passes - 1)
        return earlier and _Average(earlier.data, [*earlier.steps, *steps])
    if _is_window(source) or (source.has(Trait.AVERAGES) and source.spelling != "getitem"):
        return _Average(source.operand, steps)
    return _part_of_a_batch(steps)


def _is_window(value: Value) -> bool:
    return value.op in _CONVOLUTIONS and len(value.operands) == 2 and not value.operands[1].requires_grad


def _part_of_a_batch(steps: list[Value]) -> _Average | None:
    """One of several tensors that are concatenated, convolved in one call and taken apart again."""
    part = steps[0]
    whole, *views = paths.trail(part, paths.is_view)
    window, *roundings = _trail(whole)
    if not _is_window(window) or window.operand.op is not ops.CAT or not part.shape or not part.numel:
        return None
    batch = window.operand.operands
    is_even = all(x.shape == (part.shape[0], *window.operand.shape[1:]) for x in batch)
    index, rest = divmod(part.offset - whole.offset, part.shape[0] * whole.strides[0])
    is_aligned = part.shape[1:] == whole.shape[1:] and part.storage == whole.storage and not rest
    return _Average(batch[index], [window, *roundings, *views, *steps[1:]]) if is_even and is_aligned else None


def _making_of(weights: Value) -> list[Value]:
    """The half-precision steps that compute a window. Once rounded, its weights no longer add up to 1."""

    def is_step(value: Value) -> bool:
        return value.dtype in HALF and value.numel <= weights.numel

    return list(filter(is_step, paths.upstream(weights, is_step)))


def _count(average: list[Value]) -> list[Value]:
    return [step.operands[1] for step in average if step.op is ops.DIV]


def _is_same_average(first: _Average, second: _Average) -> bool:
    a, b = first.steps[0], second.steps[0]
    if a.op is not b.op or a.shape != b.shape or len(first.convolutions) != len(second.convolutions):
        return False
    if a.op in (ops.MEAN, ops.SUM):
        is_same_count = all(map(paths.same_elements, _count(first.steps), _count(second.steps)))
        return is_same_count and paths.reduced_dims(a) == paths.reduced_dims(b)
    windows = zip(first.convolutions or [a], second.convolutions or [b], strict=True)
    return all(all(map(paths.same_elements, x.operands[1:], y.operands[1:])) for x, y in windows)


def _is_same_data(a: Value, b: Value) -> bool:
    return paths.same_elements(a, b, with_gradients=True)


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
