import torch
import triton
import triton.language as tl
from harness import cases

from kernel_stage.launching import Case, assert_left_alone, assert_repaired, assert_reported, noise, reduce_rows

RULE = "assumed-strides"
TRANSPOSED, SLICED = noise(8, 4, then=torch.t), noise(4, 32, then=lambda x: x[:, :8])


@triton.jit
def dense_rows(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * width + tl.arange(0, BLOCK))  # here
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def strided_rows(x, out, stride, width, BLOCK: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK))  # here
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def negated(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at))  # here


def into(allocate):
    def launch(kernel, x):
        out = allocate(x)
        kernel[(x.numel() // 16,)](x, out, BLOCK=16)
        return out

    return launch


DEFECTS = {
    "transposed": Case(reduce_rows, dense_rows, TRANSPOSED, lambda x: x.sum(1)),
    "sliced": Case(reduce_rows, dense_rows, SLICED, lambda x: x.sum(1)),
    "expanded": Case(reduce_rows, dense_rows, noise(4, 8, then=lambda x: x[:1].expand(4, 8)), lambda x: x.sum(1)),
    "another order": Case(into(lambda x: x.new_empty(x.shape)), negated, TRANSPOSED, torch.neg),
}


@cases(DEFECTS)
def test_repairs(program):
    assert_repaired(RULE, program)


def test_a_stride_that_would_not_fit_a_copy_is_only_reported():
    assert_reported(RULE, Case(reduce_rows, strided_rows, TRANSPOSED))


@triton.jit
def diagonal(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.arange(0, BLOCK) * (stride + width))))


@triton.jit
def grand_total(x, out, stride, width, BLOCK: tl.constexpr):
    tl.atomic_add(out, tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def unravelled(x, out, heads, batch_stride, head_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = at // (2 * BLOCK)
    tl.store(out + at, tl.load(x + row // heads * batch_stride + row % heads * head_stride + at % (2 * BLOCK)))


def copy_heads(kernel, x):
    out = x.new_empty(x.shape)
    kernel[(x.numel() // 16,)](x, out, x.shape[1], x.stride(0), x.stride(1), BLOCK=16)
    return out


LOOKALIKES = {
    "an unravelled index": Case(copy_heads, unravelled, noise(3, 2, 32, then=lambda x: x.transpose(0, 1))),
    "a diagonal": Case(reduce_rows, diagonal, noise(8, 8, then=torch.t)),
    "one total": Case(reduce_rows, grand_total, TRANSPOSED),
    "memory order, in blocks as long as a row": Case(
        into(lambda x: x.new_empty(x.shape[::-1])), negated, noise(16, 4, then=torch.t)
    ),
    "contiguous": Case(reduce_rows, dense_rows, noise(4, 8)),
    "the stride is passed": Case(reduce_rows, strided_rows, SLICED),
    "one permutation": Case(into(torch.empty_like), negated, TRANSPOSED),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program)
