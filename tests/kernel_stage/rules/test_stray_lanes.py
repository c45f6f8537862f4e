import torch
import triton
import triton.language as tl
from harness import cases

from fixed_inductor import scan
from kernel_stage.launching import (
    Case,
    assert_left_alone,
    assert_repaired,
    assert_reported,
    map_rows,
    noise,
    reduce_rows,
)
from kernel_stage.support import DEVICE

RULE = "stray-lanes"


@triton.jit
def variance(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    centred = row - tl.sum(row) / width
    tl.store(out + tl.program_id(0), tl.sum(centred * centred) / width)  # here


@triton.jit
def sum_of_exponentials(x, out, stride, width, BLOCK: tl.constexpr):
    is_inside = width > tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK), is_inside, 0.0)
    tl.store(out + tl.program_id(0), tl.exp(row).sum(0))  # here


@triton.jit
def summed_in_a_loop(x, out, stride, width, BLOCK: tl.constexpr):
    sums = tl.zeros((8,), tl.float32)
    for start in range(0, BLOCK, 8):
        at = start + tl.arange(0, 8)
        sums += tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0) + 1  # here
    tl.store(out + tl.program_id(0), tl.sum(sums))


@triton.jit
def unmasked_store(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=7.0)
    tl.store(out + tl.program_id(0) * BLOCK + at, row)  # here


@triton.jit
def selected_after_the_load(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at)  # here
    tl.store(out + tl.program_id(0), tl.sum(tl.where(at < width, row, 0.0)))


def into_the_left_part(kernel, x):
    whole = x.new_zeros(len(x), 16)
    kernel[(len(x),)](x, whole[:, : x.shape[1]], x.stride(0), x.shape[1], BLOCK=16)
    return whole


def tuned(*blocks):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])(variance)


def reduce_rows_tuned(kernel, x):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x, out, x.stride(0), x.shape[1])
    return out


ODD = noise(3, 11, shift=2)


@triton.jit
def summed_axis_by_axis(x, out, stride, width, BLOCK: tl.constexpr):
    rows, at = tl.arange(0, 4)[:, None], tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + rows * stride + at, mask=(rows < 3) & (at < width), other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(tl.sum(tl.exp(tile), 1), 0))  # here


@triton.jit
def log_sum_exp(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    top = tl.max(row)
    tl.store(out + tl.program_id(0), top + tl.log(tl.sum(tl.exp(row - top))))  # here


@triton.jit
def masked_before_a_transpose(x, out, stride, width, BLOCK: tl.constexpr):
    rows, at = tl.arange(0, 2), tl.arange(0, BLOCK)
    keys = tl.load(x + tl.program_id(0) * stride + at[:, None] + 0 * rows[None, :], mask=at[:, None] < width, other=0.0)
    tl.store(out + tl.program_id(0), tl.max(tl.sum(tl.exp(tl.trans(keys)), 1)))  # here


DEFECTS = {
    "axis by axis": Case(reduce_rows, summed_axis_by_axis, ODD, lambda x: x.exp().sum()),
    "far below the padding": Case(reduce_rows, log_sum_exp, noise(3, 11, shift=-200), lambda x: x.logsumexp(1)),
    "transposed": Case(reduce_rows, masked_before_a_transpose, ODD, lambda x: x.exp().sum(1)),
    "variance": Case(reduce_rows, variance, ODD, lambda x: x.var(1, correction=0), 2**-18),
    "exponentials": Case(reduce_rows, sum_of_exponentials, ODD, lambda x: x.exp().sum(1)),
    "loop": Case(reduce_rows, summed_in_a_loop, ODD, lambda x: (x + 1).sum(1)),
    "store": Case(into_the_left_part, unmasked_store, ODD, lambda x: torch.nn.functional.pad(x, (0, 5))),
}


@cases(DEFECTS)
def test_repairs(program):
    assert_repaired(RULE, program)


def test_a_load_past_the_storage_gets_the_mask_that_selects_from_it():
    (finding,) = Case(reduce_rows, selected_after_the_load, ODD).scan()
    assert finding.rule == RULE and "masks them" in finding.outcome


def test_every_configuration_is_judged():
    assert [finding.rule for finding in Case(reduce_rows_tuned, tuned(16, 32), noise(3, 16)).scan()] == [RULE]
    assert_left_alone(Case(reduce_rows_tuned, tuned(16, 16), noise(3, 16)))


@triton.jit
def unmasked_load(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK))  # here
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def maximum_over_zeros(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0), tl.max(row))  # here


@cases({kernel.__name__: Case(reduce_rows, kernel, ODD) for kernel in (unmasked_load, maximum_over_zeros)})
def test_reports(program):
    assert_reported(RULE, program)


@triton.jit
def zero_factor(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(row * (row - tl.sum(row) / width)))


@triton.jit
def corrected(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=0.0)
    mean = tl.sum(row) / width
    tl.store(out + tl.program_id(0), tl.sum((row - mean) * (row - mean)) - (BLOCK - width) * mean * mean)


@triton.jit
def softmax(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * width + at, weights / tl.sum(weights), mask=at < width)


@triton.jit
def no_other(x, out, stride, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    is_inside = tl.arange(0, BLOCK) < width
    tl.store(out + at, tl.load(x + at, mask=is_inside) + 1, mask=is_inside)


@triton.jit
def padded_row(x, stride, width, BLOCK: tl.constexpr, OTHER: tl.constexpr = 0.0):
    at = tl.arange(0, BLOCK)
    return tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=OTHER)


@triton.jit
def corrected_by_an_argument(x, out, stride, width, BLOCK: tl.constexpr, strays=5):
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(padded_row(x, stride, width, BLOCK))) - strays)


@triton.jit
def corrected_by_a_constant(x, out, stride, width: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(padded_row(x, stride, width, BLOCK))) - (BLOCK - width))


@triton.jit
def corrected_by_a_count(x, out, stride, width, BLOCK: tl.constexpr):
    strays = tl.sum(tl.where(tl.arange(0, BLOCK) < width, 0.0, 1.0))
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(padded_row(x, stride, width, BLOCK))) - strays)


@triton.jit
def corrected_by_a_ratio(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(padded_row(x, stride, width, BLOCK))) / width - (BLOCK / width - 1))


@triton.jit
def averaged_with_its_padding(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(padded_row(x, stride, width, BLOCK))) / BLOCK)


@triton.jit
def largest_magnitude(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.maximum(tl.max(row), -tl.min(row)))


@triton.jit
def span_that_holds_zero(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.maximum(tl.max(row), 0.0) - tl.minimum(tl.min(row), 0.0))


@triton.jit
def negative_scale(x, out, stride, width, BLOCK: tl.constexpr):
    row = padded_row(x, stride, width, BLOCK, float("inf"))
    tl.store(out + tl.program_id(0), tl.sum(tl.exp(row * -tl.abs(tl.load(x)))))


@triton.jit
def stored_with_its_padding(x, out, stride, width, BLOCK: tl.constexpr):
    weights = tl.exp(padded_row(x, stride, width, BLOCK))
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), weights / tl.sum(weights))


def into_whole_blocks(kernel, x):
    out = x.new_empty(len(x), 16)
    kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=16)
    return out


@triton.jit
def neighbours(x, out, stride, width, BLOCK: tl.constexpr):
    sides = padded_row(x - 1, stride, width, BLOCK) + padded_row(x + 1, stride, width, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(sides))


CORRECTED = (corrected_by_an_argument, corrected_by_a_constant, corrected_by_a_count, corrected_by_a_ratio)
HARMLESS = (averaged_with_its_padding, largest_magnitude, span_that_holds_zero, negative_scale)
INTERIOR = noise(3, 20, then=lambda x: x[:, 1:12])
LOOKALIKES = {
    **{kernel.__name__: Case(reduce_rows, kernel, ODD) for kernel in (*CORRECTED, *HARMLESS)},
    **{kernel.__name__: Case(reduce_rows, kernel, INTERIOR) for kernel in (neighbours, selected_after_the_load)},
    "stored_with_its_padding": Case(into_whole_blocks, stored_with_its_padding, ODD),
    **{kernel.__name__: Case(reduce_rows, kernel, ODD) for kernel in (zero_factor, corrected)},
    **{kernel.__name__: Case(map_rows, kernel, ODD) for kernel in (softmax, no_other)},
    **{f"{x.__name__} that fits": Case(reduce_rows, x, noise(3, 16)) for x in (variance, unmasked_load)},
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program)


def test_a_grid_that_depends_on_data():
    def launch(kernel, x):
        out = x.new_empty(x.shape)
        kernel[((x[:, 0] > 0).sum().item(),)](x, out, x.stride(0), x.shape[1], BLOCK=16)
        return out

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        findings = scan(lambda x: launch(no_other, x), *ODD(DEVICE))
    assert not findings and not findings.not_analysed, findings
