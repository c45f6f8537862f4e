"""The calls that one compiled program is put through: the given ones, then others that are made from the last."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import tree_map_only

from fixed_inductor.testing.running import tensors


@dataclass(frozen=True)
class Call:
    description: str
    inputs: Sequence[Any]
    loss_scale: float = 1.0


def _ordinary(x: Tensor, generator: Generator) -> Tensor:
    if x.is_floating_point():
        return torch.randn(x.shape, generator=generator, dtype=torch.float64)
    return x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape)  # Indices stay in range.


def _zero(x: Tensor, generator: Generator) -> Tensor:
    return torch.zeros_like(x)


def _fully_masked(x: Tensor, generator: Generator) -> Tensor:
    """A mask may hide where it is true or false, or with either of two numbers. Each gets a row."""
    rows = _ordinary(x, generator).reshape(-1, x.size(-1) if x.dim() else 1)
    fills = (0, torch.finfo(x.dtype).min, -math.inf) if x.is_floating_point() else (0, 1)
    for row, fill in zip(rows, fills, strict=False):
        row.fill_(fill)
    return rows.view(x.shape)


def _power_of_the_range(end: str) -> Callable[[Tensor, Generator], Tensor]:
    """Magnitudes between the fourth root of one end of the dtype's range, and that end."""

    def make(x: Tensor, generator: Generator) -> Tensor:
        if not x.is_floating_point():
            return x
        power = 0.25 + 0.75 * torch.rand((), generator=generator).item()
        return _ordinary(x, generator).clamp(-4, 4) / 4 * getattr(torch.finfo(x.dtype), end) ** power

    return make


def _non_finite(x: Tensor, generator: Generator) -> Tensor:
    values = _ordinary(x, generator).flatten()
    if x.is_floating_point():
        places = torch.randperm(x.numel(), generator=generator)[:3]
        values[places] = values.new_tensor([math.nan, math.inf, -math.inf])[: len(places)]
    return values.view(x.shape)


DATA = {
    "ordinary": _ordinary,
    "zero": _zero,
    "fully masked": _fully_masked,
    "tiny": _power_of_the_range("tiny"),
    "huge": _power_of_the_range("max"),
    "non-finite": _non_finite,
}


def refilled(inputs: Sequence[Any], kind: str, generator: Generator, only: Tensor | None = None) -> Sequence[Any]:
    """`inputs`, with that kind of data in each tensor or in `only` one."""

    def refill(x: Tensor) -> Tensor:
        if x.numel() == 0 or (only is not None and x is not only):
            return x
        return torch.empty_like(x).copy_(DATA[kind](x.detach().cpu(), generator)).requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, refill, inputs)


def resized(inputs: Sequence[Any], old: int, new: int) -> Sequence[Any]:
    """`inputs`, with each dimension of size `old` cut or repeated to `new`."""

    def resize(x: Tensor) -> Tensor:
        result = x.detach()
        for dim in (dim for dim, size in enumerate(x.shape) if size == old):
            result = result.index_select(dim, torch.arange(new, device=x.device) % old)
        return result.requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, resize, inputs)


def other_values(inputs: Sequence[Any]) -> Iterator[Call]:
    """Each kind of data in all tensors at once, and in one of them. The calls are the same in every run."""
    generator, leaves = Generator().manual_seed(0), tensors(inputs)
    for turn, kind in enumerate(DATA):
        yield Call(f"{kind} data", refilled(inputs, kind, generator))
        if len(leaves) > 1:
            index = turn % len(leaves)
            yield Call(f"{kind} data in tensor {index}", refilled(inputs, kind, generator, leaves[index]))


def other_sizes(inputs: Sequence[Any]) -> Iterator[Call]:
    shape = max((x.shape for x in tensors(inputs)), key=math.prod, default=())
    for size in sorted({*shape[:1], *shape[-1:]} - {0, 1}):
        yield Call(f"size {2 * size} for {size}", resized(inputs, size, 2 * size))
