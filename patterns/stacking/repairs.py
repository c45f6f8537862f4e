"""The repairs for stacked codes that are dequantized in the graph, or that leave it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.lowering.requantize import cat_requantize
from fixed_inductor.patterns.core.edit import ensure_editable, insert, replay, substitute
from fixed_inductor.patterns.core.flow import CannotRepair
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.stacking.pairing import Pairing
from fixed_inductor.patterns.stacking.stack import SharedScale, Stack


@dataclass(frozen=True)
class Use:
    """`reader` applies `scale` to the codes, which reach it through `steps`, the first of which is the stack."""

    stack: Stack
    steps: list[Value]
    reader: Value
    scale: SharedScale
    pairing: Pairing

    def compute(self, at: Value, fn: Callable[[list[Tensor], list[Tensor]], Tensor], *, raw: bool = False) -> Value:
        """Inserts `fn(the parts, the scale of each)`. With `raw`, a negative placeholder is passed on as it is."""
        ensure_editable(self.stack.value)
        count, may_be_unset = len(self.stack.parts), self.pairing.evidence != "provenance" and not raw

        def traced(*tensors: Tensor) -> Tensor:
            scales = self.scale.each(tensors[count:], self.pairing.order, may_be_unset)
            return fn(self.stack.pieces(tensors[:count]), scales)

        return insert(at, traced, *self.stack.parts, *self.scale.sources)


def dequantize_parts(use: Use) -> None:
    """The reader is `codes.float() * scale`, or the same with a division."""
    reader = use.reader
    apply, wide = getattr(torch, reader.op), torch.promote_types(reader.example.dtype, torch.float32)

    def joined(parts: list[Tensor], scales: list[Tensor]) -> Tensor:
        return torch.cat([apply(q.to(wide), s) for q, s in zip(parts, scales, strict=True)], use.stack.dim)

    substitute(reader, replay(use.steps[1:], use.compute(reader, joined), at=reader))


def rescale_parts(use: Use, widened: Value, divides: bool) -> None:
    """The scale is applied only after a product, so the parts take their ratios to it when they are `widened`."""

    def joined(parts: list[Tensor], scales: list[Tensor]) -> Tensor:
        shared = torch.stack(scales).max() if use.scale.is_largest else torch.stack(scales).min()
        ratios = [torch.where(s == shared, 1.0, shared / s if divides else s / shared) for s in scales]
        return torch.cat([q.float() * ratio for q, ratio in zip(parts, ratios, strict=True)], use.stack.dim)

    substitute(widened, replay(use.steps[1 : use.steps.index(widened)], use.compute(widened, joined), at=widened))


def requantize(use: Use) -> None:
    """The codes and one scale go to code that cannot be changed, so every part moves to the largest step."""
    reader, flow, divides = use.reader, use.reader.flow, bool(use.pairing.divides)

    def joined(parts: list[Tensor], scales: list[Tensor]) -> Tensor:
        steps = torch.stack(scales)
        return cat_requantize(parts, steps.reciprocal() if divides else steps, use.stack.dim)

    if use.scale.is_largest == divides:  # The program took the finest step, which the other parts do not fit under.
        like = use.scale.value
        if reader not in like.users:
            raise CannotRepair("the shared scale is the finest one, and is stored apart from the codes")
        coarsest = use.compute(reader, lambda _, s: torch.stack(s).min() if divides else torch.stack(s).max())
        coarsest = insert(reader, lambda s: s.to(like.dtype).view(like.shape), coarsest)
        flow.redirect(like.node, coarsest.node, [reader.node])
    codes = replay(use.steps[1:], use.compute(reader, joined, raw=True), at=reader)
    if codes.dtype != use.steps[-1].dtype:
        codes = insert(reader, lambda q: q.view(use.steps[-1].dtype), codes)
    flow.redirect(use.steps[-1].node, codes.node, [reader.node])
