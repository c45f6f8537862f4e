"""FP8 codes that are joined into one tensor, and the one scale that stands for all of theirs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from fixed_inductor.patterns import BYTES, FP8, Trait, Value, facts, ops, paths

_LARGEST, _SMALLEST = (ops.AMAX, ops.MAXIMUM), (ops.AMIN, ops.MINIMUM)


def keeps_codes(value: Value) -> bool:
    """Whether a node only moves or widens FP8 codes, or reads them as bytes."""
    if value.op is ops.BITCAST:
        return value.example.element_size() == value.operand.example.element_size() == 1
    return paths.rearranges(value)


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
        dtypes = {_fp8_type(paths.trail(part, keeps_codes)) for part in parts}
        if dtypes == {None} and value.dtype in BYTES:
            dtypes = {
                _fp8_type([reader for reader, _ in paths.readers(value, paths.is_view) if reader.op is ops.BITCAST])
            }
        dtype = dtypes.pop()
        return None if dtype is None or dtypes else cls(value, parts, dtype, _dim(value))

    def readers(self) -> Iterator[tuple[Value, list[Value]]]:
        """What does something with the codes, and the path to it."""
        return paths.readers(
            self.value, lambda x: keeps_codes(x) or (x.op is ops.CAST and x.operand.is_float and x.dtype == self.dtype)
        )

    def pieces(self, parts: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        """The parts as FP8 tensors, which `torch.cat` on `dim` joins."""
        codes = [part.to(self.dtype) if part.is_floating_point() else part.view(self.dtype) for part in parts]
        return [q.unsqueeze(self.dim) if q.dim() < len(self.value.shape) else q for q in codes]


def _fp8_type(values: list[Value]) -> torch.dtype | None:
    return next((value.dtype for value in reversed(values) if value.dtype in FP8), None)


def _dim(value: Value) -> int:
    default = 1 if value.spelling == "hstack" and len(value.shape) > 1 else 0
    return int(value.option("dim", default)) % len(value.shape)


def _parts(value: Value) -> list[Value]:
    def continues(part: Value) -> bool:
        return part.op is value.op is ops.CAT and _dim(part) == _dim(value) and len(part.users) == 1

    return [leaf for part in value.operands for leaf in (_parts(part) if continues(part) else [part])]


@dataclass(frozen=True)
class Monomial:
    """`factor * root ** power`, where `power` is 1 or -1."""

    root: Value
    factor: float = 1.0
    power: int = 1

    @classmethod
    def of(cls, value: Value) -> "Monomial":
        product = facts.product(value)
        if list(map(abs, product.powers.values())) != [1] or not product.coefficient:
            return cls(paths.origin(value, paths.keeps_all))
        ((root, power),) = product.powers.items()
        return cls(root, product.coefficient, power)


@dataclass(frozen=True)
class SharedScale:
    """The largest or the smallest of several scales."""

    extreme: Value
    #: One value for each scale, or a single one that holds them all.
    sources: list[Value]
    is_largest: bool

    @classmethod
    def of(cls, value: Value, count: int) -> "SharedScale | None":
        extreme = paths.origin(value, lambda step: paths.is_transparent(step) or step.op is ops.CLAMP)
        family = _LARGEST if extreme.op in _LARGEST else _SMALLEST
        if extreme.op not in family or extreme.numel != 1:
            return None
        sources = [scale for operand in extreme.operands for scale in _scales(operand, family)]
        sources = [source for source in sources if facts.literal(source) is None]  # A constant is a floor.
        is_one_each = [source.numel for source in sources] in ([1] * count, [count])
        return cls(extreme, sources, family == _LARGEST) if is_one_each else None

    @property
    def has_ratios(self) -> bool:
        """Whether the program divides one of the scales by this one or the reverse, which can make up for it."""
        readers = (
            x for x, _ in paths.readers(self.extreme, lambda x: paths.is_transparent(x) or x.op is ops.RECIPROCAL)
        )
        ratios = (facts.product(x).powers for x in readers if x.op in (ops.MUL, ops.DIV) and not x.is_inserted)
        own = {paths.origin(source) for source in self.sources}
        return any(
            len(powers) == 2 and sum(powers.values()) == 0 and not own.isdisjoint(map(paths.origin, powers))
            for powers in ratios
        )

    def is_listed_in(self, value: Value) -> bool:
        """Whether `value` holds each of the scales."""
        return set(_scales(value, ())) == set(self.sources)


def _scales(value: Value, family: Collection[str]) -> list[Value]:
    """The values that a nest of stacks and maximums joins. The maximum of anything else is one scale."""
    source = paths.origin(
        value, lambda step: paths.keeps_all(step) and step.operand.numel == step.numel and step.op is not ops.ITEM
    )
    if source.has(Trait.JOINS) or source.op in (ops.FULL, *family):
        scales = [scale for operand in source.operands for scale in _scales(operand, family)]
        if len(scales) > 1:
            return scales
    return [source if isinstance(source.example, torch.Tensor) else value]
