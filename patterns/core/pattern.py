"""Patterns that read as maths.

    x = Var("x")
    SOFTPLUS = Op("log", 1 + Op("exp", x))

An `Op` matches through views, casts and indexing, and in either operand order where the op commutes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch

from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import keeps_elements, rearranges, same_elements, trail

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


@dataclass(frozen=True)
class Match:
    """The captured values, by name."""

    values: dict[str, Value] = field(default_factory=dict)
    #: For each name, the nodes that were looked through from that value up to the pattern's root.
    steps: dict[str, list[Value]] = field(default_factory=dict)
    #: The values that an `Op` matched or looked through.
    inner: tuple[Value, ...] = ()

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def bind(self, name: str | None, value: Value, steps: list[Value]) -> Match:
        if name is None:
            return self
        return Match({**self.values, name: value}, {**self.steps, name: steps}, self.inner)


class Pattern:
    def match(self, value: Value) -> Match | None:
        return next(self._matches(value, Match(), []), None)

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        raise NotImplementedError

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __neg__(self) -> Pattern:
        return Op("neg", self) | Op("mul", self, -1)

    def __add__(self, other: Pattern | float) -> Pattern:
        return Op("add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Op("sub", self, other) | Op("add", self, -other)

    def __rsub__(self, other: float) -> Pattern:
        return Op("sub", other, self) | Op("add", other, -self)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Op("mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Op("div", self, other) | (self * Op("reciprocal", other))

    def __rtruediv__(self, other: float) -> Pattern:
        inverse = Op("reciprocal", self) | Op("pow", self, -1)
        either = Op("div", other, self) | (inverse * other)
        return either | inverse if other == 1 else either

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class Var(Pattern):
    """Captures any operand that `where` accepts. A second use of the name must see the same elements."""

    name: str | None = None
    where: Callable[[Value], object] = lambda value: True

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        if self.name in match.values:
            if same_elements(match[self.name], value):
                yield match
        elif self.where(value):
            yield match.bind(self.name, value, above)


class Op(Pattern):
    """Matches an op whose first operands match `operands`. A number matches a constant of that value.

    With `direct`, only casts and copies are looked through, so that the op's elements are where its reader has them.
    """

    def __init__(
        self,
        op: str | Collection[str],
        *operands: Pattern | float,
        name: str | None = None,
        dtype: Collection[torch.dtype] | None = None,
        direct: bool = False,
    ) -> None:
        self.ops = {op} if isinstance(op, str) else set(op)
        self.operands = [_constant(x) if isinstance(x, int | float) else x for x in operands]
        self.name, self.dtype = name, dtype
        self.through = keeps_elements if direct else rearranges

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        value, *steps = trail(value, lambda step: step.op not in self.ops and self.through(step))
        if value.op not in self.ops or (self.dtype is not None and value.dtype not in self.dtype):
            return
        operands, above = value.operands, steps + above
        match = Match(match.values, match.steps, (*match.inner, value, *steps))
        if len(operands) >= len(self.operands):
            for order in (operands, operands[::-1]) if value.op in _COMMUTATIVE else (operands,):
                yield from self._match_each(self.operands, order, match.bind(self.name, value, above), above)

    def _match_each(
        self, patterns: list[Pattern], operands: list[Value], match: Match, above: list[Value]
    ) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for partial in patterns[0]._matches(operands[0], match, above):
            yield from self._match_each(patterns[1:], operands[1:], partial, above)


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        yield from self.first._matches(value, match, above)
        yield from self.second._matches(value, match, above)


def _constant(number: float) -> Pattern:
    return Var(where=lambda value: literal(value) == number)
