"""Kernels that resemble the defect, and must be left as they are."""

import pytest
import torch
import triton
import triton.language as tl

from kernel_stage import defective
from kernel_stage.defective import row
from kernel_stage.support import arguments_for, centred, close_rows, output_of, reviewed

LOOKALIKES = []


def lookalike(fn):
    LOOKALIKES.append(triton.jit(fn))
    return LOOKALIKES[-1]


@triton.jit
def row_and_mean(x_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    return x, tl.sum(x) / N


@lookalike
def narrowed_only_at_the_store(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(stat_ptr + tl.program_id(0), mean.to(tl.float16))
    tl.store(row(out_ptr, N), (x - mean).to(tl.float16))


@lookalike
def also_stored(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    rounded = mean.to(tl.float16)
    tl.store(stat_ptr + tl.program_id(0), rounded)
    tl.store(row(out_ptr, N), x - rounded)


@lookalike
def rounded_again_to_be_stored(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(stat_ptr + tl.program_id(0), (tl.sum(x) / N).to(tl.float16))
    tl.store(row(out_ptr, N), x - mean.to(tl.float16))


@lookalike
def rounded_by_its_store(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(stat_ptr + tl.program_id(0), mean)
    tl.store(row(out_ptr, N), x - mean.to(tl.float16))


@lookalike
def stored_in_the_next_turn(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    previous = tl.zeros((), tl.float16)
    for turn in range(2):
        tl.store(stat_ptr + turn, previous)
        previous = mean.to(tl.float16)
        tl.store(row(out_ptr, N), x - previous)


@lookalike
def stored_on_one_path(x_ptr, out_ptr, stat_ptr, n, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    rounded = mean.to(tl.float16)
    if n > 100:
        tl.atomic_add(stat_ptr, rounded)
        return
    tl.store(row(out_ptr, N), x - rounded)


@triton.jit
def save(pointer, pair):
    tl.store(pointer, pair[0])


@lookalike
def stored_by_a_helper(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    rounded = mean.to(tl.float16)
    save(stat_ptr, (rounded, x))
    tl.store(row(out_ptr, N), x - rounded)


@lookalike
def added_back(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    rounded = mean.to(tl.float16)
    tl.store(row(out_ptr, N), (x - rounded) * 0.5 + rounded)


@lookalike
def only_added(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(row(out_ptr, N), x - (-mean).to(tl.float16))


@lookalike
def high_and_low_halves(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    high = mean.to(tl.float16)
    low = (mean - high.to(tl.float32)).to(tl.float16)
    tl.store(row(out_ptr, N), x.to(tl.float16) - high - low)


@lookalike
def corrected_by_a_second_pass(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    shifted = x - mean.to(tl.float16)
    tl.store(row(out_ptr, N), shifted - (tl.sum(shifted) / N).to(tl.float16))


@lookalike
def error_feedback(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    deviation = x - mean
    tl.store(row(out_ptr, N), deviation - deviation.to(tl.float16))


@lookalike
def fake_quantization(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    scale = mean.to(tl.float16)
    tl.store(row(out_ptr, N), x - tl.floor(x / scale) * scale)


@lookalike
def narrowed_maximum(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    weights = tl.exp(x - tl.max(x).to(tl.float16))
    tl.store(row(out_ptr, N), weights / tl.sum(weights))


@lookalike
def shift_that_softmax_cancels(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    weights = tl.exp(x - mean.to(tl.float16))
    tl.store(row(out_ptr, N), weights / tl.sum(weights))


@triton.jit
def larger(a, b):
    return tl.maximum(a, b)


@lookalike
def custom_maximum(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    tl.store(row(out_ptr, N), x - tl.reduce(x, 0, larger).to(tl.float16))


@lookalike
def running_maximum(x_ptr, out_ptr, N: tl.constexpr):
    peak = -1e30
    for block in range(0, N, 8):
        peak = tl.maximum(peak, tl.max(tl.load(x_ptr + block + tl.arange(0, 8)).to(tl.float32) + 1.0))
    tl.store(row(out_ptr, N), tl.load(row(x_ptr, N)) - peak.to(tl.float16))


@lookalike
def matrix_product(x_ptr, out_ptr, N: tl.constexpr):
    square = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    x = tl.load(x_ptr + square)
    product = tl.zeros((N, N), tl.float32)
    for _ in range(2):
        product += tl.dot(x, x)
    tl.store(out_ptr + square, x - product.to(tl.float16))


@lookalike
def rounding_mode_is_chosen(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(row(out_ptr, N), x - mean.to(tl.float16, fp_downcast_rounding="rtz"))


@lookalike
def bits_are_read(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    tl.store(row(out_ptr, N), x - mean.to(tl.float16).to(tl.bfloat16, bitcast=True))


@lookalike
def overwritten_before_the_subtraction(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    shift = mean.to(tl.float16)
    shift = mean
    tl.store(row(out_ptr, N), x - shift)


@lookalike
def rounded_in_a_branch_not_taken(x_ptr, out_ptr, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    if x_ptr.dtype.element_ty.is_bf16():
        mean = mean.to(tl.bfloat16)
    tl.store(row(out_ptr, N), x - mean)


@pytest.mark.parametrize("kernel", LOOKALIKES, ids=lambda kernel: kernel.__name__)
def test_lookalike_is_left_alone(kernel):
    launched, review = reviewed(kernel, arguments_for(kernel, close_rows(torch.float16)))
    assert launched is kernel
    assert not review.findings and not review.gaps


@pytest.mark.parametrize(
    ("kernel", "dtype", "overrides"),
    [
        (defective.widened_again, torch.float32, {}),
        (defective.subtracted_in_half, torch.float32, {}),
        (defective.summed_in_half, torch.float64, {}),
        (defective.constexpr_dtype, torch.float16, {"DTYPE": tl.float32}),
        (defective.stored_in_a_branch_not_taken, torch.float16, {"SAVE": True}),
    ],
)
def test_launch_without_the_defect(kernel, dtype, overrides):
    launched, review = reviewed(kernel, arguments_for(kernel, close_rows(dtype), **overrides))
    assert launched is kernel
    assert not review.findings and not review.gaps


@triton.jit
def mean_of_other_data(x_ptr, y_ptr, out_ptr, N: tl.constexpr):
    _, mean = row_and_mean(y_ptr, N)
    tl.store(row(out_ptr, N), tl.load(row(x_ptr, N)) - mean.to(tl.float16))


@triton.jit
def shares_a_variable_with_loaded_data(x_ptr, out_ptr, stat_ptr, n, N: tl.constexpr):
    x, mean = row_and_mean(x_ptr, N)
    shift = tl.load(stat_ptr)
    if n > 1:
        shift = mean.to(tl.float16)
    tl.store(row(out_ptr, N), x - shift)


@triton.jit
def difference_of_unknown_type(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), tl.maximum(x, x) - (tl.sum(x.to(tl.float32)) / N).to(tl.float16))


@pytest.mark.parametrize(
    ("kernel", "doubt"),
    [
        (mean_of_other_data, "other data"),
        (difference_of_unknown_type, "types"),
    ],
)
def test_doubtful_match_is_reported_and_left_alone(kernel, doubt):
    launched, review = reviewed(kernel, arguments_for(kernel, close_rows(torch.float16)))
    (finding,) = review.findings
    assert launched is kernel
    assert not finding.fixed and doubt in finding.message


def test_loaded_data_that_shares_the_variable_is_widened_with_it():
    kernel, x = shares_a_variable_with_loaded_data, close_rows(torch.float16)
    repaired, _ = reviewed(kernel, arguments_for(kernel, x))
    assert torch.equal(output_of(repaired, arguments_for(kernel, x)), centred(x))
    assert torch.equal(output_of(repaired, arguments_for(kernel, x, n=1)), x.double())
