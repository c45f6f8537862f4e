"""The blockwise FP8 formats: their blocks, their buffers, and their arithmetic in ATen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

AMAX_FLOOR = 1e-12  # Keeps the float32 scale of an all-zero block finite.


class BlockFormat(NamedTuple):
    """The rows and columns that share a scale, and the type of that scale."""

    rows: int
    columns: int
    scale_dtype: torch.dtype


FORMATS = {
    "1x128": BlockFormat(1, 128, torch.float32),
    "128x128": BlockFormat(128, 128, torch.float32),
    "mxfp8": BlockFormat(1, 32, torch.uint8),  # The bits of e8m0: Inductor cannot update a float8_e8m0fnu in place.
}


class Layout(NamedTuple):
    """The contiguous codes of a matrix, and the matrix of scales that multiply its blocks."""

    codes: Tensor
    scales: Tensor


def empty_layout(x: Tensor, block: BlockFormat, dtype: torch.dtype, *, columnwise: bool) -> Layout:
    """Buffers for one layout of `x`. Scales of 1 x 128 blocks are column-major, as `torch._scaled_mm` requires."""
    *leading, last = x.shape
    shape = (last, *leading) if columnwise else (*leading, last)
    height, width = (last, math.prod(leading)) if columnwise else (math.prod(leading), last)
    down, across = _count(height, block.rows), _count(width, block.columns)
    strides = (1, down) if block == FORMATS["1x128"] else (across, 1)
    return Layout(
        x.new_empty(shape, dtype=dtype), x.new_empty_strided((down, across), strides, dtype=block.scale_dtype)
    )


def quantize_aten(x: Tensor, block: BlockFormat, out: Layout) -> None:
    """Write the row-wise layout of the matrix `x` into `out`."""
    blocks = _to_blocks(x.float(), block)
    choose_scale = _float32_scale if block.scale_dtype == torch.float32 else _e8m0_scale
    multiplier, scales = choose_scale(blocks.abs().amax((1, 3)), torch.finfo(out.codes.dtype).max)
    out.codes.view(x.shape).copy_(_from_blocks(blocks * multiplier[:, None, :, None], x.shape))
    out.scales.copy_(scales)


def dequantize_matrix(codes: Tensor, scales: Tensor, block: BlockFormat) -> Tensor:
    """The float32 values of a matrix of codes."""
    if scales.dtype == torch.uint8:
        scales = _e8m0_value(scales)
    return _from_blocks(_to_blocks(codes.float(), block) * scales[:, None, :, None], codes.shape)


def _float32_scale(amax: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """The multiplier that takes `amax` to `limit`, and its reciprocal."""
    multiplier = torch.full_like(amax, limit) / amax.clamp(min=AMAX_FLOOR)  # `limit / tensor` would round twice.
    return multiplier, multiplier.reciprocal()


def _e8m0_scale(amax: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """The largest power of two that keeps `amax` within `limit`, and its reciprocal."""
    # ceil(log2(amax / limit)) with no rounding: the exponents' difference, plus one if amax has the larger mantissa.
    difference = amax.view(torch.int32) - amax.new_full((), limit).view(torch.int32)
    exponent = ((difference + 0x7FFFFF) >> 23).clamp(min=-127)
    multiplier = ((127 - exponent) << 23).view(torch.float32)
    finite = amax.isfinite()
    return torch.where(finite, multiplier, torch.nan), torch.where(finite, exponent + 127, 255).to(torch.uint8)


def _e8m0_value(biased: Tensor) -> Tensor:
    """2 ** (biased - 127), built from bits so that it is exact and fuses. The smallest is a float32 subnormal."""
    power = (biased.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(biased == 255, torch.nan, power)


def _count(length: int, size: int) -> int:
    return (length + size - 1) // size


def _to_blocks(matrix: Tensor, block: BlockFormat) -> Tensor:
    """Pad with zeros to whole blocks, and index by (block row, row, block column, column)."""
    height, width = matrix.shape
    down, across = _count(height, block.rows), _count(width, block.columns)
    padded = F.pad(matrix, (0, across * block.columns - width, 0, down * block.rows - height))
    return padded.reshape(down, block.rows, across, block.columns)


def _from_blocks(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]
