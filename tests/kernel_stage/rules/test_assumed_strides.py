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
    noise,
    reduce_rows,
)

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


def test_a_square_that_is_given_one_of_its_strides():
    assert_reported(RULE, Case(reduce_rows, strided_rows, noise(8, 8, then=torch.t)))


# Correct kernels for which a copy would be wrong.


@triton.jit
def block_maxima(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.max(tl.abs(tl.load(x + at, mask=at < count, other=0.0))))


def in_memory_order(kernel, x):
    out = x.new_empty(x.numel() // 8)
    kernel[(len(out),)](x, out, x.numel(), BLOCK=8)
    return out


@triton.jit
def two_totals(x, y, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at)))
    tl.atomic_add(out + 1, tl.sum(tl.load(y + at)))


def beside_a_contiguous_tensor(kernel, x):
    out = x.new_zeros(2)
    kernel[(x.numel() // 16,)](x, x.new_ones(x.shape), out, BLOCK=16)
    return out


@triton.jit
def by_columns(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) + tl.arange(0, BLOCK) * width)))


@triton.jit
def windows(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) + tl.arange(0, BLOCK))))


IN_THEIR_OWN_ORDER = {
    "blocks of memory": Case(in_memory_order, block_maxima, TRANSPOSED),
    "unrelated tensors": Case(beside_a_contiguous_tensor, two_totals, TRANSPOSED),
    "a square by columns": Case(reduce_rows, by_columns, noise(8, 8, then=torch.t)),
    "sliding windows": Case(reduce_rows, windows, noise(15, then=lambda x: x.unfold(0, 8, 1))),
    "an expanded row": Case(reduce_rows, strided_rows, noise(8, then=lambda x: x.expand(4, 8))),
}


@cases(IN_THEIR_OWN_ORDER)
def test_a_kernel_that_knows_the_order(program):
    assert_left_alone(program)


@triton.jit
def partial_dots(x, y, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at) * tl.load(y + at)))


def dot_with(other):
    def launch(kernel, x):
        out = x.new_empty(len(x))
        kernel[(len(x),)](x, other(x), out, BLOCK=8)
        return out.sum()

    return launch


@triton.jit
def uneven_in_one_place(x, out, stride, width, BLOCK: tl.constexpr):
    start = tl.where(tl.program_id(0) == 2, 2 * stride, tl.program_id(0) * width)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + start + tl.arange(0, BLOCK))))


@triton.jit
def also_by_its_address(x, out, stride, width, BLOCK: tl.constexpr):
    again = x.to(tl.pointer_type(tl.int32)) + tl.program_id(0) * stride
    tl.store(
        out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * width + tl.arange(0, BLOCK))) + tl.load(again)
    )


@triton.jit
def strided_when_tuned(x, out, stride, width, BLOCK: tl.constexpr, DENSE: tl.constexpr):
    start = tl.program_id(0) * width if DENSE else tl.program_id(0) * stride
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + start + tl.arange(0, BLOCK))))


TUNED = triton.autotune([triton.Config({"DENSE": dense}) for dense in (True, False)], key=[])(strided_when_tuned)
NO_COPY = {
    "a square that is turned back": Case(
        lambda kernel, x: into(lambda x: x.new_empty(x.shape))(kernel, x).t(), negated, noise(8, 8, then=torch.t)
    ),
    "a partner in memory order": Case(dot_with(lambda x: x.t().flatten() * 2), partial_dots, TRANSPOSED),
    "a step between the samples": Case(reduce_rows, uneven_in_one_place, noise(400, 32, then=lambda x: x[:, :8])),
    "a pointer of another type": Case(reduce_rows, also_by_its_address, SLICED),
    "another configuration": Case(reduce_rows, TUNED, SLICED),
}


@cases(NO_COPY)
def test_no_copy_where_it_may_be_wrong(program):
    assert_unchanged(program)
