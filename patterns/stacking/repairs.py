"""The repairs for stacked codes that are dequantized in the graph, or that leave it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.lowering.requantize import cat_requantize
from fixed_inductor.patterns.core.edit import cast, ensure_editable, insert, replay, substitute
from fixed_inductor.patterns.core.flow import CannotRepair
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.stacking.pairing import Pairing
from fixed_inductor.patterns.stacking.stack import Monomial, SharedScale, Stack


@dataclass(frozen=True)
class Use:
    """The codes reach `reader` along `path`, which starts at the stack, and are scaled by `shared ** power`."""

    stack: Stack
    path: list[Value]
    reader: Value
    shared: SharedScale
    power: int
    pairing: Pairing

    @property
    def is_coarsest(self) -> bool:
        """Whether the shared scale gives the largest step between codes, which every part fits under."""
        return self.shared.is_largest == (self.power > 0)

    def compute(self, fn: Callable[..., Tensor], *others: Value) -> Value:
        """Inserts `fn(parts, steps, *others)` before the reader. A step is a part's `scale ** power`, 0-d in fp32."""
        ensure_editable(self.stack.value)
        parts, sources = self.stack.parts, self.shared.sources

        def traced(*tensors: Tensor) -> Tensor:
            first, last = len(parts), len(parts) + len(sources)
            return fn(self.stack.pieces(tensors[:first]), self._steps(tensors[first:last]), *tensors[last:])

        return insert(self.reader, traced, *parts, *sources, *others)

    def _steps(self, sources: tuple[Tensor, ...]) -> list[Tensor]:
        scales = [x.reshape(()) if x.dim() else x for x in sources] if sources[1:] else list(sources[0].flatten())
        scales = [scale.float() for scale in scales]
        if self.pairing.power is None:  # A later call may pass a fused checkpoint, with negative placeholders.
            largest = functools.reduce(torch.maximum, scales)
            scales = [torch.where(scale < 0, largest, scale) for scale in scales]
        if self.power < 0:
            scales = [torch.where(scale == 0, torch.inf, scale).reciprocal() for scale in scales]
        return [scales[index] for index in self.pairing.order]

    def form(self, scale: Value) -> Monomial | None:
        """How `scale` follows from the shared scale, if it depends on nothing else."""
        form = Monomial.of(scale)
        return form if SharedScale.of(form.root, len(self.stack.parts)) == self.shared else None

    def ratios(self, steps: list[Tensor]) -> list[Tensor]:
        """Each step over the shared one."""
        if self.is_coarsest:
            shared = functools.reduce(torch.maximum, steps)
        else:
            shared = functools.reduce(torch.minimum, (torch.where(step == 0, torch.inf, step) for step in steps))
        return [step / torch.where(shared == 0, 1.0, shared) for step in steps]

    def read(self, joined: Value) -> None:
        """Makes the reader take `joined` where it took the stack."""
        old, new = self.path[-1], replay(self.path[1:], joined, at=self.reader)
        new = (
            cast(self.reader, new, old.dtype) if old.is_float else insert(self.reader, lambda q: q.view(old.dtype), new)
        )
        old.flow.redirect(old.node, new.node, [self.reader.node])


def dequantize_parts(use: Use) -> None:
    """The reader takes widened codes. If it does not apply the scale itself, the parts take their ratios to it."""
    reader, dim = use.reader, use.stack.dim
    wide = torch.promote_types(reader.example.dtype, torch.float32)

    def scaled(parts: list[Tensor], by: list[Tensor]) -> Tensor:
        return torch.cat([q.to(wide) * number for q, number in zip(parts, by, strict=True)], dim)

    scale = next(operand for operand in reader.operands if operand is not use.path[-1])
    if reader.op == "matmul" or (form := use.form(scale)) is None:
        return use.read(use.compute(lambda parts, steps: scaled(parts, use.ratios(steps))))
    factor = form.factor ** (form.power * use.power)
    values = use.compute(lambda parts, steps: scaled(parts, [step * factor for step in steps]))
    substitute(reader, replay(use.path[1:], values, at=reader))


def requantize(use: Use) -> None:
    """The codes and one scale go to code that cannot be changed, so every part moves to the largest step."""
    if not use.is_coarsest:
        _take_other_extreme(use)
    use.read(use.compute(lambda parts, steps: cat_requantize(parts, torch.stack(steps), use.stack.dim)))


def _take_other_extreme(use: Use) -> None:
    found = next(((x, form) for x in use.reader.operands if (form := use.form(x))), None)
    if found is None:
        raise CannotRepair("the other parts do not fit under the shared scale, which is kept apart from the codes")
    old, form = found

    def coarsest(parts: list[Tensor], steps: list[Tensor], like: Tensor) -> Tensor:
        return torch.zeros_like(like) + (torch.stack(steps).max() ** (form.power * use.power) * form.factor).to(like)

    old.flow.redirect(old.node, use.compute(coarsest, old).node, [use.reader.node])
