"""Interval arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple


class Range(NamedTuple):
    """The numbers from `low` to `high`. By default, all of them."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: tuple[float, float]) -> bool:
        return other[0] <= self.low and self.high <= other[1]

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high

    def map(self, increasing: Callable[[float], float]) -> Range:
        return Range(increasing(self.low), increasing(self.high))

    def plus(self, other: Range) -> Range:
        low, high = self.low + other.low, self.high + other.high
        return Range(-math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high)

    def times(self, other: Range) -> Range:
        return hull(*(x * y if x and y else 0 for x in self for y in other))

    def negated(self) -> Range:
        return Range(-self.high, -self.low)

    def absolute(self) -> Range:
        return Range(max(self.low, -self.high, 0), self.magnitude)

    def inverse(self) -> Range:
        return Range() if self.holds(0) else hull(1 / self.low, 1 / self.high)  # A zero may have either sign.


def hull(*numbers: float) -> Range:
    return Range(min(numbers), max(numbers))


def exp(x: float) -> float:
    return math.exp(x) if x < 709 else math.inf


def log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf


def whole(rounding: Callable[[float], float], x: float) -> float:
    """`rounding` to a whole number, which leaves an infinity as it is."""
    return rounding(x) if math.isfinite(x) else x
