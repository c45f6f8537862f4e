"""A kernel reads as a graph does."""

import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline

from fixed_inductor.passes.adapters.kernel_launch import read
from fixed_inductor.patterns import Failure, Op, Var, facts, ops
from fixed_inductor.patterns.kernels import Kernel
from fixed_inductor.patterns.kernels.value import Constant
from fixed_inductor.patterns.listing import listing


@triton.jit
def scaled(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + lanes, mask=lanes < n, other=0.0).to(tl.float32)
    y = x / tl.max(tl.abs(x), 0)
    z = tl.log(tl.min(x))
    tl.store(out_ptr + lanes, tl.where(z > 0, y, 0.0))


@triton.jit
def carried(x_ptr):
    kept, dropped = 0.0, 0.0
    for _ in range(4):
        tl.store(x_ptr, kept)
        kept = tl.log(tl.load(x_ptr))
        dropped = dropped + tl.sqrt(tl.load(x_ptr))


def kernel_of(function):
    pointer = tl.pointer_type(tl.float16)
    arguments = {"x_ptr": pointer, "out_ptr": pointer, "n": tl.int32, "BLOCK": Constant(8)}
    return Kernel(read(function), arguments, {"n": 6}, read, (10,))


def first(kernel, op):
    return next(value for value in kernel if value.op is op)


def test_ops_types_and_shapes():
    assert_expected_inline(
        listing(kernel_of(scaled)),
        """\
%0: i32[] = program_id(axis=0, count=10)
%1: i64[] = cast(%0)
%2: i32[8] = arange(0, 8, 1)
%3: i64[] = mul(%1, n)
%4: ptr[] = add(x_ptr, %3)
%5: ptr[8] = add(%4, %2)
%6: bool[8] = lt(%2, n)
%7: f16[8] = load(%5, %6, 0.0)
%8: f32[8] = cast(%7)
%9: f32[8] = abs(%8)
%10: f32[] = amax(%9, dim=0)
%11: f32[8] = div(%8, %10)
%12: f32[] = amin(%8)
%13: f32[] = log(%12)
%14: ptr[8] = add(out_ptr, %2)
%15: bool[] = gt(%13, 0)
%16: f32[8] = where(%15, %11, 0.0)
%17: f16[8] = cast(%16)
store(%14, %17)
return None""",
    )


def test_patterns_and_analyses_serve_a_kernel():
    kernel = kernel_of(scaled)
    quotient, store = first(kernel, ops.DIV), first(kernel, ops.STORE)
    assert (Var("x") / Op(ops.AMAX, Op(ops.ABS, Var("x")))).match(quotient)
    assert facts.range(quotient) == (-1, 1) and facts.range(first(kernel, ops.MUL)) == (0, 54)
    assert first(kernel, ops.LOAD).selectors[1].op is ops.LT and store.data[0].dtype == torch.float16
    assert not facts.reaches_a_result(first(kernel, ops.LOG), Failure.NAN)
    assert facts.reaches_a_result(quotient, Failure.WRONG)


def test_a_failure_is_followed_around_a_loop():
    kernel = kernel_of(carried)
    assert facts.reaches_a_result(first(kernel, ops.LOG), Failure.NAN)
    assert not facts.reaches_a_result(first(kernel, ops.SQRT), Failure.NAN)
