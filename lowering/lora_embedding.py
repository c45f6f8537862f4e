"""An embedding lookup plus its low-rank delta, as one kernel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from fixed_inductor.lowering.ids import check_ids, load_ids


class _Blocks(NamedTuple):
    ids: int
    width: int
    rank: int
    steps: int  # Blocks of columns for each program. More of them share the cost of gathering `lora_a`.


# By the size of an output element: the first entry that holds the whole rank, or else the last, which loops over it.
# Chosen on an H200, among those that need less than the 99 KiB of shared memory that consumer cards have.
_BLOCKS = {
    2: (
        _Blocks(ids=16, width=256, rank=16, steps=8),
        _Blocks(ids=32, width=128, rank=32, steps=8),
        _Blocks(ids=32, width=128, rank=64, steps=32),
        _Blocks(ids=32, width=128, rank=128, steps=32),
        _Blocks(ids=32, width=64, rank=256, steps=64),
        _Blocks(ids=32, width=128, rank=64, steps=1),
    ),
    4: (_Blocks(ids=64, width=128, rank=16, steps=8), _Blocks(ids=64, width=128, rank=16, steps=1)),
}


def lora_embedding(
    ids: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float = 1.0,
    *,
    padding_idx: int | None = None,
    lora_padding_idx: int | None = None,
) -> Tensor:
    """`F.embedding(ids, weight, padding_idx) + (F.embedding(ids, lora_a, lora_padding_idx) @ lora_b) * scale`.

    `weight` is [rows, width], `lora_a` is [rows, rank] and `lora_b` is [rank, width], with any strides. On CUDA this is
    one kernel, which computes in float32 and rounds once. Type promotion and autocast apply as they do to the formula.
    """
    _check(ids, weight, lora_a, lora_b, scale)
    skip = _padding_row("padding_idx", padding_idx, weight.size(0))
    lora_skip = _padding_row("lora_padding_idx", lora_padding_idx, weight.size(0))
    if not _has_kernel(weight, lora_a, lora_b):
        return F.embedding(ids, weight, padding_idx) + (F.embedding(ids, lora_a, lora_padding_idx) @ lora_b) * scale
    if torch.is_autocast_enabled(ids.device.type):
        lora_b = lora_b.to(torch.get_autocast_dtype(ids.device.type))
    return _fused(ids, weight, lora_a, lora_b, scale, skip, lora_skip)


def _has_kernel(*tables: Tensor) -> bool:
    return all(table.is_cuda and table.dtype in (torch.float16, torch.bfloat16, torch.float32) for table in tables)


def _check(ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> None:
    tables = {"weight": weight, "lora_a": lora_a, "lora_b": lora_b}
    check_ids(ids, **tables)
    for name, table in tables.items():
        if not table.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {table.dtype}")
        if table.dim() != 2:
            raise ValueError(f"{name} must have two dimensions, got {table.dim()}")
    if lora_a.size(0) != weight.size(0) or lora_b.shape != (lora_a.size(1), weight.size(1)):
        raise ValueError(
            "expected weight [rows, width], lora_a [rows, rank] and lora_b [rank, width], got "
            f"{list(weight.shape)}, {list(lora_a.shape)} and {list(lora_b.shape)}; "
            "pass adapters stored as [rank, rows] and [width, rank] as `.T`"
        )
    if lora_a.dtype != lora_b.dtype and not torch.is_autocast_enabled(ids.device.type):
        raise TypeError(f"lora_a and lora_b must have one dtype, got {lora_a.dtype} and {lora_b.dtype}")
    if isinstance(scale, Tensor):
        raise TypeError("scale must be a Python number; multiply lora_b by a tensor scale instead")


def _padding_row(name: str, index: int | None, rows: int) -> int:
    """The row that gets no gradient, as ATen spells it: -1 for none."""
    if index is None:
        return -1
    if not -rows <= index < rows:
        raise ValueError(f"{name} is {index}, but the table has {rows} rows")
    return index + rows if index < 0 else index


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
) -> None:
    """Each program takes a block of ids through `STEPS` blocks of columns, loading the next while it adds one."""
    program, spans = tl.program_id(0).to(tl.int64), tl.cdiv(WIDTH, STEPS * BLOCK_WIDTH)
    token = program // spans * BLOCK_IDS + tl.arange(0, BLOCK_IDS)[:, None]
    row, found = load_ids(ids + token * ids_stride, token < count, rows)
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)
    a_rows = lora_a + row * a_row_stride
    a = tl.load(a_rows + ranks[None, :] * a_rank_stride, found & (ranks[None, :] < RANK), 0.0)

    for step in tl.range(STEPS, num_stages=3):
        column = (program % spans * STEPS + step) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
        base = tl.load(weight + row * weight_row_stride + column * weight_column_stride, found & (column < WIDTH))
        delta = tl.zeros((BLOCK_IDS, BLOCK_WIDTH), tl.float32)
        for start in range(0, RANK, BLOCK_RANK):
            k = start + ranks
            if RANK > BLOCK_RANK:  # Otherwise the one block of `lora_a` serves every step.
                a = tl.load(a_rows + k[None, :] * a_rank_stride, found & (k[None, :] < RANK), 0.0)
            b_mask = (k[:, None] < RANK) & (column < WIDTH)
            b = tl.load(lora_b + k[:, None] * B_RANK_STRIDE + column * B_COLUMN_STRIDE, b_mask, 0.0)
            delta = tl.dot(a.to(b.dtype), b, delta, input_precision="ieee")
        result = base.to(tl.float32) + delta * tl.cast(scale, tl.float32)
        tl.store(out + token * WIDTH + column, result, (token < count) & (column < WIDTH))


def _blocks(width: int, rank: int, out: Tensor) -> _Blocks:
    """The tuned blocks, cut down for a narrow table, with the steps shared evenly among programs."""
    choices = _BLOCKS[out.element_size()]
    if out.is_cuda and torch.cuda.get_device_capability(out.device) < (8, 0):  # These may have only 64 KiB.
        choices = tuple(choice for choice in choices if choice.rank <= 64)
    blocks = next((choice for choice in choices if rank <= choice.rank), choices[-1])
    block_width = min(max(triton.next_power_of_2(width), 16), blocks.width)
    across = max(triton.cdiv(width, block_width), 1)
    return blocks._replace(width=block_width, steps=triton.cdiv(across, triton.cdiv(across, blocks.steps)))


@triton_op("fixed_inductor::lora_embedding", mutates_args=())
def _fused(
    ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, padding_row: int, lora_padding_row: int
) -> Tensor:
    """The product is taken in `lora_b`'s dtype. The padding rows matter only to the backward."""
    rank, width = int(lora_b.size(0)), int(lora_b.size(1))
    out = weight.new_empty((*ids.shape, width), dtype=torch.promote_types(weight.dtype, lora_b.dtype))
    flat, count = ids.flatten(), ids.numel()
    blocks = _blocks(width, rank, out)
    programs = (count + blocks.ids - 1) // blocks.ids * triton.cdiv(width, blocks.steps * blocks.width)
    with torch.cuda.device_of(ids):
        wrap_triton(lora_embedding_kernel)[(programs,)](
            out, flat, weight, lora_a, lora_b, scale, count, weight.size(0),
            *flat.stride(), *weight.stride(), *lora_a.stride(), *map(int, lora_b.stride()), WIDTH=width, RANK=rank,
            BLOCK_IDS=blocks.ids, BLOCK_WIDTH=blocks.width, BLOCK_RANK=blocks.rank, STEPS=blocks.steps,
        )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ids, _, lora_a, lora_b, ctx.scale, ctx.padding_row, ctx.lora_padding_row = inputs
    ctx.save_for_backward(ids, lora_a, lora_b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, lora_a, lora_b = ctx.saved_tensors
    ids, rows = ids.flatten(), lora_a.size(0)
    grad = grad.reshape(ids.numel(), lora_b.size(1))

    def scatter(values: Tensor, padding_row: int) -> Tensor:
        return torch.ops.aten.embedding_dense_backward(values, ids, rows, padding_row, False)

    # The scale goes on the low-rank operand of each product, which saves a pass over `grad`.
    grad_weight = grad_a = grad_b = None
    if ctx.needs_input_grad[1]:
        grad_weight = scatter(grad, ctx.padding_row)
    if ctx.needs_input_grad[2]:
        grad_a = scatter((grad.to(lora_b.dtype) @ (lora_b.T * ctx.scale)).to(lora_a.dtype), ctx.lora_padding_row)
    if ctx.needs_input_grad[3]:
        grad_b = (F.embedding(ids, lora_a).T * ctx.scale).to(lora_b.dtype) @ grad.to(lora_b.dtype)
    return None, grad_weight, grad_a, grad_b, None, None, None


_fused.register_autograd(_backward, setup_context=_save)
