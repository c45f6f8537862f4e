"""Kernels that centre each row on a mean which they have rounded first. Each `# here` is a line to be reported."""

import triton
import triton.language as tl
from triton.language import sum as total

HALF = tl.constexpr(tl.float16)


@triton.jit
def row(ptr, N: tl.constexpr):
    return ptr + tl.program_id(0) * N + tl.arange(0, N)


@triton.jit
def widened_again(x_ptr, out_ptr, n, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    mean = tl.cast(tl.sum(x) / n, out_ptr.dtype.element_ty).to(tl.float32)  # here
    tl.store(row(out_ptr, N), (x - mean).to(out_ptr.dtype.element_ty))


@triton.jit
def subtracted_in_half(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = tl.sum(x.to(tl.float32), axis=0) / N
    mean = mean.to(x.dtype)  # here
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def literal_dtype(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = (x.to(tl.float32).sum(0) * (1.0 / N)).to(dtype=tl.float16)  # here
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def constexpr_dtype(x_ptr, out_ptr, N: tl.constexpr, DTYPE: tl.constexpr = tl.float16):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - (tl.sum(x.to(tl.float32)) / N).to(DTYPE))  # here


@triton.jit
def global_dtype(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - (tl.sum(x.to(tl.float32)) / N).to(HALF))  # here


@triton.jit
def local_dtype(x_ptr, out_ptr, N: tl.constexpr):
    dtype: tl.constexpr = x_ptr.type.element_ty
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - (tl.sum(x, dtype=tl.float32) / N).to(dtype))  # here


@triton.jit
def imported_names(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    tl.store(row(out_ptr, N), x - tl.cast(total(x, 0) / N, tl.float16))  # here


@triton.jit
def two_passes(x_ptr, out_ptr, n, N: tl.constexpr):
    start = tl.program_id(0) * N
    running, count = 0.0, 0.0
    for block in range(0, N, 8):
        columns = block + tl.arange(0, 8)
        running += tl.sum(tl.load(x_ptr + start + columns, mask=columns < n, other=0.0).to(tl.float32))
        count += tl.sum((columns < n).to(tl.float32))
    for block in range(0, N, 8):
        columns = block + tl.arange(0, 8)
        x = tl.load(x_ptr + start + columns).to(tl.float32)
        result = tl.where(
            columns < n,
            x - (running / tl.maximum(count, 1.0)).to(x_ptr.dtype.element_ty).to(tl.float32),  # here
            0.0,
        )
        tl.store(out_ptr + start + columns, result)


@triton.jit
def accumulated_without_a_reduction(x_ptr, out_ptr, N: tl.constexpr):
    running = tl.zeros((), tl.float32)
    for column in tl.range(0, N):
        running = running + tl.load(x_ptr + tl.program_id(0) * N + column).to(tl.float32)
    tl.store(row(out_ptr, N), tl.load(row(x_ptr, N)) - (running / N).to(tl.float16))  # here


@triton.jit
def looped(x_ptr, out_ptr, n, offset=0):
    """Its loops run to an argument."""
    start = offset + tl.program_id(0) * n
    running = 0.0
    for block in range(tl.cdiv(n, 8)):
        columns = block * 8 + tl.arange(0, 8)
        running += tl.sum(tl.load(x_ptr + start + columns, columns < n, 0.0).to(tl.float32))
    mean = (running / n).to(x_ptr.dtype.element_ty)  # here
    for block in range(0, n, 8):
        columns = block + tl.arange(0, 8)
        tl.store(out_ptr + start + columns, tl.load(x_ptr + start + columns, columns < n) - mean, columns < n)


@triton.jit
def rounded_sum(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    rounded = tl.sum(x.to(tl.float32)).to(tl.float16)  # here
    tl.store(row(out_ptr, N), x - rounded / N)


@triton.jit
def summed_in_half(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = tl.sum(x) / N  # here
    tl.store(row(out_ptr, N), x - mean.to(x.dtype))


@triton.jit
def negated_and_added(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    shift = (-tl.sum(x.to(tl.float32)) / N).to(x.dtype)  # here
    tl.store(row(out_ptr, N), shift + x)


@triton.jit
def reversed_and_scaled(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    gap = (tl.sum(x.to(tl.float32)) / N).to(x.dtype) - x  # here
    tl.store(row(out_ptr, N), gap * -1.0)


@triton.jit
def through_views(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))[None, :]
    mean = (tl.sum(x.to(tl.float32), 1) / N).to(x.dtype)  # here
    spread = tl.broadcast_to(mean[:, None], (1, N))
    tl.store(row(out_ptr, N)[None, :], x - tl.where(x > 0, spread, 0.0))


@triton.jit
def filled_block(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - tl.full((N,), tl.sum(x.to(tl.float32)) / N, tl.float16))  # here


@triton.jit
def in_either_branch(x_ptr, out_ptr, n, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    if tl.program_id(0) > 1:
        mean = (tl.sum(x.to(tl.float32)) / n).to(x.dtype)  # here
    else:
        mean = tl.sum(x.to(tl.float32) / n).to(x.dtype)
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def declared_before_the_branches(x_ptr, out_ptr, n, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = tl.zeros((), x.dtype)
    if tl.program_id(0) > 1:
        mean = (tl.sum(x.to(tl.float32)) / n).to(x.dtype)  # here
    else:
        mean = (tl.sum(x.to(tl.float32)) / N).to(x.dtype)
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def before_an_early_return(x_ptr, out_ptr, n, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    if n > 1:
        x = x - (tl.sum(x.to(tl.float32)) / n).to(x.dtype)  # here
        tl.store(row(out_ptr, N), x.to(out_ptr.dtype.element_ty))
        return
    tl.store(row(out_ptr, N), x)


@triton.jit
def stored_in_a_branch_not_taken(x_ptr, out_ptr, stat_ptr, N: tl.constexpr, SAVE: tl.constexpr = False):
    x = tl.load(row(x_ptr, N))
    mean = (tl.sum(x.to(tl.float32)) / N).to(x.dtype)  # here
    if SAVE and N > 1:
        tl.store(stat_ptr + tl.program_id(0), mean)
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def statistic_carried_by_a_loop(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = tl.zeros((), tl.float16)
    for _ in range(2):
        mean = (tl.sum(x.to(tl.float32)) / N).to(tl.float16)  # here
    tl.store(row(out_ptr, N), x - mean)


@triton.jit
def difference_carried_by_a_loop(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    mean = (tl.sum(x.to(tl.float32)) / N).to(x.dtype)  # here
    for _ in range(1):
        x -= mean
    tl.static_assert(x.dtype == tl.float16)
    tl.store(row(out_ptr, N), x)


@triton.jit
def difference_feeds_a_dot(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.broadcast_to(tl.load(row(x_ptr, N))[None, :], (16, N))
    mean = (tl.sum(x.to(tl.float32), 1, keep_dims=True) / N).to(x.dtype)  # here
    identity = (tl.arange(0, N)[:, None] == tl.arange(0, N)[None, :]).to(tl.float32).to(x.dtype)
    tl.store(row(out_ptr, N), tl.max(tl.dot(x - mean, identity), 0))


@triton.jit
def dtype_is_read(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N)).to(tl.float32)
    mean = (tl.sum(x) / N).to(tl.float16)  # here
    tl.static_assert(mean.dtype == tl.float16)
    tl.store(row(out_ptr, N), x.to(mean.dtype) - mean)


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def custom_reduction(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - (tl.reduce(x.to(tl.float32), 0, plus) / N).to(x.dtype))  # here


@triton.jit
def moments(x, N: tl.constexpr):
    wide = x.to(tl.float32)
    return (tl.sum(wide) / N).to(x.dtype), tl.max(wide)  # here


@triton.jit
def minus(a, b):
    return a - b


@triton.jit
def centre(x, N: tl.constexpr):
    mean, _ = moments(x, N=N)
    return minus(x, mean)


@triton.jit
def in_helpers(x_ptr, out_ptr, stat_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    other, _ = moments(x + x, N)
    tl.static_assert(other.dtype == x.dtype)
    tl.store(stat_ptr + tl.program_id(0), other)
    tl.store(row(out_ptr, N), centre(x, N))


@triton.jit
def log_softmax(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    peak = tl.max(x, 0)
    logsumexp = peak + tl.log(tl.sum(tl.exp(x.to(tl.float32) - peak), 0))
    tl.store(row(out_ptr, N), x - logsumexp.to(x.dtype))  # here


@triton.jit
def weighted_in_half(x_ptr, y_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(row(x_ptr, N))
    tl.store(row(out_ptr, N), x - tl.sum(x * tl.load(row(y_ptr, N))))  # here


CENTRING = [
    widened_again,
    subtracted_in_half,
    literal_dtype,
    constexpr_dtype,
    global_dtype,
    local_dtype,
    imported_names,
    two_passes,
    accumulated_without_a_reduction,
    rounded_sum,
    summed_in_half,
    negated_and_added,
    reversed_and_scaled,
    through_views,
    filled_block,
    in_either_branch,
    declared_before_the_branches,
    before_an_early_return,
    stored_in_a_branch_not_taken,
    statistic_carried_by_a_loop,
    difference_carried_by_a_loop,
    difference_feeds_a_dot,
    dtype_is_read,
    custom_reduction,
    in_helpers,
]
