"""Rows of a bitsandbytes 4-bit table, gathered and dequantized at once.

The table is one flat run of 4-bit codes, two a byte with the first in the high nibble. Each `blocksize` codes share a
scale, wherever rows begin and end. An element is `levels[code] * scale`, taken in float32 and rounded once.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

from fixed_inductor.lowering.cards import HAS_TRITON, kernel_op, runs_triton
from fixed_inductor.lowering.ids import check_ids
from fixed_inductor.lowering.levels import LEVELS

if HAS_TRITON:
    from fixed_inductor.lowering.kernels.embedding_4bit import embedding_4bit_triton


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
    if quant_type not in LEVELS:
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
    lookup = _fused if runs_triton(ids.device) else _unfused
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


@kernel_op("fixed_inductor::embedding_4bit")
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
    table = (packed, absmax, rows, width, blocksize, quant_type, dtype)
    nested = (nested_absmax, nested_code, nested_offset, nested_blocksize)
    if runs_triton(ids.device):
        return embedding_4bit_triton(ids, *table, *nested)
    return _unfused(ids, *table, *nested)  # A program that was exported on a card may run where there is none.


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

    levels = torch.tensor(LEVELS[quant_type], dtype=torch.float32, device=ids.device)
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
