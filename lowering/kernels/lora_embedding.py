"""The Triton kernel of `lora_embedding`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from fixed_inductor.lowering.kernels.ids import load_ids
from fixed_inductor.lowering.lora_blocks import Blocks

_SMALLEST_DOT = 16


def lora_embedding_triton(
    ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, blocks: Blocks
) -> Tensor:
    rank, width = int(lora_b.size(0)), int(lora_b.size(1))
    out = weight.new_empty((*ids.shape, width), dtype=torch.promote_types(weight.dtype, lora_b.dtype))
    flat, count, blocks = ids.flatten(), ids.numel(), _fitted(blocks, width)
    programs = (count + blocks.ids - 1) // blocks.ids * triton.cdiv(width, blocks.steps * blocks.width)
    with torch.cuda.device_of(ids):
        wrap_triton(lora_embedding_kernel)[(programs,)](
            out, flat, weight, lora_a, lora_b, scale, count, weight.size(0),
            *flat.stride(), *weight.stride(), *lora_a.stride(), *map(int, lora_b.stride()), WIDTH=width, RANK=rank,
            BLOCK_IDS=blocks.ids, BLOCK_WIDTH=blocks.width, BLOCK_RANK=_block(rank), STEPS=blocks.steps,
            READS_AHEAD=blocks.reads_ahead, num_warps=blocks.warps,
        )  # fmt: skip
    return out


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_DOT)


def _fitted(blocks: Blocks, width: int) -> Blocks:
    """Cut down for a narrow table, with the steps shared evenly among programs."""
    block_width = min(_block(width), blocks.width)
    across = max(triton.cdiv(width, block_width), 1)
    return blocks._replace(width=block_width, steps=triton.cdiv(across, triton.cdiv(across, blocks.steps)))


@triton.jit(debug=True)
def lora_embedding_kernel(
    out: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    ids_stride: tl.tensor,
    weight_row_stride: tl.tensor,
    weight_column_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_rank_stride: tl.tensor,
    B_RANK_STRIDE: tl.constexpr,  # Triton finds the alignment of an argument only if it is a multiple of 16.
    B_COLUMN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    STEPS: tl.constexpr,
    READS_AHEAD: tl.constexpr,
) -> None:
    """Each program takes a block of ids through `STEPS` blocks of columns, loading the next while it adds one."""
    program, spans = tl.program_id(0).to(tl.int64), tl.cdiv(WIDTH, STEPS * BLOCK_WIDTH)
    token = program // spans * BLOCK_IDS + tl.arange(0, BLOCK_IDS)[:, None]
    row, found = load_ids(ids + token * ids_stride, token < count, rows)
    table_row = weight + row * weight_row_stride
    first = program % spans * STEPS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    if READS_AHEAD:
        following = _load_columns(table_row, first, weight_column_stride, found, WIDTH)
        last = _load_columns(table_row, first + BLOCK_WIDTH, weight_column_stride, found & (STEPS > 1), WIDTH)
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)
    a = tl.load(lora_a + row * a_row_stride + ranks[None, :] * a_rank_stride, found & (ranks[None, :] < RANK), 0.0)

    for step in tl.range(STEPS, num_stages=1 if READS_AHEAD else 3):
        # `debug` asserts that int32 arithmetic does not overflow, and AMD's pipeliner cannot take an assertion.
        column = first + tl.cast(step, tl.int64) * BLOCK_WIDTH
        if READS_AHEAD:
            base, following, is_needed = following, last, found & (step < STEPS - 2)
            last = _load_columns(table_row, column + 2 * BLOCK_WIDTH, weight_column_stride, is_needed, WIDTH)
        else:
            base = _load_columns(table_row, column, weight_column_stride, found, WIDTH)
        b_mask = (ranks[:, None] < RANK) & (column < WIDTH)
        b = tl.load(lora_b + ranks[:, None] * B_RANK_STRIDE + column * B_COLUMN_STRIDE, b_mask, 0.0)
        delta = tl.dot(a.to(b.dtype), b, input_precision="ieee")
        result = base.to(tl.float32) + delta * tl.cast(scale, tl.float32)
        tl.store(out + token * WIDTH + column, result, (token < count) & (column < WIDTH))


@triton.jit
def _load_columns(
    row: tl.tensor, column: tl.tensor, stride: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(row + column * stride, mask & (column < WIDTH))
