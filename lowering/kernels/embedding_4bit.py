"""The Triton kernel of `embedding_4bit`."""

import math
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from fixed_inductor.lowering.kernels.ids import load_ids
from fixed_inductor.lowering.levels import LEVELS

# The kernel takes bit patterns, because Triton turns the constant -0.0 into 0.0.
_NF4_BITS = tl.constexpr(struct.unpack("16i", struct.pack("16f", *LEVELS["nf4"])))
_FP4_BITS = tl.constexpr(struct.unpack("16i", struct.pack("16f", *LEVELS["fp4"])))
_SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).smallest_normal)


def embedding_4bit_triton(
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
