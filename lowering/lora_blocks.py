"""Where the LoRA kernel is faster than the formula under Inductor, and with which blocks.

Measured on an H100 and an H200, for tables 4096 wide. Each choice needs less than the 99 KiB of shared memory that
consumer cards have. The kernel gathers `lora_a` once for each span of columns, so a high rank pays only with few ids or
with many.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from fixed_inductor.lowering.cards import has_little_shared_memory


class Blocks(NamedTuple):
    ids: int
    width: int
    #: Blocks of columns for each program. More of them share the cost of gathering `lora_a`.
    steps: int = 1
    warps: int = 4
    #: Two blocks of the table are kept in flight, from before `lora_a` arrives. It pays if a program takes whole rows
    #: of an fp32 table. With a 16-bit table it gains a little on an H100, and loses 7% on an H200.
    reads_ahead: bool = False


class Choices(NamedTuple):
    """For ranks up to `rank`. Each entry of `by_count` serves up to that many ids, and None stands for the formula."""

    rank: int
    by_count: dict[float, Blocks | None]
    #: For a dynamic number of ids, blocks that lose at none.
    any_count: Blocks | None = None


_FEW: dict[float, Blocks | None] = {32: Blocks(16, 64), 512: Blocks(16, 128)}

#: By the bytes in an element of the result, and in one of the product's factors.
CHOICES = {
    (2, 2): (
        Choices(8, _FEW | {math.inf: Blocks(32, 256, 4, warps=8)}, Blocks(16, 256, 4)),
        Choices(16, _FEW | {4096: Blocks(16, 256, 4), math.inf: Blocks(16, 256, 16)}, Blocks(16, 256, 4)),
        Choices(32, _FEW | {math.inf: Blocks(32, 128, 8)}, Blocks(32, 128, 2)),
        Choices(64, {32: Blocks(16, 64), 256: Blocks(16, 256, warps=8), 4096: None, math.inf: Blocks(32, 128, 32)}),
        Choices(128, {7168: None, math.inf: Blocks(32, 128, 32)}),
    ),
    (4, 2): (
        Choices(
            16,
            _FEW | {4096: Blocks(16, 256, 4, warps=8), math.inf: Blocks(16, 128, 32, reads_ahead=True)},
            Blocks(16, 128),
        ),
        Choices(64, {32: Blocks(16, 64), math.inf: None}),
    ),
    (4, 4): (Choices(16, {256: Blocks(16, 64), 1536: None, math.inf: Blocks(64, 128, 8)}, Blocks(16, 256, 2)),),
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def blocks_for(ids: Tensor, weight: Tensor, lora_a: Tensor, product: torch.dtype) -> Blocks | None:
    """None where the formula is as fast, or the kernel does not take the dtypes."""
    count, rank = ids.numel(), lora_a.size(1)
    if any(dtype not in _DTYPES for dtype in (weight.dtype, lora_a.dtype, product)):
        return None
    if rank > 64 and has_little_shared_memory(ids.device):
        return None
    for choices in CHOICES[torch.promote_types(weight.dtype, product).itemsize, product.itemsize]:
        if rank <= choices.rank:
            if not has_static_value(count):
                return choices.any_count
            return next(blocks for most, blocks in choices.by_count.items() if int(count) <= most)
    return None
