"""FP8 codes that are joined into one tensor, and the one scale that stands for all of theirs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fixed_inductor.patterns.core.factors import factors, keeps_all, numel
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.value import FP8, Value, hint
from fixed_inductor.patterns.core.walk import is_transparent, is_view, origin, readers, rearranges, trail

_LARGEST, _SMALLEST = ("amax", "maximum"), ("amin", "minimum")


def keeps_codes(value: Value) -> bool:
    """Whether a node only moves or widens FP8 codes, or reads them as bytes."""
    if value.op == "bitcast":
        return value.example.element_size() == value.operand.example.element_size() == 1
    return rearranges(value) and (value.dtype not in FP8 or value.dtype == value.operand.dtype)


@dataclass(frozen=True)
class Stack:
    value: Value
    #: They hold codes of type `dtype`, as that type, as bytes or widened.
    parts: list[Value]
    dtype: torch.dtype
    #: Counted from the front of the result.
    dim: int

    @classmethod
    def of(cls, value: Value) -> "Stack | None":
        if len(value.operands) < 2:
            return None
        parts = _parts(value)
        dtypes = {_fp8_type(trail(part, keeps_codes)) for part in parts}
        if dtypes == {None} and value.dtype in (torch.uint8, torch.int8):
            dtypes = {_fp8_type([reader for reader, _ in readers(value, is_view) if reader.op == "bitcast"])}
        dtype = dtypes.pop()
        return None if dtype is None or dtypes else cls(value, parts, dtype, _dim(value))

    def readers(self) -> Iterator[tuple[Value, list[Value]]]:
        """What does something with the codes, and the path to it."""
        return readers(self.value, lambda x: keeps_codes(x) or (is_transparent(x) and x.dtype == self.dtype))

    def pieces(self, parts: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        """The parts as FP8 tensors, which `torch.cat` on `dim` joins."""
        codes = [part.to(self.dtype) if part.is_floating_point() else part.view(self.dtype) for part in parts]
        return [q.unsqueeze(self.dim) if q.dim() < len(self.value.shape) else q for q in codes]


def _fp8_type(values: list[Value]) -> torch.dtype | None:
    return next((value.dtype for value in reversed(values) if value.dtype in FP8), None)


def _dim(value: Value) -> int:
    default = 1 if value.spelling == "hstack" and len(value.shape) > 1 else 0
    return hint(value.read(value.option("dim", default)).example) % len(value.shape)


def _parts(value: Value) -> list[Value]:
    def continues(part: Value) -> bool:
        return part.op == value.op == "cat" and _dim(part) == _dim(value) and len(part.users) == 1

    return [leaf for part in value.operands for leaf in (_parts(part) if continues(part) else [part])]


@dataclass(frozen=True)
class Monomial:
    """`factor * root ** power`, where `power` is 1 or -1."""

    root: Value
    factor: float = 1.0
    power: int = 1

    @classmethod
    def of(cls, value: Value) -> "Monomial":
        terms = [(term, power, literal(term)) for term, power in factors(value)]
        variables = [(term, power) for term, power, number in terms if not number]
        if len(variables) != 1:
            return cls(origin(value, keeps_all))
        root, power = variables[0]
        return cls(root, math.prod(number**power for _, power, number in terms if number), power)


@dataclass(frozen=True)
class SharedScale:
    """The largest or the smallest of several scales."""

    extreme: Value
    #: One value for each scale, or a single one that holds them all.
    sources: list[Value]
    is_largest: bool

    @classmethod
    def of(cls, value: Value, count: int) -> "SharedScale | None":
        extreme = origin(value, lambda step: is_transparent(step) or step.op == "clamp")
        family = _LARGEST if extreme.op in _LARGEST else _SMALLEST
        if extreme.op not in family or numel(extreme) != 1:
            return None
        sources = [scale for operand in extreme.operands for scale in _scales(operand, family)]
        sources = [source for source in sources if literal(source) is None]  # A constant is a floor.
        is_one_each = [numel(source) for source in sources] in ([1] * count, [count])
        return cls(extreme, sources, family == _LARGEST) if is_one_each else None

    def is_listed_in(self, value: Value) -> bool:
        """Whether `value` holds each of the scales."""
        return set(_scales(value, ())) == set(self.sources)


def _scales(value: Value, family: tuple[str, ...]) -> list[Value]:
    """The values that a nest of stacks and maximums joins. The maximum of anything else is one scale."""
    source = origin(value, lambda step: keeps_all(step) and numel(step.operand) == numel(step) and step.op != "item")
    if source.op in ("stack", "cat", "full", *family):
        scales = [scale for operand in source.operands for scale in _scales(operand, family)]
        if len(scales) > 1:
            return scales
    return [source if isinstance(source.example, torch.Tensor) else value]
