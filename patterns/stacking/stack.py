"""FP8 codes that are joined into one tensor, and the one scale that stands for all of theirs."""

import functools
import math
from dataclasses import dataclass

import torch

from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.value import FP8, Value
from fixed_inductor.patterns.core.walk import is_transparent, is_view, origin

_LARGEST, _SMALLEST = ("amax", "maximum"), ("amin", "minimum")


def keeps_bits(value: Value) -> bool:
    return is_view(value) or (value.op == "bitcast" and value.example.element_size() == 1)


@dataclass(frozen=True)
class Stack:
    value: Value
    parts: list[Value]
    dtype: torch.dtype
    #: Counted from the front of the result.
    dim: int

    @classmethod
    def of(cls, value: Value) -> "Stack | None":
        if value.dtype not in (*FP8, torch.uint8, torch.int8) or len(value.operands) < 2:
            return None
        parts = _leaves(value)
        dtypes = {value.dtype if value.dtype in FP8 else origin(part, keeps_bits).dtype for part in parts}
        dtype = dtypes.pop()
        return cls(value, parts, dtype, _dim(value)) if dtype is not None and dtype in FP8 and not dtypes else None

    def pieces(self, parts: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        """The parts as FP8 tensors, which `torch.cat` on `dim` joins."""
        adds_dim = parts[0].dim() < len(self.value.shape)
        return [(part.unsqueeze(self.dim) if adds_dim else part).view(self.dtype) for part in parts]


def _dim(value: Value) -> int:
    default = 1 if value.spelling == "hstack" and len(value.shape) > 1 else 0
    return value.option("dim", default) % len(value.shape)


def _leaves(value: Value) -> list[Value]:
    def continues(part: Value) -> bool:
        return part.op == value.op == "cat" and _dim(part) == _dim(value)

    return [leaf for part in value.operands for leaf in (_leaves(part) if continues(part) else [part])]


@dataclass(frozen=True)
class Monomial:
    """`factor * root ** power`, where `power` is 1 or -1."""

    root: Value
    factor: float = 1.0
    power: int = 1

    @classmethod
    def of(cls, value: Value) -> "Monomial":
        factor, power = 1.0, 1
        while True:
            numbers = [literal(operand) for operand in value.operands] if value.op in ("mul", "div") else [None, None]
            if value.op == "item" or (
                is_transparent(value) and math.prod(value.operand.shape) <= math.prod(value.shape)
            ):
                value = value.operand
            elif value.op == "reciprocal":
                value, power = value.operand, -power
            elif numbers[1]:
                factor *= numbers[1] ** (power if value.op == "mul" else -power)
                value = value.operand
            elif numbers[0]:
                factor *= numbers[0] ** power
                value, power = value.operands[1], power if value.op == "mul" else -power
            else:
                return cls(value, factor, power)


@dataclass(frozen=True)
class SharedScale:
    """The largest or the smallest of several scales, perhaps inverted or times a constant."""

    value: Value
    form: Monomial
    #: One value for each scale, or a single one that holds them all.
    sources: list[Value]

    @classmethod
    def of(cls, value: Value, count: int) -> "SharedScale | None":
        form = Monomial.of(value)
        extreme = origin(form.root, lambda step: is_transparent(step) or step.op == "clamp")
        family = _LARGEST if extreme.op in _LARGEST else _SMALLEST
        if extreme.op not in family or math.prod(extreme.shape) != 1:
            return None
        sources = [scale for operand in extreme.operands for scale in _scales(operand, family)]
        sizes = [math.prod(source.shape) for source in sources]
        is_one_each = sizes in ([1] * count, [count])
        return cls(value, Monomial(extreme, form.factor, form.power), sources) if is_one_each else None

    @property
    def is_largest(self) -> bool:
        return (self.form.root.op in _LARGEST) == (self.form.power > 0)

    def each(self, sources: tuple[torch.Tensor, ...], order: list[int], may_be_unset: bool) -> list[torch.Tensor]:
        """What this scale should have been for each part, as 0-d fp32 tensors."""
        scales = list(sources[0].flatten().unbind()) if len(sources) == 1 else [x.reshape(()) for x in sources]
        scales = [scale.float() for scale in scales]
        if may_be_unset:  # A fused checkpoint has one real scale, and negative placeholders.
            largest = functools.reduce(torch.maximum, scales)
            scales = [torch.where(scale < 0, largest, scale) for scale in scales]
        scales = [scales[index] if self.form.power > 0 else scales[index].reciprocal() for index in order]
        return scales if self.form.factor == 1 else [scale * self.form.factor for scale in scales]


def _scales(value: Value, family: tuple[str, str]) -> list[Value]:
    """The values that a nest of stacks and maximums joins. The maximum of anything else is one scale."""
    source = origin(value, lambda step: is_transparent(step) and math.prod(step.operand.shape) == math.prod(step.shape))
    if source.op in ("stack", "cat", *family):
        scales = [scale for operand in source.operands for scale in _scales(operand, family)]
        if len(scales) > 1:
            return scales
    return [value]
