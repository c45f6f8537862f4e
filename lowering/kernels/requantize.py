"""The Triton kernel of `cat_requantize`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

SLOTS = 8  # Parts in one launch. Inductor cannot pass a tuple of pointers, so the kernel names each one.
_BLOCK = 4096
_WARPS = 4


def cat_triton(
    parts: list[Tensor], scales: list[Tensor], dim: int, shape: list[int], largest: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`largest` may be None if the parts fit one launch, which sees every scale and finds it, saving a launch."""
    out, is_single = parts[0].new_empty(shape), largest is None
    if largest is None:
        largest = out.new_empty(1, dtype=torch.float32)  # Inductor would fill one of no dimensions, with a launch.
    # Seen as matrices with one row for each index before `dim`, the parts lie side by side in the output.
    rows = math.prod(out.shape[:dim])
    widths = [part.numel() // rows for part in parts]
    for first in range(0, len(parts), SLOTS):
        group = [part.contiguous() for part in parts[first : first + SLOTS]]
        group_widths = widths[first : first + SLOTS]
        spare = SLOTS - len(group)
        programs = sum((rows * width + _BLOCK - 1) // _BLOCK for width in group_widths)
        wrap_triton(_cat_requantize_kernel)[(programs,)](
            *group, *[None] * spare,
            *group_widths, *[0] * spare,
            *scales[first : first + SLOTS], *[None] * spare,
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
