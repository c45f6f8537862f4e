"""The repairs for stacked codes that are dequantized in the graph, or that leave it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.lowering.requantize import cat_requantize
from fixed_inductor.patterns import (
    CannotRepair,
    Trait,
    Value,
    insert,
    ops,
    redirect,
    repeat,
    replay,
    substitute,
)
from fixed_inductor.patterns.rules.stacked_fp8_scale.pairing import Pairing
from fixed_inductor.patterns.rules.stacked_fp8_scale.stack import Monomial, SharedScale, Stack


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

    def compute(self, fn: Callable[..., Tensor], *others: Value, keep_placeholders: bool = False) -> Value:
        """Inserts `fn(parts, steps, *others)` before the reader. A step is a part's `scale ** power`, 0-d in fp32."""
        if self.stack.value.obstacle:
            raise CannotRepair(self.stack.value.obstacle)
        parts, sources = self.stack.parts, self.shared.sources
        first, last = len(parts), len(parts) + len(sources)

        def traced(*tensors: Tensor) -> Tensor:
            steps = self._steps(tensors[first:last], keep_placeholders)
            return fn(self.stack.pieces(tensors[:first]), steps, *tensors[last:])

        return insert(self.reader, traced, *parts, *sources, *others)

    def _steps(self, sources: tuple[Tensor, ...], keep_placeholders: bool) -> list[Tensor]:
        each = sources if len(sources) > 1 else sources[0].flatten().unbind()
        scales = [(scale.reshape(()) if scale.dim() else scale).float() for scale in each]
        if self.pairing.power is None and not keep_placeholders:  # A later call may pass a fused checkpoint.
            largest = functools.reduce(torch.fmax, scales)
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
            shared = functools.reduce(torch.fmax, steps)
        else:
            shared = functools.reduce(torch.fmin, (torch.where(step == 0, torch.inf, step) for step in steps))
        return [step / torch.where(shared == 0, 1.0, shared) for step in steps]

    def read(self, joined: Value) -> None:
        """Makes the reader take `joined` where it took the stack."""
        old, new = self.path[-1], replay(self.path[1:], joined, at=self.reader)
        if new.dtype != old.dtype:
            new = insert(self.reader, functools.partial(_like, old), new)
        redirect(old, new, [self.reader])


def dequantize_parts(use: Use) -> None:
    """The reader takes widened codes. If it does not apply the scale itself, the parts take their ratios to it."""
    reader, dim = use.reader, use.stack.dim
    wide = torch.promote_types(reader.example.dtype, torch.float32)

    def scaled(parts: list[Tensor], by: list[Tensor]) -> Tensor:
        return torch.cat([q.to(wide) * number for q, number in zip(parts, by, strict=True)], dim)

    form = next(filter(None, map(use.form, reader.operands)), None)
    is_detached = any(step.has(Trait.DETACHES) for step in use.path)  # The scale must keep its gradient.
    if form is None or is_detached or reader.op is ops.MATMUL:
        use.read(use.compute(lambda parts, steps: scaled(parts, use.ratios(steps))))
    else:
        factor = form.factor ** (form.power * use.power)
        values = use.compute(lambda parts, steps: scaled(parts, [step * factor for step in steps]))
        substitute(reader, replay(use.path[1:], values, at=reader))


def requantize(use: Use) -> None:
    """The codes and one scale go to code that cannot be changed, so every part moves to the largest step."""
    reader = use.reader
    scales = [(operand, form) for operand in reader.operands if (form := use.form(operand))]
    if not scales and not use.is_coarsest:
        raise CannotRepair("the other parts do not fit under the shared scale, which is kept apart from the codes")
    codes = use.compute(lambda parts, steps: cat_requantize(parts, steps, use.stack.dim)[0], keep_placeholders=True)
    use.read(codes)
    for scale, form in scales:
        # The kernel finds the largest step anyway. Reading it from there saves a launch.
        if not use.is_coarsest or (form.root is use.shared.extreme and form.power == use.power == 1):
            step = repeat(codes, {}, reader, index=1)
            new = insert(reader, functools.partial(_as_scale, scale, form.factor, form.power * use.power), step)
            redirect(scale, new, [reader])


def requantize_for_all_readers(use: Use) -> None:
    """The readers and their gradients stay as they are, and become right."""
    stack = use.stack.value
    first = dataclasses.replace(use, reader=min(stack.users))
    codes = first.compute(lambda parts, steps: _like(stack, cat_requantize(parts, steps, use.stack.dim)[0]))
    redirect(stack, codes)


def _like(value: Value, codes: Tensor) -> Tensor:
    return codes.to(value.dtype) if value.is_float else codes.view(value.example.dtype)


def _as_scale(like: Value, factor: float, power: int, step: Tensor) -> Tensor:
    scale = step if (factor, power) == (1, 1) else factor * step**power
    scale = scale.to(like.device, like.dtype)
    return scale.expand(like.shape).contiguous() if like.shape else scale
