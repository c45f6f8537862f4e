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
def cat_requantize(parts: list[Tensor], scales: list[Tensor], dim: int) -> tuple[Tensor, Tensor]:
    """`torch.cat(parts, dim)`, contiguous, with every part requantized to the largest scale; and that scale, in fp32.

    `parts[i] * scales[i]` is the value of part i. Its codes become `code * (scale / max)`, computed in float32, rounded
    to nearest even and saturated. A part keeps its bits if its scale is the largest, or is negative: a fused checkpoint
    stores one real scale for all parts and fills the other places with a negative placeholder.
    """
    _check(parts, scales)
    scales = [scale.to(parts[0].device) for scale in scales]
    if triton_converts(parts[0].dtype, parts[0].device) and any(part.numel() for part in parts):
        return _cat_triton(parts, scales, dim)
    return _cat_aten(parts, scales, dim)


def _check(parts: list[Tensor], scales: list[Tensor]) -> None:
    dtypes = {part.dtype for part in parts}
    if len(dtypes) != 1 or parts[0].dtype not in FP8_DTYPES:
        raise TypeError(f"expected parts of one FP8 type, got {[part.dtype for part in parts]}")
    if [scale.numel() for scale in scales] != [1] * len(parts):
        raise ValueError(f"expected one scale for each of {len(parts)} parts, got shapes {[s.shape for s in scales]}")


def _ratios(scales: list[Tensor]) -> tuple[Tensor, Tensor]:
    """What multiplies each part's codes (exactly 1 where they keep their bits), and the largest scale."""
    every = torch.stack([scale.float().reshape(()) for scale in scales])
    largest = every.amax()
    smaller = (every >= 0) & (every < largest)
    return torch.where(smaller, every, 1.0) / torch.where(smaller, largest, 1.0), largest


def _cat_aten(parts: list[Tensor], scales: list[Tensor], dim: int) -> tuple[Tensor, Tensor]:
    dtype = parts[0].dtype
    limit = torch.finfo(dtype).max
    pieces = []
    ratios, largest = _ratios(scales)
    for part, ratio in zip(parts, ratios.unbind(), strict=True):
        rescaled = (part.float() * ratio).clamp(-limit, limit).to(dtype)
        pieces.append(torch.where(ratio == 1, part.view(torch.uint8), rescaled.view(torch.uint8)))
    return torch.cat(pieces, dim).contiguous().view(dtype), largest


def _cat_shape(parts: list[Tensor], dim: int) -> list[int]:
    # torch.cat accepts a tensor of shape (0,) beside tensors of any shape.
    shapes = [list(part.shape) for part in parts if part.shape != (0,)] or [[0]]
    lengths = [shape.pop(dim) for shape in shapes]
    if any(shape != shapes[0] for shape in shapes):
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {[part.shape for part in parts]}")
    shapes[0].insert(dim % (len(shapes[0]) + 1), sum(lengths))
    return shapes[0]


def _cat_triton(parts: list[Tensor], scales: list[Tensor], dim: int) -> tuple[Tensor, Tensor]:
    out = parts[0].new_empty(_cat_shape(parts, dim))
    # A single launch sees every scale and finds the largest itself, which saves a launch.
    is_single = len(parts) <= _SLOTS
    # Inductor would spend another on filling an empty tensor of no dimensions.
    largest = out.new_empty(1, dtype=torch.float32) if is_single else _ratios(scales)[1]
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
            *scales[first : first + _SLOTS], *[None] * spare,
            largest, out, rows, sum(widths[:first]), sum(widths),
            USED=len(group), FINDS_LARGEST=is_single, BLOCK=_BLOCK, num_warps=_WARPS,
        )  # fmt: skip
    return out, largest.view(())


@triton.jit
def _cat_requantize_kernel(
    part0: tl.tensor, part1: tl.tensor, part2: tl.tensor, part3: tl.tensor,
    part4: tl.tensor, part5: tl.tensor, part6: tl.tensor, part7: tl.tensor,
    width0: tl.tensor, width1: tl.tensor, width2: tl.tensor, width3: tl.tensor,
    width4: tl.tensor, width5: tl.tensor, width6: tl.tensor, width7: tl.tensor,
    scale0: tl.tensor, scale1: tl.tensor, scale2: tl.tensor, scale3: tl.tensor,
    scale4: tl.tensor, scale5: tl.tensor, scale6: tl.tensor, scale7: tl.tensor,
    largest_scale: tl.tensor, out: tl.tensor, rows: tl.tensor, column: tl.tensor, out_width: tl.tensor,
    USED: tl.constexpr, FINDS_LARGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs are dealt to the parts in order, and each moves BLOCK consecutive codes of its part."""
    parts = (part0, part1, part2, part3, part4, part5, part6, part7)
    widths = (width0, width1, width2, width3, width4, width5, width6, width7)
    scales = (scale0, scale1, scale2, scale3, scale4, scale5, scale6, scale7)
    largest = tl.load(scale0 if FINDS_LARGEST else largest_scale).to(tl.float32)
    if FINDS_LARGEST:
        for slot in tl.static_range(1, USED):
            largest = tl.maximum(largest, tl.load(scales[slot]).to(tl.float32), tl.PropagateNan.ALL)
        tl.store(largest_scale, largest, tl.program_id(0) == 0)

    start = tl.program_id(0).to(tl.int64) * BLOCK
    out += column
    for slot in tl.static_range(USED):
        size = tl.cast(widths[slot], tl.int64) * rows
        if (start >= 0) & (start < size):
            index = start + tl.arange(0, BLOCK)
            offset = index if rows == 1 else index // widths[slot] * out_width + index % widths[slot]
            _requantize(parts[slot] + index, out + offset, index < size, tl.load(scales[slot]).to(tl.float32), largest)
        start -= tl.cdiv(size, BLOCK) * BLOCK
        out += widths[slot]


@triton.jit
def _requantize(source: tl.tensor, target: tl.tensor, mask: tl.tensor, scale: tl.tensor, largest: tl.tensor) -> None:
    # Each branch loads and stores for itself: bytes that cross a branch are unpacked to a register each.
    if (scale >= 0) & (scale < largest):
        values = tl.load(source, mask).to(tl.float32) * tl.div_rn(scale, largest)
        tl.store(target, values.to(target.dtype.element_ty), mask)  # The conversion saturates.
    else:
        tl.store(target, tl.load(source, mask), mask)


def _save_inputs(ctx: Any, inputs: tuple[list[Tensor], list[Tensor], int], output: tuple[Tensor, Tensor]) -> None:
    parts, scales, ctx.dim = inputs
    ctx.save_for_backward(*parts, *scales)


def _backward(ctx: Any, grad: Tensor, largest_grad: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
    """The gradient of `code * ratio`. As with any cast, the rounding passes it straight through."""
    saved = list(ctx.saved_tensors)
    parts, scales = saved[: len(saved) // 2], saved[len(saved) // 2 :]
    lengths = [0 if part.shape == (0,) else part.shape[ctx.dim] for part in parts]
    grads = [piece.view_as(part) for piece, part in zip(grad.float().split(lengths, ctx.dim), parts, strict=True)]
    (ratios, _), to_scales, *_ = torch.func.vjp(lambda given: _ratios([s.to(grad.device) for s in given]), scales)
    part_grads = [(piece * ratio).to(grad.dtype) for piece, ratio in zip(grads, ratios.unbind(), strict=True)]
    ratio_grads = torch.stack([(piece * part.float()).sum() for piece, part in zip(grads, parts, strict=True)])
    return part_grads, to_scales((ratio_grads, largest_grad))[0], None


cat_requantize.register_autograd(_backward, setup_context=_save_inputs)
