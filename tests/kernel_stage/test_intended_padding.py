"""Correct kernels whose padding is harmless, or is meant to count. `stray-lanes` must change none of them."""

import torch
import triton
import triton.language as tl
from harness import cases

from kernel_stage.launching import (
    Case,
    assert_left_alone,
    assert_repaired,
    assert_unchanged,
    compiled,
    noise,
    reduce_rows,
)
from kernel_stage.rules.test_stray_lanes import ODD, RULE, into_the_left_part, padded_row, reduce_rows_tuned
from kernel_stage.support import DEVICE

# The code around the launch takes the padding away.


@triton.jit
def exponentials(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row)))  # here


@triton.jit
def mean_squared_gap(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    gap = row - tl.sum(row) / width
    tl.store(out + tl.program_id(0), tl.sum(gap * gap) / width)  # here


@triton.jit
def added_atomically(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    tl.atomic_add(out + tl.program_id(0), tl.sum(tl.exp(row)))  # here


@triton.jit
def less(totals, count):
    tl.store(totals + tl.program_id(0), tl.load(totals + tl.program_id(0)) - count)


def then(step):
    return lambda kernel, x: step(reduce_rows(kernel, x), x)


def in_place(totals, x):
    totals[:2] -= 5
    return totals


def by_a_second_kernel(totals, x):
    less[(len(x),)](totals, 5)
    return totals


class Totals(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return reduce_rows(exponentials, x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient[:, None].expand(3, 11)


def starting_from(start):
    def launch(kernel, x):
        out = x.new_zeros(len(x)) if start is None else x.new_full((len(x),), start)
        kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=16)
        return out

    return launch


CORRECTED_OUTSIDE = {
    "a count": Case(then(lambda totals, x: totals - (16 - x.shape[1])), exponentials, ODD),
    "a negative count": Case(then(lambda totals, x: totals + (x.shape[1] - 16)), exponentials, ODD),
    "after a sum": Case(then(lambda totals, x: totals.double().sum() / x.numel() - 5 / 11), exponentials, ODD),
    "in place": Case(then(in_place), exponentials, ODD),
    "a second kernel": Case(then(by_a_second_kernel), exponentials, ODD),
    "the mean": Case(then(lambda var, x: var - x.mean(1) ** 2 * 5 / 11), mean_squared_gap, ODD),
    "addcmul": Case(then(lambda var, x: var.addcmul(x.mean(1), x.mean(1), value=-5 / 11)), mean_squared_gap, ODD),
    "outside a function": Case(lambda _, x: Totals.apply(x) - 5, None, noise(3, 11, then=torch.Tensor.requires_grad_)),
    "a start below zero": Case(starting_from(-5.0), added_atomically, ODD),
}


@cases(CORRECTED_OUTSIDE)
def test_a_sum_that_the_graph_corrects(program):
    assert_unchanged(program)


def normalised(x):
    return (x.var(1, correction=0) + 1e-5).rsqrt()


NOT_CORRECTED = {
    "an epsilon": Case(then(lambda var, x: (var + 1e-5).rsqrt()), mean_squared_gap, ODD, normalised),
    "a logarithm": Case(then(lambda s, x: s.log() - x[:, 0]), exponentials, ODD, lambda x: x.logsumexp(1) - x[:, 0]),
    "a start at zero": Case(starting_from(None), added_atomically, ODD, lambda x: x.exp().sum(1)),
}


@cases(NOT_CORRECTED)
def test_what_is_no_correction(program):
    assert_repaired(RULE, program)


# The kernel takes it away, or counts it on purpose.


@triton.jit
def row_and_mask(x, stride, width, BLOCK: tl.constexpr, OTHER: tl.constexpr = 0.0):
    """A repair needs a name for the mask."""
    inside = tl.arange(0, BLOCK) < width
    return tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK), mask=inside, other=OTHER), inside


@triton.jit
def padded_total(x, stride, width, BLOCK: tl.constexpr):
    row, _ = row_and_mask(x, stride, width, BLOCK)
    return tl.sum(tl.exp(row))


@triton.jit
def less_a_float(x, out, stride, width, BLOCK: tl.constexpr, strays=5.0):
    tl.store(out + tl.program_id(0), padded_total(x, stride, width, BLOCK) - strays)


@triton.jit
def plus_a_float(x, out, stride, width, BLOCK: tl.constexpr, correction=-5.0):
    tl.store(out + tl.program_id(0), padded_total(x, stride, width, BLOCK) + correction)


@triton.jit
def less_a_folded_constant(x, out, stride, width: tl.constexpr, BLOCK: tl.constexpr):
    row, _ = row_and_mask(x, stride, width, BLOCK)
    total = tl.sum(row + 1.5)
    tl.store(out + tl.program_id(0), total - 1.5 * (BLOCK - width))


@triton.jit
def less_a_loaded_number(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), padded_total(x, stride, width, BLOCK) - tl.load(out))


@triton.jit
def starts_below_zero(x, out, stride, width, BLOCK: tl.constexpr):
    total = (width - BLOCK) * 1.0
    for start in range(0, BLOCK, 4):
        at = start + tl.arange(0, 4)
        total += tl.sum(tl.exp(tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)))
    tl.store(out + tl.program_id(0), total)


@triton.jit
def corrected_after_two_sums(x, out, stride, width, BLOCK: tl.constexpr):
    rows, at = tl.arange(0, 2)[:, None], tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + rows * stride + at, mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(tl.sum(tl.exp(tile), 1)) - 2 * (BLOCK - width))


@triton.jit
def corrected_under_a_test(x, out, stride, width, BLOCK: tl.constexpr):
    total = padded_total(x, stride, width, BLOCK)
    if width < BLOCK:
        total = tl.fma(BLOCK - width + 0.0, -1.0, total)
    tl.store(out + tl.program_id(0), total)


@triton.jit
def corrected_by_a_second_atomic(x, out, stride, width, BLOCK: tl.constexpr):
    tl.atomic_add(out + tl.program_id(0), padded_total(x, stride, width, BLOCK))
    tl.atomic_add(out + tl.program_id(0), width - BLOCK + 0.0)


@triton.jit
def two_sums_that_cancel(x, out, stride, width, BLOCK: tl.constexpr):
    row, _ = row_and_mask(x, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row)) - tl.sum(tl.exp(-row)))


@triton.jit
def variance_of_a_padded_frame(x, out, stride, width, BLOCK: tl.constexpr):
    row, _ = row_and_mask(x, stride, width, BLOCK)
    gap = row - tl.sum(row) / BLOCK
    tl.store(out + tl.program_id(0), tl.sum(gap * gap) / (BLOCK - 1))


@triton.jit
def averaged_over_a_given_frame(x, out, stride, width, BLOCK: tl.constexpr, frame=16):
    tl.store(out + tl.program_id(0), padded_total(x, stride, width, BLOCK) / frame)


@triton.jit
def missing_weights_are_one(x, out, stride, width, BLOCK: tl.constexpr):
    row, _ = row_and_mask(x, stride, width, BLOCK, 1.0)
    tl.store(out + tl.program_id(0), tl.sum(row))


ON_PURPOSE = (
    *(less_a_float, plus_a_float, less_a_folded_constant, less_a_loaded_number, starts_below_zero),
    *(corrected_after_two_sums, corrected_under_a_test, two_sums_that_cancel),
    *(variance_of_a_padded_frame, averaged_over_a_given_frame, missing_weights_are_one),
)


@cases(
    {kernel.__name__: Case(reduce_rows, kernel, ODD) for kernel in ON_PURPOSE}
    | {"a second atomic": Case(starting_from(None), corrected_by_a_second_atomic, ODD)}
)
def test_padding_that_the_kernel_allows_for(program):
    assert_unchanged(program)


# It is neutral when it gets there.


@triton.jit
def rounded_by_a_cast(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum((padded_row(x, stride, width, BLOCK) * 8 + 0.5).to(tl.int32)))


@triton.jit
def rounded_down(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.floor(padded_row(x, stride, width, BLOCK) + 0.75)))


@triton.jit
def divided_towards_zero(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum((padded_row(x, stride, width, BLOCK).to(tl.int32) - 1) // 8))


@triton.jit
def scaled_sentinel(x, out, stride, width, BLOCK: tl.constexpr):
    scores = padded_row(x, stride, width, BLOCK, -1e4) * 0.088
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(scores - tl.max(scores))))


@triton.jit
def logarithm_of_ones(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.log(padded_row(x, stride, width, BLOCK, 1.0))))


@triton.jit
def guarded_entropy(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.where(row > 0, row * tl.log(row), 0.0)))


@triton.jit
def entropy_with_an_epsilon(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(row * tl.log(row + 1e-9)))


@triton.jit
def floored_scores(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK, float("-inf"))
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row) * tl.maximum(row, -1e30)))


@triton.jit
def largest_of_products(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK, float("-inf"))
    tl.store(out + tl.program_id(0), tl.max(tl.exp(row) * row + tl.load(x)))


@triton.jit
def unsigned_bound(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK) - 1
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, mask=at.to(tl.uint32) < width, other=0.0)))


NEUTRAL = (
    *(rounded_by_a_cast, rounded_down, divided_towards_zero, scaled_sentinel, logarithm_of_ones),
    *(guarded_entropy, entropy_with_an_epsilon, floored_scores, largest_of_products, unsigned_bound),
)


@cases({kernel.__name__: Case(reduce_rows, kernel, ODD) for kernel in NEUTRAL})
def test_neutral_padding(program):
    assert_left_alone(program)


@triton.jit
def weighted_scores(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=float("-inf"))
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row - tl.max(row)) * row) - 1)  # here


def test_zero_times_infinite_padding_is_not_neutral():
    assert_repaired(
        RULE, Case(reduce_rows, weighted_scores, ODD, lambda x: ((x - x.amax(1, True)).exp() * x).sum(1) - 1)
    )


# A store fills the padding of a view, or needs lanes that a mask would hide.


@triton.jit
def clears_the_padding(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0) * BLOCK + at, row)


@triton.jit
def selects_the_padding(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width)
    tl.store(out + tl.program_id(0) * BLOCK + at, tl.where(at < width, row, float("-inf")))


@triton.jit
def skips_a_row(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=(at < width) & (tl.program_id(0) != 2), other=7.0)
    tl.store(out + tl.program_id(0) * BLOCK + at, row)


@cases(
    {
        kernel.__name__: Case(into_the_left_part, kernel, noise(40, 11))
        for kernel in (clears_the_padding, selects_the_padding, skips_a_row)
    }
)
def test_a_store_keeps_its_lanes(program):
    assert_unchanged(program)


# A variable is missing under another configuration.


@triton.jit
def masks_only_wide_blocks(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    if BLOCK > 16:
        inside = at < width
        row = tl.load(x + tl.program_id(0) * stride + at, mask=inside, other=0.0)
    else:
        row = tl.load(x + tl.program_id(0) * stride + at)
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row)))


def test_a_mask_that_another_configuration_lacks():
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 16)], key=[])(masks_only_wide_blocks)
    backend, program = compiled(lambda x: reduce_rows_tuned(kernel, x))
    (x,) = noise(3, 16)(DEVICE)
    torch.testing.assert_close(program(x), x.exp().sum(1))
    assert [finding.fixed for finding in backend.findings] == [True]
