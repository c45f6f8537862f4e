"""The Triton kernel of the blockwise quantizer. It reads its input once, whichever layouts it writes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fixed_inductor.lowering.block_formats import AMAX_FLOOR, BlockFormat, Layout

_FLOOR = tl.constexpr(AMAX_FLOOR)


def _launch_config(block: BlockFormat, rowwise: bool, columnwise: bool) -> tuple[int, int, int]:
    """Rows and columns of a tile, and warps. A tile holds whole blocks of every layout that is written."""
    if block.rows > 1 or (rowwise and columnwise):
        return 128, 128, 8
    return (128, 64, 4) if columnwise else (32, 128, 4)


def quantize_triton(x: Tensor, block: BlockFormat, rowwise: Layout | None, columnwise: Layout | None) -> None:
    """Write the matrix `x` into each layout that is given."""
    tile_rows, tile_columns, warps = _launch_config(block, rowwise is not None, columnwise is not None)
    tiles = triton.cdiv(x.shape[0], tile_rows) * triton.cdiv(x.shape[1], tile_columns)
    with torch.cuda.device_of(x):
        _quantize_kernel[(tiles,)](
            x, *x.shape, *x.stride(), _destination(rowwise), _destination(columnwise),
            block.rows, block.columns, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip


def _destination(layout: Layout | None) -> tuple[Tensor, Tensor, int, int] | None:
    return None if layout is None else (*layout, layout.scales.stride(0), layout.scales.stride(1))


@triton.jit
def _quantize_kernel(
    x: tl.tensor, height: tl.tensor, width: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    rowwise: tl.tuple, columnwise: tl.tuple,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(width, TILE_COLUMNS)
    top = (tl.program_id(0) // across).to(tl.int64) * TILE_ROWS
    left = (tl.program_id(0) % across).to(tl.int64) * TILE_COLUMNS
    rows = top + tl.arange(0, TILE_ROWS)[:, None]
    columns = left + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (rows < height) & (columns < width)
    tile = tl.load(x + rows * row_stride + columns * column_stride, inside, other=0.0).to(tl.float32)
    if rowwise is not None:
        _quantize_tile(tile, top, left, height, width, rowwise, BLOCK_ROWS, BLOCK_COLUMNS)
    if columnwise is not None:
        _quantize_tile(tl.trans(tile), left, top, width, height, columnwise, BLOCK_ROWS, BLOCK_COLUMNS)


@triton.jit
def _quantize_tile(
    tile: tl.tensor, top: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor, destination: tl.tuple,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the row-wise layout of the tile whose corner is at (top, left) in a matrix of height x width."""
    codes, scales, scale_row_stride, scale_column_stride = destination
    DOWN: tl.constexpr = tile.shape[0] // BLOCK_ROWS
    ACROSS: tl.constexpr = tile.shape[1] // BLOCK_COLUMNS
    LIMIT: tl.constexpr = 448.0 if codes.dtype.element_ty == tl.float8e4nv else 57344.0

    blocks = tl.reshape(tile, (DOWN, BLOCK_ROWS, ACROSS, BLOCK_COLUMNS))
    # Magnitudes order as their bits do, and that way a NaN wins, where a floating-point maximum would drop it.
    amax_bits = tl.max(tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 3), 1)
    if scales.dtype.element_ty == tl.uint8:
        multiplier, scale = _e8m0_scale(amax_bits, LIMIT)
    else:
        multiplier, scale = _float32_scale(amax_bits, LIMIT)
    quantized = tl.reshape(blocks * multiplier[:, None, :, None], tile.shape).to(codes.dtype.element_ty)

    rows = top + tl.arange(0, tile.shape[0])[:, None]
    columns = left + tl.arange(0, tile.shape[1])[None, :]
    tl.store(codes + rows * width + columns, quantized, (rows < height) & (columns < width))

    scale_rows = top // BLOCK_ROWS + tl.arange(0, DOWN)[:, None]
    scale_columns = left // BLOCK_COLUMNS + tl.arange(0, ACROSS)[None, :]
    inside = (scale_rows * BLOCK_ROWS < height) & (scale_columns * BLOCK_COLUMNS < width)
    tl.store(scales + scale_rows * scale_row_stride + scale_columns * scale_column_stride, scale, inside)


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
