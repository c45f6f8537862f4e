"""Concatenate FP8 tensors that each have their own scale into one tensor with one scale."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from fixed_inductor.lowering.cards import HAS_TRITON, kernel_op, triton_converts
from fixed_inductor.lowering.fp8 import FP8_DTYPES

if HAS_TRITON:
    from fixed_inductor.lowering.kernels.requantize import SLOTS, cat_triton


@kernel_op("fixed_inductor::cat_requantize")
def cat_requantize(parts: list[Tensor], scales: list[Tensor], dim: int) -> tuple[Tensor, Tensor]:
    """`torch.cat(parts, dim)`, contiguous, with every part requantized to the largest scale; and that scale, in fp32.

    `parts[i] * scales[i]` is the value of part i. Its codes become `code * (scale / max)`, computed in float32, rounded
    to nearest even and saturated. A part keeps its bits if its scale is the largest, or is negative: a fused checkpoint
    stores one real scale for all parts and fills the other places with a negative placeholder.
    """
    _check(parts, scales)
    scales = [scale.to(parts[0].device) for scale in scales]
    if triton_converts(parts[0].dtype, parts[0].device) and any(part.numel() for part in parts):
        largest = None if len(parts) <= SLOTS else _ratios(scales)[1]
        return cat_triton(parts, scales, dim, _cat_shape(parts, dim), largest)
    return (_cat_aten if parts[0].is_cpu else _unfused)(parts, scales, dim)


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


# Opaque on purpose: Inductor would make Triton of it, whose casts on these cards are missing or round twice.
_unfused = custom_op("fixed_inductor::cat_requantize_unfused", _cat_aten, mutates_args=())
_unfused.register_fake(_cat_aten)


def _cat_shape(parts: list[Tensor], dim: int) -> list[int]:
    # torch.cat accepts a tensor of shape (0,) beside tensors of any shape.
    shapes = [list(part.shape) for part in parts if part.shape != (0,)] or [[0]]
    lengths = [shape.pop(dim) for shape in shapes]
    if any(shape != shapes[0] for shape in shapes):
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {[part.shape for part in parts]}")
    shapes[0].insert(dim % (len(shapes[0]) + 1), sum(lengths))
    return shapes[0]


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
