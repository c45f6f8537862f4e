"""The kernel forms of `fp16-overflow` and `narrow-accumulator`."""

from functools import partial

import torch
import triton
import triton.language as tl
from harness import cases

from kernel_stage.launching import (
    Case,
    assert_left_alone,
    assert_repaired,
    assert_reported,
    assert_unchanged,
    compiled,
    map_rows,
    noise,
    reduce_rows,
)
from kernel_stage.support import DEVICE

halves = partial(noise, dtype=torch.float16)
#: One rounding to fp16, and a little for the arithmetic in fp32.
ROUNDED = 2**-11 + 2**-18


@triton.jit
def load_row(x, stride, BLOCK: tl.constexpr):
    return tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK))


@triton.jit
def rms_norm(x, out, stride, width, BLOCK: tl.constexpr):
    row = load_row(x, stride, BLOCK)
    scale = tl.rsqrt(tl.sum(row * row) / width)  # here
    tl.store(out + tl.program_id(0) * width + tl.arange(0, BLOCK), row * scale)


@triton.jit
def square_then_widen(x, out, stride, width, BLOCK: tl.constexpr):
    row = load_row(x, stride, BLOCK)
    squares = row * row  # here
    tl.store(out + tl.program_id(0), tl.sum(squares.to(tl.float32)))


@triton.jit
def fourth_powers(x, out, stride, width, BLOCK: tl.constexpr):
    row = load_row(x, stride, BLOCK)
    squares = row * row
    tl.store(out + tl.program_id(0), tl.sum(squares * squares) / width)  # here


OVERFLOWS = {
    "rms": Case(map_rows, rms_norm, halves(2, 64, scale=99), lambda x: x / x.square().mean(1, True).sqrt(), ROUNDED),
    "widened": Case(reduce_rows, square_then_widen, halves(2, 64, scale=300), lambda x: x.square().sum(1)),
    "powers": Case(reduce_rows, fourth_powers, halves(2, 64, scale=20), lambda x: x.pow(4).mean(1)),
}


@cases(OVERFLOWS)
def test_overflows(program):
    assert_repaired("fp16-overflow", program)


@triton.jit
def total(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(load_row(x, stride, BLOCK)))  # here


@triton.jit
def running_total(x, out, stride, width, BLOCK: tl.constexpr):
    sums = tl.zeros((2,), dtype=x.dtype.element_ty)
    for start in range(0, BLOCK, 2):
        sums += tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 2))  # here
    tl.store(out + tl.program_id(0), tl.sum(sums.to(tl.float32)))


@triton.jit
def prefix_sums(x, out, stride, width, BLOCK: tl.constexpr):
    sums = tl.cumsum(load_row(x, stride, BLOCK), 0)  # here
    tl.store(out + tl.program_id(0) * width + tl.arange(0, BLOCK), sums)


@triton.jit
def add_to_slots(x, slots, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(slots + at), tl.load(x + at).to(out.dtype.element_ty))  # here


def scatter(kernel, x, slots=2, out=None):
    out = x.new_zeros(slots) if out is None else out
    kernel[(len(x) // 64,)](x, torch.arange(len(x), device=x.device) % slots, out, BLOCK=64)
    return out


def near_one(*shape):
    return halves(*shape, scale=0.01, shift=1.05)


TOTALS = {
    "sum": Case(reduce_rows, total, near_one(4, 128), lambda x: x.sum(1), 2**-17),
    "loop": Case(reduce_rows, running_total, near_one(2, 256), lambda x: x.sum(1), 2**-17),
    "cumsum": Case(map_rows, prefix_sums, near_one(8, 1024), lambda x: x.cumsum(1), ROUNDED),
    "atomics": Case(scatter, add_to_slots, near_one(1024), lambda x: x.view(-1, 2).sum(0), ROUNDED),
}
DEFECTS = OVERFLOWS | TOTALS


@cases(TOTALS)
def test_totals(program):
    assert_repaired("narrow-accumulator", program)


def test_atomics_on_a_tensor_of_the_callers_are_only_reported():
    def inputs(device):
        return (*near_one(1024)(device), *halves(2)(device))

    assert_reported("narrow-accumulator", Case(lambda kernel, x, out: scatter(kernel, x, 2, out), add_to_slots, inputs))


@triton.jit
def squared(x, out, stride, width, BLOCK: tl.constexpr):
    row = load_row(x, stride, BLOCK)
    tl.store(out + tl.program_id(0) * width + tl.arange(0, BLOCK), row * row)


@triton.jit
def rounded_like_a_reference(x, out, stride, width, BLOCK: tl.constexpr):
    row = (load_row(x, stride, BLOCK).to(tl.float32) / 3).to(tl.float16)
    tl.store(out + tl.program_id(0), tl.sum(row * row) / width)


@triton.jit
def one_lane(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.where(tl.arange(0, BLOCK) == 3, load_row(x, stride, BLOCK), 0.0)))


@triton.jit
def largest(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.max(load_row(x, stride, BLOCK)))


@triton.jit
def gram(x, out, stride, width, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * stride + tl.arange(0, BLOCK)[None, :]
    tl.store(out + tile, tl.dot(tl.load(x + tile), tl.load(x + tile)) / width)


@triton.jit
def compensated(x, out, stride, width, BLOCK: tl.constexpr):
    high, low = tl.zeros((2,), tl.float16), tl.zeros((2,), tl.float32)
    for start in range(0, BLOCK, 2):
        terms = tl.load(x + tl.program_id(0) * stride + start + tl.arange(0, 2))
        rounded = high + terms
        low += terms - (rounded - high)
        high = rounded
    tl.store(out + tl.program_id(0), tl.sum(low + high))


@triton.jit
def added_by_one_program(x, slots, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + at), mask=tl.program_id(0) == 0)


LOOKALIKES = {
    "a compensated sum": Case(reduce_rows, compensated, halves(2, 64)),
    "one program adds": Case(lambda kernel, x: scatter(kernel, x, 64), added_by_one_program, halves(4096)),
    **{x.__name__: Case(reduce_rows, x, halves(2, 64)) for x in (rounded_like_a_reference, one_lane, largest)},
    "a square that is stored": Case(map_rows, squared, halves(2, 64)),
    "a dot": Case(map_rows, gram, halves(32, 32)),
    "float32": Case(map_rows, rms_norm, noise(2, 64)),
    "few terms": Case(reduce_rows, total, halves(2, 8)),
    "few turns": Case(reduce_rows, running_total, halves(2, 16)),
    "one addition each": Case(lambda kernel, x: scatter(kernel, x, 1024), add_to_slots, halves(1024)),
    "float32 atomics": Case(scatter, add_to_slots, noise(1024)),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program)


@triton.jit
def rounded_by_a_large_addend(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), (tl.sum(load_row(x, stride, BLOCK)) + 1536.0) - 1536.0)


def test_a_widened_total_is_still_rounded_to_a_whole_number():
    case = Case(reduce_rows, rounded_by_a_large_addend, halves(4, 64))
    (x,), (backend, program) = case.inputs(DEVICE), compiled(case.program())
    assert torch.equal(program(x), x.float().sum(1).round()) and backend.findings


@triton.jit
def also_through_a_descriptor(x, slots, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(slots + at), tl.load(x + at))
    tl.make_tensor_descriptor(out, [8], [1], [8]).atomic_add([0], tl.full((8,), 1, tl.float16))


def test_a_buffer_that_is_reached_in_another_way_keeps_its_dtype():
    assert_unchanged(Case(lambda kernel, x: scatter(kernel, x, 8), also_through_a_descriptor, halves(1024)))
