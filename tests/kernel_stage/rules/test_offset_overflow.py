import pytest
import torch
import triton
import triton.language as tl
from harness import cases

from kernel_stage.launching import Case, assert_left_alone, assert_repaired, compiled, noise, reduce_rows

RULE = "offset-overflow"


def distant_rows(device, rows=3):
    """The last row starts 2^31 bytes in. Where its offset wraps to, the allocation holds other numbers."""
    arena = torch.empty(2**32 + 16, dtype=torch.int8, device=device)
    arena[:16] = -100
    return (arena.as_strided((rows, 16), (2**30, 1), 2**31).copy_(torch.arange(rows * 16).view(rows, 16)),)


@triton.jit
def by_program(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK))  # here
    tl.store(out + tl.program_id(0), tl.sum(row.to(tl.float32)))


@triton.jit
def widened_too_late(x, out, stride, width, BLOCK: tl.constexpr):
    x += (tl.program_id(0) * stride).to(tl.int64)  # here
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def row_of(x, row, stride, BLOCK: tl.constexpr):
    return tl.load(x + (stride * row + tl.arange(0, BLOCK)))  # here


@triton.jit
def in_a_helper(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(row_of(x, tl.program_id(0), stride, BLOCK).to(tl.float32)))


@triton.jit
def by_a_counter(x, out, stride, width, BLOCK: tl.constexpr):
    start = 0
    for row in range(3):
        tl.store(out + row, tl.sum(tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32)))
        start += stride  # here


@triton.jit
def by_a_selection(x, out, stride, width, BLOCK: tl.constexpr):
    start = tl.where(tl.program_id(0) > 0, 2, 0) * stride  # here
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def by_a_loaded_index(x, rows, out, stride, BLOCK: tl.constexpr):
    start = tl.load(rows + tl.program_id(0)) * stride  # here
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32)))


def gather(kernel, x, dtype=torch.int32):
    out = x.new_empty(len(x), dtype=torch.float32)
    kernel[(len(x),)](x, torch.arange(len(x), dtype=dtype, device=x.device), out, x.stride(0), BLOCK=16)
    return out


def totals(x):
    return x.double().sum(1)


DEFECTS = {
    **{
        kernel.__name__: Case(reduce_rows, kernel, distant_rows, totals)
        for kernel in (by_program, widened_too_late, in_a_helper, by_a_counter)
    },
    "by_a_selection": Case(reduce_rows, by_a_selection, distant_rows, lambda x: totals(x)[[0, 2, 2]]),
    "by_a_loaded_index": Case(gather, by_a_loaded_index, distant_rows, totals),
}


@cases(DEFECTS)
def test_repairs(program):
    assert_repaired(RULE, program)


@triton.jit
def widened_in_time(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + row, tl.sum(tl.load(x + row * stride + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def hashed(x, out, stride, width, BLOCK: tl.constexpr):
    lanes = (tl.arange(0, BLOCK) * 1103515245 + tl.program_id(0) * stride) & 15
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + lanes).to(tl.float32)))


@triton.jit
def by_a_block_pointer(x, out, stride, width, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(x, (3, width), (stride, 1), (tl.program_id(0), 0), (1, BLOCK), (1, 0))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(block).to(tl.float32)))


@triton.jit
def from_a_loaded_column(x, columns, out, stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.load(columns + row) + tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * stride + at, at < BLOCK, 0).to(tl.float32)))


@triton.jit
def along_a_row(x, out, stride, width, BLOCK: tl.constexpr):
    row, start, total = tl.program_id(0).to(tl.int64), 0, 0.0
    while start < width:
        total += tl.sum(tl.load(x + row * stride + start + tl.arange(0, 4)).to(tl.float32))
        start += 4
    tl.store(out + row, total)


LOOKALIKES = {
    "a loaded column": Case(gather, from_a_loaded_column, distant_rows),
    "a while loop along a row": Case(reduce_rows, along_a_row, distant_rows),
    **{x.__name__: Case(reduce_rows, x, distant_rows) for x in (widened_in_time, hashed, by_a_block_pointer)},
    "small": Case(reduce_rows, by_program, noise(3, 16)),
    "just inside": Case(reduce_rows, by_program, lambda device: distant_rows(device, rows=2)),
    "int64 indices": Case(lambda kernel, x: gather(kernel, x, torch.int64), by_a_loaded_index, distant_rows),
    "a small table": Case(gather, by_a_loaded_index, noise(3, 16)),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program)


@pytest.mark.parametrize("rows", [2**27, 2**27 + 1])
def test_a_symbolic_size_is_judged_again_once_it_outgrows_int32(rows):
    backend, program = compiled(lambda x: reduce_rows(by_program, x))
    small = torch.empty(5, 16, device="meta")
    torch._dynamo.mark_dynamic(small, 0)
    program(small)
    assert not backend.findings
    program(torch.empty(rows, 16, device="meta"))
    assert [finding.rule for finding in backend.findings] == [RULE] * (rows > 2**27)


@triton.jit
def sign_extended(x, rows, out, stride, BLOCK: tl.constexpr):
    column = (tl.load(rows + tl.program_id(0)) << 16) >> 16
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + column + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def low_half_of_a_pair(x, pairs, out, stride, BLOCK: tl.constexpr):
    pair = tl.load(pairs + tl.program_id(0))
    tl.store(out + (pair >> 32), tl.sum(tl.load(x + pair.to(tl.int32) + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def hashed_to_a_byte(x, rows, out, stride, BLOCK: tl.constexpr):
    column = (tl.load(rows + tl.program_id(0)) * 40503).to(tl.uint8)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + column + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def read_as_unsigned(x, rows, out, stride, BLOCK: tl.constexpr):
    start = (tl.program_id(0) * stride).to(tl.uint32).to(tl.int64)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float32)))


@triton.jit
def pointer_that_advances(x, rows, out, stride, BLOCK: tl.constexpr):
    for row in range(3):
        tl.store(out + row, tl.sum(tl.load(x + tl.arange(0, BLOCK)).to(tl.float32)))
        x += stride


WRAPS_ON_PURPOSE = {
    **{x.__name__: Case(gather, x, distant_rows) for x in (sign_extended, hashed_to_a_byte, read_as_unsigned)},
    "a pair": Case(lambda kernel, x: gather(kernel, x, torch.int64), low_half_of_a_pair, distant_rows),
    "no offset grows": Case(gather, pointer_that_advances, distant_rows),
}


@cases(WRAPS_ON_PURPOSE)
def test_bits_that_are_dropped_on_purpose(program):
    assert_left_alone(program)
