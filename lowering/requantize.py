"""Concatenate FP8 tensors that each have their own scale into one tensor with one scale."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from fixed_inductor.lowering.fp8 import FP8_DTYPES, triton_converts

_SLOTS = 8  # Parts in one launch. Inductor cannot pass a tuple of pointers, so the kernel names each one.
_BLOCK = 4096
_WARPS = 4


@triton_op("fixed_inductor::cat_requantize", mutates_args=())
def cat_requantize(parts: list[Tensor], scales: Tensor, dim: int) -> Tensor:
    """`torch.cat(parts, dim)`, contiguous, with every part requantized to `scales.max()`.

    `parts[i] * scales[i]` is the value of part i. Its codes become `code * (scale / max)`, computed in float32, rounded
    to nearest even and saturated. A part keeps its bits if its scale is the largest, or is negative: a fused checkpoint
    stores one real scale for all parts and fills the other places with a negative placeholder.
    """
    _check(parts, scales)
    scales = scales.to(parts[0].device)
    if triton_converts(parts[0].dtype, parts[0].device):
        return _cat_triton(parts, scales, dim)
    return _cat_aten(parts, scales, dim)


def _check(parts: list[Tensor], scales: Tensor) -> None:
    dtypes = {part.dtype for part in parts}
    if len(dtypes) != 1 or parts[0].dtype not in FP8_DTYPES:
        raise TypeError(f"expected parts of one FP8 type, got {[part.dtype for part in parts]}")
    if scales.shape != (len(parts),):
        raise ValueError(f"expected one scale for each of {len(parts)} parts, got shape {tuple(scales.shape)}")


def _ratios(scales: Tensor) -> Tensor:
    """What multiplies each part's codes: exactly 1 for the parts that keep their bits."""
    scales = scales.float()
    largest = scales.amax()
    smaller = (scales >= 0) & (scales < largest)
    return torch.where(smaller, scales, 1.0) / torch.where(smaller, largest, 1.0)


def _cat_aten(parts: list[Tensor], scales: Tensor, dim: int) -> Tensor:
    dtype = parts[0].dtype
    limit = torch.finfo(dtype).max
    pieces = []
    for part, ratio in zip(parts, _ratios(scales).unbind(), strict=True):
        rescaled = (part.float() * ratio).clamp(-limit, limit).to(dtype)
        pieces.append(torch.where(ratio == 1, part.view(torch.uint8), rescaled.view(torch.uint8)))
    return torch.cat(pieces, dim).contiguous().view(dtype)


def _cat_shape(parts: list[Tensor], dim: int) -> list[int]:
    # torch.cat accepts a tensor of shape (0,) beside tensors of any shape.
    shapes = [list(part.shape) for part in parts if part.shape != (0,)] or [[0]]
    lengths = [shape.pop(dim) for shape in shapes]
    if any(shape != shapes[0] for shape in shapes):
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {[part.shape for part in parts]}")
    shapes[0].insert(dim % (len(shapes[0]) + 1), sum(lengths))
    return shapes[0]


def _cat_triton(parts: list[Tensor], scales: Tensor, dim: int) -> Tensor:
    out = parts[0].new_empty(_cat_shape(parts, dim))
    if out.numel() == 0:
        return out
    # Seen as matrices with one row for each index before `dim`, the parts lie side by side in the output.
    rows = math.prod(out.shape[:dim])
    widths = [part.numel() // rows for part in parts]
    for first in range(0, len(parts), _SLOTS):
        group = [part.contiguous() for part in parts[first : first + _SLOTS]]
        group_widths = widths[first : first + _SLOTS]
        spare = _SLOTS - len(group)
        programs = sum((rows * width + _BLOCK - 1) // _BLOCK for width in group_widths)
        wrap_triton(_cat_requantize_kernel)[(programs,)](
            *group, *[None] * spare,
            *group_widths, *[0] * spare,
            scales.contiguous(), out, rows, sum(widths[:first]), sum(widths),
            FIRST=first, USED=len(group), PARTS=len(parts), BLOCK=_BLOCK, num_warps=_WARPS,
        )  # fmt: skip
    return out


@triton.jit
def _cat_requantize_kernel(
    part0: tl.tensor, part1: tl.tensor, part2: tl.tensor, part3: tl.tensor,
    part4: tl.tensor, part5: tl.tensor, part6: tl.tensor, part7: tl.tensor,
    width0: tl.tensor, width1: tl.tensor, width2: tl.tensor, width3: tl.tensor,
    width4: tl.tensor, width5: tl.tensor, width6: tl.tensor, width7: tl.tensor,
    scales: tl.tensor, out: tl.tensor, rows: tl.tensor, column: tl.tensor, out_width: tl.tensor,
    FIRST: tl.constexpr, USED: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs are dealt to the parts in order, and each moves BLOCK consecutive codes of its part."""
    parts = (part0, part1, part2, part3, part4, part5, part6, part7)
    widths = (width0, width1, width2, width3, width4, width5, width6, width7)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    out += column
    for slot in tl.static_range(USED):
        size = tl.cast(widths[slot], tl.int64) * rows
        if (start >= 0) & (start < size):
            index = start + tl.arange(0, BLOCK)
            offset = index if rows == 1 else index // widths[slot] * out_width + index % widths[slot]
            _requantize(parts[slot] + index, out + offset, index < size, scales, FIRST + slot, PARTS)
        start -= tl.cdiv(size, BLOCK) * BLOCK
        out += widths[slot]


@triton.jit
def _requantize(
    source: tl.tensor, target: tl.tensor, mask: tl.tensor, scales: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr
) -> None:
    scale = tl.load(scales + PART).to(tl.float32)
    largest = scale
    for other in tl.static_range(PARTS):
        largest = tl.maximum(largest, tl.load(scales + other).to(tl.float32))
    # Each branch loads and stores for itself: bytes that cross a branch are unpacked to a register each.
    if (scale >= 0) & (scale < largest):
        values = tl.load(source, mask).to(tl.float32) * tl.div_rn(scale, largest)
        tl.store(target, values.to(target.dtype.element_ty), mask)  # The conversion saturates.
    else:
        tl.store(target, tl.load(source, mask), mask)


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], Tensor, int], output: Tensor) -> None:
    parts, scales, ctx.dim = inputs
    ctx.save_for_backward(scales, *parts)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor], Tensor, None]:
    """The gradient of `code * ratio`. As with any cast, the rounding passes it straight through."""
    scales, *parts = ctx.saved_tensors
    lengths = [0 if part.shape == (0,) else part.shape[ctx.dim] for part in parts]
    grads = [piece.view_as(part) for piece, part in zip(grad.float().split(lengths, ctx.dim), parts, strict=True)]
    ratios, to_scales, *_ = torch.func.vjp(_ratios, scales)
    part_grads = [(piece * ratio).to(grad.dtype) for piece, ratio in zip(grads, ratios.unbind(), strict=True)]
    ratio_grads = torch.stack([(piece * part.float()).sum() for piece, part in zip(grads, parts, strict=True)])
    return part_grads, to_scales(ratio_grads.to(scales.device))[0], None


cat_requantize.register_autograd(_backward, setup_context=_save_inputs)
