"""Patterns that read as maths.

    x = Var("x")
    SOFTPLUS = Op(ops.LOG, 1 + Op(ops.EXP, x))

An `Op` matches through views, casts and indexing, and in either operand order where the op commutes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import literal
from fixed_inductor.patterns.analysis.paths import keeps_elements, rearranges, same_elements
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import Value


@dataclass(slots=True)
class Match:
    """The captured values, by name."""

    values: dict[str, Value] = field(default_factory=dict)
    #: For each name, the nodes that were looked through from that value up to the pattern's root.
    steps: dict[str, list[Value]] = field(default_factory=dict)
    #: The values that an `Op` matched or looked through.
    inner: tuple[Value, ...] = ()

    @property
    def root(self) -> Value:
        """What the outermost `Op` matched."""
        return self.inner[0]

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def bind(self, name: str | None, value: Value, steps: list[Value]) -> Match:
        if name is None:
            return self
        return Match({**self.values, name: value}, {**self.steps, name: steps}, self.inner)


_EMPTY = Match()


class Pattern:
    @property
    def anchors(self) -> frozenset[str]:
        """The ops that its root can be."""
        return frozenset()

    @property
    def op_names(self) -> frozenset[str]:
        """Every op that it names."""
        return frozenset()

    def match(self, value: Value) -> Match | None:
        return next(self._matches(value, _EMPTY, []), None)

    def matches_at(self, value: Value) -> Iterable[Match]:
        """Each way in which it matches with `value` itself as the root."""
        return self._matches(value, _EMPTY, []) if value.op in self.anchors else ()

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        raise NotImplementedError

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __neg__(self) -> Pattern:
        return Op(ops.NEG, self) | Op(ops.MUL, self, -1)

    def __add__(self, other: Pattern | float) -> Pattern:
        return Op(ops.ADD, self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Op(ops.SUB, self, other) | Op(ops.ADD, self, -other)

    def __rsub__(self, other: float) -> Pattern:
        return Op(ops.SUB, other, self) | Op(ops.ADD, other, -self)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Op(ops.MUL, self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Op(ops.DIV, self, other) | (self * Op(ops.RECIPROCAL, other))

    def __rtruediv__(self, other: float) -> Pattern:
        inverse = Op(ops.RECIPROCAL, self) | Op(ops.POW, self, -1)
        either = Op(ops.DIV, other, self) | (inverse * other)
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

    `op` is one op, several, or a trait that stands for all the ops that have it. With `direct`, only casts and copies
    are looked through, so that the op's elements are where its reader has them.
    """

    def __init__(
        self,
        op: str | Collection[str] | Trait,
        *operands: Pattern | float,
        name: str | None = None,
        dtype: Collection[torch.dtype] | None = None,
        direct: bool = False,
    ) -> None:
        if isinstance(op, Trait):
            op = [each for each in ops.table() if each.traits & op]
        self.ops = frozenset([op] if isinstance(op, str) else op)
        self.operands = [_constant(x) if isinstance(x, int | float) else x for x in operands]
        self.name, self.dtype = name, dtype
        self.through = keeps_elements if direct else rearranges

    @property
    def anchors(self) -> frozenset[str]:
        return self.ops

    @property
    def op_names(self) -> frozenset[str]:
        return self.ops.union(*(operand.op_names for operand in self.operands))

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        steps: list[Value] = []
        while value.op not in self.ops and self.through(value):
            steps.insert(0, value)
            value = value.operand
        if value.op not in self.ops or (self.dtype is not None and value.dtype not in self.dtype):
            return
        operands, above = value.operands, steps + above
        match = Match(match.values, match.steps, (*match.inner, value, *steps)).bind(self.name, value, above)
        if not self.operands:
            yield match
        elif len(operands) >= len(self.operands):
            for order in (operands, operands[::-1]) if value.has(Trait.COMMUTES) else (operands,):
                yield from self._match_each(self.operands, order, match, above)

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

    @property
    def anchors(self) -> frozenset[str]:
        return self.first.anchors | self.second.anchors

    @property
    def op_names(self) -> frozenset[str]:
        return self.first.op_names | self.second.op_names

    def matches_at(self, value: Value) -> Iterable[Match]:
        return chain(self.first.matches_at(value), self.second.matches_at(value))

    def _matches(self, value: Value, match: Match, above: list[Value]) -> Iterator[Match]:
        yield from self.first._matches(value, match, above)
        yield from self.second._matches(value, match, above)


def _constant(number: float) -> Pattern:
    return Var(where=lambda value: literal(value) == number)
