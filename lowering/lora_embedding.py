"""An embedding lookup plus its low-rank delta, as one kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fixed_inductor.lowering.cards import HAS_TRITON, kernel_op, runs_triton
from fixed_inductor.lowering.ids import check_ids
from fixed_inductor.lowering.lora_blocks import blocks_for

if HAS_TRITON:
    from fixed_inductor.lowering.kernels.lora_embedding import lora_embedding_triton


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
    one kernel wherever that is faster, which computes in float32 and rounds once. Type promotion and autocast apply as
    they do to the formula.
    """
    _check(ids, weight, lora_a, lora_b, scale)
    padding = padding_rows(weight, padding_idx, lora_padding_idx)
    is_autocast = torch.is_autocast_enabled(ids.device.type) and lora_b.dtype != torch.float64
    dtype = torch.get_autocast_dtype(ids.device.type) if is_autocast else lora_b.dtype
    if runs_triton(ids.device) and blocks_for(ids, weight, lora_a, dtype) is not None:
        return fused(ids, weight, lora_a, lora_b.to(dtype), scale, *padding)
    return F.embedding(ids, weight, padding_idx) + (F.embedding(ids, lora_a, lora_padding_idx) @ lora_b) * scale


def padding_rows(weight: Tensor, padding_idx: int | None, lora_padding_idx: int | None) -> tuple[int, int]:
    rows = weight.size(0)
    return _padding_row("padding_idx", padding_idx, rows), _padding_row("lora_padding_idx", lora_padding_idx, rows)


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


@kernel_op("fixed_inductor::lora_embedding")
def fused(
    ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, padding_row: int, lora_padding_row: int
) -> Tensor:
    """The product is taken in `lora_b`'s dtype. The padding rows matter only to the backward."""
    if runs_triton(ids.device) and (blocks := blocks_for(ids, weight, lora_a, lora_b.dtype)):
        return lora_embedding_triton(ids, weight, lora_a, lora_b, scale, blocks)
    # An exported program may run on another device, or at other sizes.
    delta = F.embedding(ids, lora_a).to(lora_b.dtype).float() @ lora_b.float()
    return (F.embedding(ids, weight).float() + delta * scale).to(torch.promote_types(weight.dtype, lora_b.dtype))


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


fused.register_autograd(_backward, setup_context=_save)
