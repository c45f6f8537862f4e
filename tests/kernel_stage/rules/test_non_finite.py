"""The kernel forms of `zero-amax-scale` and `masked-infinity`."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from harness import cases

from kernel_stage.launching import (
    Case,
    assert_left_alone,
    assert_repaired,
    compiled,
    filled,
    map_rows,
    noise,
    reduce_rows,
)
from kernel_stage.support import DEVICE


@triton.jit
def lanes_of(pointer, stride, BLOCK: tl.constexpr):
    return pointer + tl.program_id(0) * stride + tl.arange(0, BLOCK)


@triton.jit
def divided(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    scale = tl.max(tl.abs(row)) / 448.0
    tl.store(lanes_of(out, width, BLOCK), row / scale)  # here


@triton.jit
def multiplied(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    inverse = 448.0 / tl.max(row.abs(), axis=0)  # here
    tl.store(lanes_of(out, width, BLOCK), inverse * row)


def quantized(x):
    return (448 * x / x.abs().amax(1, True)).nan_to_num()


ZERO_SCALES = {x.__name__: Case(map_rows, x, noise(3, 16, then=filled(1, 0)), quantized) for x in (divided, multiplied)}


@cases(ZERO_SCALES)
def test_zero_scales(program):
    assert_repaired("zero-amax-scale", program)


@triton.jit
def decays(x, out, stride, width, BLOCK: tl.constexpr):
    row, at = tl.load(lanes_of(x, stride, BLOCK)), tl.arange(0, BLOCK)
    weights = tl.exp(row[:, None] - row[None, :]) * (at[:, None] >= at[None, :])  # here
    tl.store(lanes_of(out, width, BLOCK), tl.sum(weights, 1))


@triton.jit
def decays_in_place(x, out, stride, width, BLOCK: tl.constexpr):
    row, at = tl.load(lanes_of(x, stride, BLOCK)), tl.arange(0, BLOCK)
    causal = (at[:, None] >= at[None, :]).to(tl.float32)
    weights = tl.exp(row[:, None] - row[None, :])
    weights *= causal  # here
    tl.store(lanes_of(out, width, BLOCK), tl.sum(weights, 1))


@triton.jit
def online_logsumexp(x, out, stride, width, BLOCK: tl.constexpr):
    top, mass = -float("inf"), 0.0
    for start in range(0, BLOCK, 4):
        block = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 4))
        new = tl.maximum(tl.max(block), top)
        mass *= tl.exp(top - new)  # here
        mass += tl.sum(tl.exp(block - new))
        top = new
    tl.store(out + tl.program_id(0), tl.log(mass) + top)


@triton.jit
def block_by_block(x, out, stride, width, BLOCK: tl.constexpr):
    top, mass = -float("inf"), 0.0
    for start in range(0, BLOCK, 4):
        block = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 4))
        own = tl.max(block)
        new, part = tl.maximum(top, own), tl.sum(tl.exp(block - own))
        mass = mass * tl.exp(top - new) + part * tl.exp(own - new)  # here
        top = new
    tl.store(out + tl.program_id(0), tl.log(mass) + top)


@triton.jit
def in_base_two(x, out, stride, width, BLOCK: tl.constexpr):
    LOG2E: tl.constexpr = 1.4426950408889634
    top, mass = -float("inf"), 0.0
    for start in range(0, BLOCK, 4):
        block = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 4))
        new = tl.maximum(top, tl.max(block))
        mass = mass * tl.exp2((top - new) * LOG2E) + tl.sum(tl.exp2(block * LOG2E - new * LOG2E))  # here
        top = new
    tl.store(out + tl.program_id(0), tl.log(mass) + top)


@triton.jit
def carried_as_a_logarithm(x, out, stride, width, BLOCK: tl.constexpr):
    total = -float("inf")
    for start in range(0, BLOCK, 4):
        block = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 4))
        top = tl.maximum(total, tl.max(block))
        total = top + tl.log(tl.exp(total - top) + tl.sum(tl.exp(block - top)))  # here
    tl.store(out + tl.program_id(0), total)


@triton.jit
def normalised_on_each_turn(x, out, stride, width, BLOCK: tl.constexpr):
    top, mass, mean = -float("inf"), 0.0, 0.0
    for start in range(0, BLOCK, 4):
        at = start + tl.arange(0, 4)
        block = tl.load(x + tl.program_id(0) * stride + at)
        new = tl.maximum(top, tl.max(block))
        kept, weights = mass * tl.exp(top - new), tl.exp(block - new)  # here
        top, mass = new, kept + tl.sum(weights)
        mean = (mean * kept + tl.sum(weights * at)) / mass
    tl.store(out + tl.program_id(0), mean)


@triton.jit
def windowed(x, out, stride, width, BLOCK: tl.constexpr, WINDOW: tl.constexpr):
    rows = tl.arange(0, BLOCK)
    top, mass = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, BLOCK, 4):
        at = start + tl.arange(0, 4)
        is_seen = (at[None, :] <= rows[:, None]) & (at[None, :] > rows[:, None] - WINDOW)
        scores = tl.where(is_seen, tl.sin(tl.load(x + tl.program_id(0) * stride + at))[None, :], float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        mass = mass * tl.exp(top - new) + tl.sum(tl.exp(scores - new[:, None]), 1)  # here
        top = new
    tl.store(lanes_of(out, width, BLOCK), top + tl.log(mass))


@triton.jit
def last_four(x, out, stride, width, BLOCK: tl.constexpr):
    windowed(x, out, stride, width, BLOCK, 4)


@triton.jit
def causal(x, out, stride, width, BLOCK: tl.constexpr):
    windowed(x, out, stride, width, BLOCK, BLOCK)


@triton.jit
def softplus(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.log(tl.exp(row) + 1.0))  # here


def falling(device):
    return (-12.0 * torch.arange(16.0, device=device).expand(2, 16).contiguous(),)


def decayed(x):
    return (x[:, :, None] - x[:, None]).exp().tril().sum(2)


def in_a_window(x):
    return (x.sin().exp()[:, None] * x.new_ones(16, 16).tril().triu(-3)).sum(2).log()


LATE_START = noise(2, 16, then=filled((1, slice(9)), -math.inf))
INFINITIES = {
    **{kernel.__name__: Case(map_rows, kernel, falling, decayed) for kernel in (decays, decays_in_place)},
    **{
        kernel.__name__: Case(reduce_rows, kernel, LATE_START, lambda x: x.logsumexp(1))
        for kernel in (online_logsumexp, block_by_block, in_base_two, carried_as_a_logarithm)
    },
    "normalised": Case(
        reduce_rows, normalised_on_each_turn, LATE_START, lambda x: x.softmax(1) @ torch.arange(16).to(x)
    ),
    "window": Case(map_rows, last_four, noise(2, 16), in_a_window, 2**-18),
    "softplus": Case(map_rows, softplus, noise(2, 16, scale=99), lambda x: F.softplus(x, threshold=99)),
}
DEFECTS = ZERO_SCALES | INFINITIES


@cases(INFINITIES)
def test_infinities(program):
    assert_repaired("masked-infinity", program)


@triton.jit
def floored(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), row / tl.maximum(tl.max(tl.abs(row)), 1e-12))


@triton.jit
def tested_first(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    scale = tl.max(tl.abs(row))
    if scale > 0:
        row = row / scale
    tl.store(lanes_of(out, width, BLOCK), row)


@triton.jit
def only_compared(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.where(row / tl.max(tl.abs(row)) > 0.25, 1.0, 0.0))


@triton.jit
def selected(x, out, stride, width, BLOCK: tl.constexpr):
    row, at = tl.load(lanes_of(x, stride, BLOCK)), tl.arange(0, BLOCK)
    weights = tl.where(at[:, None] >= at[None, :], tl.exp(row[:, None] - row[None, :]), 0.0)
    tl.store(lanes_of(out, width, BLOCK), tl.sum(weights, 1))


@triton.jit
def shifted(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.exp(row - tl.max(row)) * (tl.arange(0, BLOCK) % 2 == 0))


@triton.jit
def sigmoid(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(lanes_of(out, width, BLOCK), 1 / (1 + tl.exp(-tl.load(lanes_of(x, stride, BLOCK)))))


@triton.jit
def with_a_threshold(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.where(row < 20, tl.log(1 + tl.exp(row)), row))


@triton.jit
def folded(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.maximum(row, 0) + tl.log(1 + tl.exp(-tl.abs(row))))


@triton.jit
def folded_by_a_test(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.maximum(row, 0) + tl.log(1 + tl.exp(tl.where(row > 0, -row, row))))


@triton.jit
def gaussian(x, out, stride, width, BLOCK: tl.constexpr):
    gap = tl.load(lanes_of(x, stride, BLOCK)) - tl.load(x)
    tl.store(lanes_of(out, width, BLOCK), tl.exp(-0.5 * gap * gap) * (tl.arange(0, BLOCK) != 3))


@triton.jit
def normalised(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    top = tl.max(row)
    shift = top + tl.log(tl.sum(tl.exp(row - top)))
    tl.store(lanes_of(out, width, BLOCK), tl.exp(row - shift) * (tl.arange(0, BLOCK) != 3))


@triton.jit
def dropped_out(x, out, stride, width, BLOCK: tl.constexpr):
    weights = tl.exp(tl.load(lanes_of(x, stride, BLOCK)) - tl.load(x))
    tl.store(lanes_of(out, width, BLOCK), weights * (tl.rand(1, tl.arange(0, BLOCK)) > 0.1))


LOOKALIKES = {
    kernel.__name__: Case(map_rows, kernel, noise(2, 16))
    for kernel in (
        *(floored, tested_first, only_compared),
        *(selected, shifted, gaussian, normalised, dropped_out, causal),
        *(sigmoid, with_a_threshold, folded, folded_by_a_test),
    )
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program)


@triton.jit
def one_turn(x, out, stride, width: tl.constexpr, BLOCK: tl.constexpr):
    top, mass = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        block = tl.load(x + tl.program_id(0) * stride + at, mask=at < width, other=-float("inf"))
        new = tl.maximum(top, tl.max(block))
        mass = mass * tl.exp(top - new) + tl.sum(tl.exp(block - new))  # here
        top = new
    tl.store(out + tl.program_id(0), tl.log(mass) + top - tl.load(x))


@triton.jit
def exponent_is_masked_too(x, out, stride, width, BLOCK: tl.constexpr):
    row, at = tl.load(lanes_of(x, stride, BLOCK)), tl.arange(0, BLOCK)
    causal = at[:, None] >= at[None, :]
    tl.store(lanes_of(out, width, BLOCK), tl.sum(tl.exp((row[:, None] - row[None, :]) * causal) * causal, 1))


@triton.jit
def clamped_by_an_argument(x, out, stride, width, BLOCK: tl.constexpr, limit=20.0):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.log(1 + tl.exp(tl.minimum(row, limit))))


@triton.jit
def folded_and_scaled(x, out, stride, width, BLOCK: tl.constexpr, beta=2.0):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.maximum(row, 0) + tl.log(1 + tl.exp(-beta * tl.abs(row))) / beta)


@triton.jit
def stored_below_a_threshold(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), tl.log(1 + tl.exp(row)), mask=row < 20)
    tl.store(lanes_of(out, width, BLOCK), row, mask=row >= 20)


@triton.jit
def mish(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), row * (2 * tl.sigmoid(2 * tl.log(1 + tl.exp(row))) - 1))


@triton.jit
def stored_unless_zero(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    scale = tl.max(tl.abs(row))
    tl.store(lanes_of(out, width, BLOCK), row / scale, mask=scale > 0)


@triton.jit
def returns_early(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    scale = tl.max(tl.abs(row))
    if scale == 0:
        return
    tl.store(lanes_of(out, width, BLOCK), row / scale)


@triton.jit
def adds_its_own_test(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(lanes_of(x, stride, BLOCK))
    scale = tl.max(tl.abs(row))
    tl.store(lanes_of(out, width, BLOCK), row / (scale + (scale == 0)))


@triton.jit
def floored_by_an_argument(x, out, stride, width, BLOCK: tl.constexpr, floor=1e-8):
    row = tl.load(lanes_of(x, stride, BLOCK))
    tl.store(lanes_of(out, width, BLOCK), row / tl.maximum(tl.max(tl.abs(row)), floor))


GUARDED = (
    *(exponent_is_masked_too, clamped_by_an_argument, folded_and_scaled, stored_below_a_threshold, mish),
    *(stored_unless_zero, returns_early, adds_its_own_test, floored_by_an_argument),
)


@cases({kernel.__name__: Case(map_rows, kernel, noise(2, 16)) for kernel in GUARDED})
def test_other_guards(program):
    assert_left_alone(program)


def test_a_running_maximum_needs_a_second_block():
    def in_blocks_of_four(kernel, x):
        out = x.new_empty(len(x))
        kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=4)
        return out

    assert_left_alone(Case(reduce_rows, one_turn, noise(2, 11)))
    assert_repaired(
        "masked-infinity", Case(in_blocks_of_four, one_turn, LATE_START, lambda x: x.logsumexp(1) - x[0, 0])
    )


@triton.jit
def divides_by_a_weight(x, out, stride, width, BLOCK: tl.constexpr):
    top, mass, gates = -float("inf"), 0.0, 0.0
    for start in range(0, BLOCK, 4):
        block = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 4))
        new = tl.maximum(top, tl.max(block))
        weights = tl.exp(block - new)
        mass = mass * tl.exp(top - new) + tl.sum(weights)
        top, gates = new, gates + tl.sum(1 / (1 + 1 / weights))
    tl.store(out + tl.program_id(0), gates + mass)


def test_only_a_running_total_divides_as_one():
    case = Case(reduce_rows, divides_by_a_weight, noise(2, 16, scale=999))
    (x,), (backend, program) = case.inputs(DEVICE), compiled(case.program())
    torch.testing.assert_close(program(x), case.program()(x))
    assert backend.findings
