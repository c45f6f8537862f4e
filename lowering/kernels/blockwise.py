"""The Triton kernel of the blockwise quantizer."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fixed_inductor.lowering.block_formats import AMAX_FLOOR, FORMATS, BlockFormat, Layout

_FLOOR = tl.constexpr(AMAX_FLOOR)


class _Tile(NamedTuple):
    """The whole blocks that one program quantizes."""

    rows: int
    columns: int
    warps: int
    rows_per_load: int = 8  # For a transposed input. With fewer, a thread has fewer scales to reduce and divide.
    registers: int | None = None  # A cap for each thread, so that more programs run at once.


# Chosen on an H200, for bfloat16: the tile for a row-major input, then for a transposed one.
_TILES = {
    FORMATS["1x128"]: (_Tile(8, 128, warps=1), _Tile(64, 128, warps=4, rows_per_load=2, registers=80)),
    FORMATS["128x128"]: (_Tile(128, 128, warps=4), _Tile(128, 128, warps=4)),
    FORMATS["mxfp8"]: (_Tile(16, 256, warps=4), _Tile(64, 128, warps=4, rows_per_load=2, registers=80)),
}


def quantize_triton(x: Tensor, block: BlockFormat, out: Layout) -> None:
    """Write the row-wise layout of the matrix `x`, which may have any strides, into `out`."""
    transposed = x.stride(0) < x.stride(1)
    tile = _TILES[block][transposed]
    tiles = triton.cdiv(x.shape[0], tile.rows) * triton.cdiv(x.shape[1], tile.columns)
    # Integer arithmetic limits the kernel's speed, so offsets within a tile take 64 bits only where they must.
    reach = max(*x.shape, *x.stride(), *out.scales.stride()) * (tile.rows + tile.columns)
    offset = tl.int32 if reach < 2**31 else tl.int64
    with torch.cuda.device_of(x):
        _quantize_kernel[(tiles,)](
            x, *x.shape, *x.stride(), out.codes, out.scales, *out.scales.stride(),
            block.rows, block.columns, tile.rows, tile.columns, tile.rows_per_load, transposed, offset,
            num_warps=tile.warps, maxnreg=tile.registers,
        )  # fmt: skip


@triton.jit
def _quantize_kernel(
    x: tl.tensor, height: tl.tensor, width: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, scale_row_stride: tl.tensor, scale_column_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    ROWS_PER_LOAD: tl.constexpr, TRANSPOSED: tl.constexpr, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    DOWN: tl.constexpr = TILE_ROWS // BLOCK_ROWS
    ACROSS: tl.constexpr = TILE_COLUMNS // BLOCK_COLUMNS
    LIMIT: tl.constexpr = 448.0 if codes.dtype.element_ty == tl.float8e4nv else 57344.0

    # Neighbouring programs read neighbouring memory.
    program, tile_rows, tile_columns = tl.program_id(0), tl.cdiv(height, TILE_ROWS), tl.cdiv(width, TILE_COLUMNS)
    tile_row = program % tile_rows if TRANSPOSED else program // tile_columns
    tile_column = program // tile_rows if TRANSPOSED else program % tile_columns
    top, left = tile_row.to(tl.int64) * TILE_ROWS, tile_column.to(tl.int64) * TILE_COLUMNS
    x += top * row_stride + left * column_stride
    codes += top * width + left
    scales += top // BLOCK_ROWS * scale_row_stride + left // BLOCK_COLUMNS * scale_column_stride
    rows_left, columns_left = (height - top).to(OFFSET), (width - left).to(OFFSET)

    rows = tl.max_contiguous(tl.arange(0, TILE_ROWS).to(OFFSET), ROWS_PER_LOAD)[:, None]
    columns = tl.arange(0, TILE_COLUMNS).to(OFFSET)[None, :]
    inside = (rows < rows_left) & (columns < columns_left)
    tile = tl.load(x + rows * row_stride + columns * column_stride, inside, other=0.0).to(tl.float32)

    blocks = tl.reshape(tile, (DOWN, BLOCK_ROWS, ACROSS, BLOCK_COLUMNS))
    # Magnitudes order as their bits do, and that way a NaN wins, where a floating-point maximum would drop it.
    # The sign is shifted out, since a mask would run on the same unit of the GPU as the maximum.
    amax_bits = (tl.max(tl.max(blocks.to(tl.uint32, bitcast=True) << 1, 3), 1) >> 1).to(tl.int32)
    if scales.dtype.element_ty == tl.uint8:
        multiplier, scale = _e8m0_scale(amax_bits, LIMIT)
    else:
        multiplier, scale = _float32_scale(amax_bits, LIMIT)
    scaled = tl.reshape(blocks * multiplier[:, None, :, None], tile.shape)
    tl.store(codes + rows * width + columns, scaled.to(codes.dtype.element_ty), inside)

    scale_rows, scale_columns = tl.arange(0, DOWN).to(OFFSET)[:, None], tl.arange(0, ACROSS).to(OFFSET)[None, :]
    has_values = (scale_rows * BLOCK_ROWS < rows_left) & (scale_columns * BLOCK_COLUMNS < columns_left)
    tl.store(scales + scale_rows * scale_row_stride + scale_columns * scale_column_stride, scale, has_values)


@triton.jit
def _float32_scale(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    amax = tl.maximum(amax_bits.to(tl.float32, bitcast=True), _FLOOR, tl.PropagateNan.ALL)
    multiplier = tl.div_rn(LIMIT, amax)
    return multiplier, tl.div_rn(1.0, multiplier)


@triton.jit
def _e8m0_scale(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    limit_bits = tl.full((), LIMIT, tl.float32).to(tl.int32, bitcast=True)
    exponent = tl.maximum((amax_bits - limit_bits + 0x7FFFFF) >> 23, -127)
    multiplier = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    finite = amax_bits < 0x7F800000
    return tl.where(finite, multiplier, float("nan")), tl.where(finite, exponent + 127, 255).to(tl.uint8)
