"""Rows of a bitsandbytes 4-bit table, gathered and dequantized at once.

The table is one flat run of 4-bit codes, two a byte with the first in the high nibble. Each `blocksize` codes share a
scale, wherever rows begin and end. An element is `levels[code] * scale`, taken in float32 and rounded once.
"""

import math
import struct
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.library import custom_op, triton_op, wrap_triton

from fixed_inductor.lowering.ids import check_ids, load_ids

_LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * (level / 12) for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}  # fmt: skip

# The kernel takes bit patterns, because Triton turns the constant -0.0 into 0.0.
_NF4_BITS = tl.constexpr(struct.unpack("16i", struct.pack("16f", *_LEVELS["nf4"])))
_FP4_BITS = tl.constexpr(struct.unpack("16i", struct.pack("16f", *_LEVELS["fp4"])))
_SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).smallest_normal)


class NestedStatistics(NamedTuple):
    """How 8-bit scales decode: scale `i` is `code[byte i] * absmax[i // blocksize] + offset`, rounded at each step."""

    absmax: Tensor
    code: Tensor
    offset: Tensor
    blocksize: int


def embedding_4bit(
    ids: Tensor,
    packed: Tensor,
    absmax: Tensor,
    *,
    width: int,
    blocksize: int,
    quant_type: str,
    dtype: torch.dtype,
    rows: int | None = None,
    nested: NestedStatistics | None = None,
) -> Tensor:
    """`F.embedding(ids, dequantize_4bit(table))`, bit for bit, touching only the rows that `ids` name.

    `packed` holds the table's bytes and `absmax` its scales, each in any shape. With `nested`, the scales are bytes
    too. `rows` defaults to as many as `packed` can hold, which is wrong only for an odd number of rows of width 1. The
    result has no gradient.
    """
    check_ids(ids, packed=packed, absmax=absmax)
    if quant_type not in _LEVELS:
        raise ValueError(f"quant_type must be 'nf4' or 'fp4', got {quant_type!r}")
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {dtype}")
    if packed.dtype != torch.uint8:
        raise TypeError(f"packed must be uint8, got {packed.dtype}; use `.view(torch.uint8)`")
    if width <= 0 or blocksize <= 0:
        raise ValueError(f"width and blocksize must be positive, got {width} and {blocksize}")
    rows = 2 * packed.numel() // width if rows is None else rows
    size, blocks = (rows * width + 1) // 2, (rows * width + blocksize - 1) // blocksize
    if packed.numel() != size or absmax.numel() != blocks:
        raise ValueError(
            f"{rows} rows of width {width} in blocks of {blocksize} take {size} bytes and {blocks} scales, "
            f"got {packed.numel()} and {absmax.numel()}"
        )
    lookup = _fused if ids.is_cuda else _unfused
    table = (packed.contiguous().view(-1), _flat(absmax), rows, width, blocksize, quant_type, dtype)
    if nested is None:
        if not absmax.is_floating_point():
            raise TypeError(f"absmax must be floating point, got {absmax.dtype}; nested statistics need `nested=`")
        return lookup(ids, *table)
    _check_nested(ids, absmax, nested)
    return lookup(ids, *table, _flat(nested.absmax), _flat(nested.code), _flat(nested.offset), nested.blocksize)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1)


def _check_nested(ids: Tensor, absmax: Tensor, nested: NestedStatistics) -> None:
    if absmax.dtype != torch.uint8:
        raise TypeError(f"with nested statistics absmax must be uint8, got {absmax.dtype}")
    if nested.blocksize <= 0:
        raise ValueError(f"nested.blocksize must be positive, got {nested.blocksize}")
    blocks = (absmax.numel() + nested.blocksize - 1) // nested.blocksize
    parts = {"absmax": (nested.absmax, blocks), "code": (nested.code, 256), "offset": (nested.offset, 1)}
    for name, (part, size) in parts.items():
        check_ids(ids, **{f"nested.{name}": part})
        if part.dtype != torch.float32 or part.numel() != size:
            raise ValueError(f"nested.{name} must be {size} of torch.float32, got {part.numel()} of {part.dtype}")


@triton.jit
def flush(values: tl.tensor) -> tl.tensor:
    """bitsandbytes' CUDA kernels flush float32 subnormals to zero."""
    return tl.where(tl.abs(values) < _SMALLEST_NORMAL, values * 0.0, values)


@triton.jit
def dequantize(codes: tl.tensor, scale: tl.tensor, FP4: tl.constexpr, FLUSH: tl.constexpr) -> tl.tensor:
    """`levels[codes] * scale`, with the levels held on chip."""
    BITS: tl.constexpr = _FP4_BITS if FP4 else _NF4_BITS
    levels = tl.zeros((16,), tl.int32)
    for code in tl.static_range(16):
        levels = tl.where(tl.arange(0, 16) == code, BITS[code], levels)
    picked = tl.gather(levels.to(tl.float32, bitcast=True), tl.ravel(codes).to(tl.int32), 0)
    values = tl.reshape(picked, codes.shape) * scale.to(tl.float32)
    if FLUSH:
        values = flush(values)
    return values


@triton.jit(debug=True)
def embedding_4bit_kernel(
    out: tl.tensor,
    ids: tl.tensor,
    packed: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    ids_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    NESTED_BLOCKSIZE: tl.constexpr,
    FP4: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    """Works in runs of `RUN` elements, which lie in one row and one block and so share an id and a scale."""
    run = tl.program_id(0).to(tl.int64) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    token = run // (WIDTH // RUN)
    row, found = load_ids(ids + token * ids_stride, token < count, rows)
    source = row * (WIDTH // RUN) + run % (WIDTH // RUN)

    block = source // (BLOCKSIZE // RUN)
    scale = tl.load(absmax + block, found)
    if NESTED_BLOCKSIZE > 0:
        level = tl.load(nested_code + scale.to(tl.int32), found)
        # The flush also keeps the product and the sum from being contracted into one rounding.
        scale = flush(level * tl.load(nested_absmax + block // NESTED_BLOCKSIZE, found)) + tl.load(nested_offset)
    if RUN == 1:
        pair = tl.load(packed + source // 2, found)
        codes = tl.where(source % 2 == 0, pair >> 4, pair & 15)
    else:
        pair = tl.load(packed + source * (RUN // 2) + tl.arange(0, RUN // 2)[None, :], found)
        codes = tl.interleave(pair >> 4, pair & 15)
    # Rounding to float16 flushes anyway.
    values = dequantize(codes, scale, FP4, FLUSH=out.dtype.element_ty != tl.float16)
    tl.store(out + run * RUN + tl.arange(0, RUN)[None, :], values, token < count)


@triton_op("fixed_inductor::embedding_4bit", mutates_args=())
def _fused(
    ids: Tensor,
    packed: Tensor,
    absmax: Tensor,
    rows: int,
    width: int,
    blocksize: int,
    quant_type: str,
    dtype: torch.dtype,
    nested_absmax: Tensor | None = None,
    nested_code: Tensor | None = None,
    nested_offset: Tensor | None = None,
    nested_blocksize: int = 0,
) -> Tensor:
    width, blocksize = int(width), int(blocksize)
    out = packed.new_empty((*ids.shape, width), dtype=dtype)
    flat = ids.flatten()
    run = math.gcd(width, blocksize, 16 // dtype.itemsize)  # at best, one 16-byte store
    block_runs = 512  # measured on an H100, where time is flat from 256 to 2048
    tiles = (ids.numel() * (width // run) + block_runs - 1) // block_runs
    with torch.cuda.device_of(ids):
        wrap_triton(embedding_4bit_kernel)[(tiles,)](
            out, flat, packed, absmax, nested_absmax, nested_code, nested_offset, ids.numel(), rows, flat.stride(0),
            WIDTH=width, BLOCKSIZE=blocksize, NESTED_BLOCKSIZE=int(nested_blocksize),
            FP4=quant_type == "fp4", RUN=run, BLOCK_RUNS=block_runs,
        )  # fmt: skip
    return out


# Opaque on purpose: Inductor would fuse the final rounding away, and let negative ids wrap around.
@custom_op("fixed_inductor::embedding_4bit_unfused", mutates_args=())
def _unfused(
    ids: Tensor,
    packed: Tensor,
    absmax: Tensor,
    rows: int,
    width: int,
    blocksize: int,
    quant_type: str,
    dtype: torch.dtype,
    nested_absmax: Tensor | None = None,
    nested_code: Tensor | None = None,
    nested_offset: Tensor | None = None,
    nested_blocksize: int = 0,
) -> Tensor:
    F.embedding(ids, absmax.new_zeros(1, 1).expand(rows, 1))  # for its range check
    run = math.gcd(width, blocksize)
    start = ids.long().reshape(-1, 1) * width + torch.arange(0, width, run, device=ids.device)
    if run % 2:
        element = start.unsqueeze(-1) + torch.arange(run, device=ids.device)
        pairs = packed[element // 2]
        codes = torch.where(element % 2 == 0, pairs >> 4, pairs & 15)
    else:
        pairs = F.embedding(start // run, packed.view(-1, run // 2))
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(-2)

    levels = torch.tensor(_LEVELS[quant_type], dtype=torch.float32, device=ids.device)
    if not _keeps_negative_zero(width, blocksize):
        levels += 0.0  # -0.0 + 0.0 is 0.0
    block = start // blocksize
    scales = absmax[block]
    if nested_absmax is not None and nested_code is not None and nested_offset is not None:
        scales = nested_code[scales.int()] * nested_absmax[block // nested_blocksize] + nested_offset
    values = levels[codes.int()] * scales.float().unsqueeze(-1)
    return values.to(dtype).view(*ids.shape, width)


@_unfused.register_fake
def _(
    ids: Tensor,
    packed: Tensor,
    absmax: Tensor,
    rows: int,
    width: int,
    blocksize: int,
    quant_type: str,
    dtype: torch.dtype,
    *nested: object,
) -> Tensor:
    return packed.new_empty((*ids.shape, width), dtype=dtype)


def _keeps_negative_zero(width: int, blocksize: int) -> bool:
    """Whether bitsandbytes takes its scalar CPU path. Its AVX-512 and Python paths decode FP4's -0.0 as 0.0."""
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    python = width % 2 != 0 or (avx512 and blocksize >= 2048)
    vectorized = avx512 and width % 16 == 0 and not torch.cuda.is_available()  # its CUDA build has no such path
    return not (python or vectorized)
