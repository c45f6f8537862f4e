"""What is known at compile time about the numbers that a value holds."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fixed_inductor.patterns.core.value import FP8, Value, hint

_DEPTH = 16
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "neg": operator.neg,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
}


def literal(value: Value) -> float | None:
    """The number that every element equals in every call, as the program wrote it: before any rounding."""
    return _fold(value, lambda leaf: leaf.example if leaf.op == "number" else None, _DEPTH)


def estimate(value: Value) -> float | None:
    """Like `literal`, but a scalar input counts as its value in the call being compiled.

    That is evidence for a match. A repair must be right for other values too.
    """

    def observe(leaf: Value) -> Any:
        data = leaf.input.data if leaf.input is not None else None
        return data.item() if data is not None and data.numel() == 1 else hint(leaf.example)

    return _fold(value, observe, _DEPTH)


def _fold(value: Value, leaf: Callable[[Value], Any], depth: int) -> float | None:
    if depth and (value.op in ("view", "item") or (value.op == "cast" and value.is_float)):
        return _fold(value.operand, leaf, depth - 1)
    if depth and value.op == "full":
        return _fold(value.operand, leaf, depth - 1) if len(value.call.operands) == 1 else None
    if depth and value.op in _ARITHMETIC:
        numbers = []
        for operand in value.operands:
            numbers.append(_fold(operand, leaf, depth // 2))
            if numbers[-1] is None:
                return None
        try:
            return _ARITHMETIC[value.op](*numbers)
        except (ArithmeticError, ValueError):
            return None
    number = leaf(value)
    return number if isinstance(number, int | float) else None


def rounded(number: float, dtype: torch.dtype | None) -> float:
    """`number` after a cast to a floating-point dtype."""
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def limits(dtype: torch.dtype | None) -> "Bounds":
    """The finite range of a dtype."""
    assert dtype is not None
    if dtype == torch.bool:
        return Bounds(0, 1)
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return Bounds(info.min, info.max)


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high


def bounds(value: Value) -> Bounds:
    """An interval that holds every element but NaN, in exact arithmetic and at the sizes being compiled."""
    known: dict[Value, Bounds] = {}

    def visit(current: Value, depth: int) -> Bounds:
        if current not in known:
            rule = _BOUNDS.get(current.op) if depth else None
            result = rule(current, lambda i: visit(current.operands[i], depth - 1)) if rule else Bounds()
            if current.dtype == torch.bool or current.is_integer or (current.dtype in FP8 and not rule):
                result = result if result.within(limits(current.dtype)) else limits(current.dtype)
            known[current] = result
        return known[current]

    return visit(value, _DEPTH)


def reduced_count(value: Value) -> float:
    """How many elements a reduction combines into one."""
    before, after = math.prod(value.operand.shape), math.prod(value.shape)
    return before / after if min(value.operand.shape, default=1) > 0 else math.inf


Operand = Callable[[int], Bounds]


def _hull(*numbers: float) -> Bounds:
    finite = [0.0 if math.isnan(number) else number for number in numbers]  # 0 * inf
    return Bounds(min(finite), max(finite))


def _union(value: Value, operand: Operand, first: int = 0) -> Bounds:
    parts = [operand(i) for i in range(first, len(value.call.operands))]
    return _hull(*(end for part in parts for end in part)) if parts else Bounds()


def _product(a: Bounds, b: Bounds) -> Bounds:
    return _hull(*(x * y for x in a for y in b))


def _inverse(a: Bounds) -> Bounds:
    if a.low > 0 or a.high < 0:
        return _hull(1 / a.low, 1 / a.high)
    return Bounds(1 / a.high if a.high else 0.0, math.inf) if a.low == 0 else Bounds()


def _absolute(a: Bounds) -> Bounds:
    return Bounds(max(a.low, -a.high, 0), a.magnitude)


def _increasing(fn: Callable[[float], float]) -> Callable[[Value, Operand], Bounds]:
    return lambda value, operand: Bounds(*map(fn, operand(0)))


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _number(value: Value, operand: Operand) -> Bounds:
    number = hint(value.example)
    return Bounds(number, number) if isinstance(number, int | float) else Bounds()


def _arange(value: Value, operand: Operand) -> Bounds:
    named = [value.node.kwargs[key] for key in ("start", "end") if key in value.node.kwargs]
    ends = [estimate(value.read(argument)) for argument in (*value.node.args[:2], *named)]
    numbers = [end for end in ends if end is not None]
    if len(numbers) != len(ends):
        return Bounds()
    start, end = [0, *numbers][-2:]
    return Bounds(start, end - 1 if value.is_integer else end) if start < end else _hull(start, end)


def _power(value: Value, operand: Operand) -> Bounds:
    base, exponent = operand(0), operand(1)
    if exponent == (2, 2):
        return _product(_absolute(base), _absolute(base))
    if base.low > 0:
        return Bounds(*map(_exp, _product(Bounds(*map(math.log, base)), exponent)))
    if base.low == 0 and exponent.low > 0:
        return Bounds(0, 1 if base.high <= 1 else _exp(math.log(base.high) * exponent.high))
    return Bounds()


def _remainder(value: Value, operand: Operand) -> Bounds:
    top = operand(1).magnitude - value.is_integer
    is_positive = operand(0).low >= 0 if value.spelling == "fmod" else operand(1).low > 0
    return Bounds(0 if is_positive else -top, top)


def _rounding(value: Value, operand: Operand) -> Bounds:
    down, up = {"floor": (math.floor,) * 2, "ceil": (math.ceil,) * 2}.get(value.spelling, (math.floor, math.ceil))
    low, high = operand(0)
    return Bounds(down(low) if math.isfinite(low) else low, up(high) if math.isfinite(high) else high)


_BOUNDS: dict[str, Callable[[Value, Operand], Bounds]] = {
    **dict.fromkeys(("view", "cast", "gather", "mean", "amax", "amin", "item"), lambda v, x: x(0)),
    **dict.fromkeys(("cat", "stack", "full"), _union),
    **dict.fromkeys(("sigmoid", "softmax", "rand", "rand_like"), lambda v, x: Bounds(0, 1)),
    **dict.fromkeys(
        ("sin", "cos", "tanh", "erf", "sign", "normalize", "cosine_similarity"), lambda v, x: Bounds(-1, 1)
    ),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), lambda v, x: Bounds(high=0)),
    **dict.fromkeys(("triu", "tril"), lambda v, x: _hull(0, *x(0))),
    **dict.fromkeys(("sum", "cumsum"), lambda v, x: _product(x(0), Bounds(*_summed(v)))),
    "number": _number,
    "arange": _arange,
    "where": lambda v, x: _union(v, x, first=1),
    "add": lambda v, x: _hull(x(0).low + x(1).low, x(0).high + x(1).high),
    "sub": lambda v, x: _hull(x(0).low - x(1).high, x(0).high - x(1).low),
    "neg": lambda v, x: Bounds(-x(0).high, -x(0).low),
    "abs": lambda v, x: _absolute(x(0)),
    "mul": lambda v, x: _product(x(0), x(1)),
    "div": lambda v, x: _product(x(0), _inverse(x(1))),
    "reciprocal": lambda v, x: _inverse(x(0)),
    "pow": _power,
    "exp": _increasing(_exp),
    "sqrt": _increasing(lambda x: math.sqrt(max(x, 0))),
    "round": _rounding,
    "remainder": _remainder,
    "clamp": lambda v, x: Bounds(*(min(max(end, low), high) for end, low, high in zip(x(0), x(1), x(2), strict=True))),
    "maximum": lambda v, x: Bounds(*map(max, x(0), x(1))),
    "minimum": lambda v, x: Bounds(*map(min, x(0), x(1))),
    "and": lambda v, x: Bounds(0, min(ends)) if (ends := [x(i).high for i in (0, 1) if x(i).low >= 0]) else Bounds(),
}


def _summed(value: Value) -> tuple[float, float]:
    """The fewest and the most terms in an element of a sum or a running sum."""
    if value.op == "sum":
        return reduced_count(value), reduced_count(value)
    dim = value.option("dim", value.node.args[-1])
    size = value.shape[dim] if isinstance(dim, int) and value.shape else -1
    return 1, size if size >= 0 else math.inf
