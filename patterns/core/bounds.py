"""Interval arithmetic: how large a value can be, and whether its dtype holds it exactly."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from fixed_inductor.patterns.core.numbers import estimate, literal
from fixed_inductor.patterns.core.value import FP8, Value, hint
from fixed_inductor.patterns.core.vocabulary import AVERAGE_POOLS
from fixed_inductor.patterns.core.walk import is_transparent, origin, same_elements

_DEPTH = 16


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


def is_exact(value: Value) -> bool:
    """Whether every element is known to have no more digits than the value's floating-point dtype holds."""
    return bounds(value).magnitude <= _grain(value, _DEPTH) * 2 / torch.finfo(value.example.dtype).eps


def _grain(value: Value, depth: int) -> float:
    """A power of two that every element is a multiple of, or 0 if none is known."""
    if (number := estimate(value) if value.op in ("number", "full") else None) is not None:
        numerator, denominator = float(number).as_integer_ratio() if math.isfinite(number) else (0, 1)
        return (numerator & -numerator) / denominator if numerator else math.inf
    whole = 0.0 if value.is_float else 1.0
    if value.op == "arange":
        start, _, step = _range(value)
        return max(whole, min(_grain(start, depth), _grain(step, depth)))
    if not depth or value.op not in ("view", "cast", "neg", "cumsum", "add", "sub", "mul", "div"):
        return whole
    grains = [_grain(operand, (depth - 1) // len(value.operands)) for operand in value.operands]
    if value.op == "div":
        return grains[0] / grains[-1] if grains[-1] == literal(value.operands[1]) else 0.0
    return max(whole, math.prod(grains) if value.op == "mul" else min(grains))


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


def _log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf


def _number(value: Value, operand: Operand) -> Bounds:
    number = hint(value.example)
    return Bounds(number, number) if isinstance(number, int | float) else Bounds()


def _range(arange: Value) -> list[Value]:
    """The start, end and step."""
    args, kwargs = arange.node.args, arange.node.kwargs
    names = ("end",) if len(args) == 1 and "end" not in kwargs else ("start", "end", "step")
    given = {"start": 0, "step": 1, **dict(zip(names, args, strict=False)), **kwargs}
    return [arange.read(given[name]) for name in ("start", "end", "step")]


def _arange(value: Value, operand: Operand) -> Bounds:
    start, end, step = map(estimate, _range(value))
    if start is None or end is None:
        return Bounds()
    return _hull(start, start + step * (math.ceil((end - start) / step) - 1) if step and start != end else end)


def _view(value: Value, operand: Operand) -> Bounds:
    index = value.node.args[-1] if value.node.target is operator.getitem else None
    first = index[0] if isinstance(index, tuple) and index else index
    is_head = isinstance(first, slice) and first.start in (None, 0) and first.step in (None, 1)
    source = origin(value.operand, lambda step: step.op == "cast") if is_head else value
    if source.op == "arange" and len(source.node.args) == 1 and value.shape[0] > 0:
        return Bounds(0, value.shape[0] - 1)
    return operand(0)


def _difference(value: Value, operand: Operand) -> Bounds:
    a, b = operand(0), operand(1)
    left, right = (origin(x) for x in value.operands)
    is_gap = (left.op, right.op) == ("minimum", "maximum") and set(left.operands) == set(right.operands)
    is_shift = right.op == "amax" and origin(right.operand) is left
    return _hull(a.low - b.high, 0 if is_gap or is_shift else a.high - b.low)


def _multiplication(value: Value, operand: Operand) -> Bounds:
    is_square = value.operands[0] is value.operands[1]
    return _product(_absolute(operand(0)), _absolute(operand(1))) if is_square else _product(operand(0), operand(1))


def _quotient(value: Value, operand: Operand) -> Bounds:
    dividend, divisor = value.operands
    size = origin(divisor, lambda step: is_transparent(step) or _only_raises(step))  # A norm, or a largest magnitude.
    if size.op == "amax" and size.operand.op == "abs":
        size = size.operand
    if size.op in ("norm", "abs") and value.shape == dividend.shape and same_elements(size.operand, dividend):
        return Bounds(-1, 1)
    return _product(operand(0), _inverse(operand(1)))


def _only_raises(value: Value) -> bool:
    if value.op == "clamp":
        return literal(value.operands[2]) == math.inf
    return value.op == "add" and (literal(value.operands[1]) or 0) > 0


def _matmul(value: Value, operand: Operand) -> Bounds:
    is_cosine = all(x.op == "normalize" and x.option("p", 2) == 2 for x in map(origin, value.operands))
    return Bounds(-1, 1) if is_cosine else Bounds()


def _standardised(value: Value, operand: Operand) -> Bounds:
    root = math.sqrt(abs(math.prod(value.shape[1:] or value.shape)))
    return Bounds(-root, root) if len(value.operands) == 1 else Bounds()


def _softmax(value: Value, operand: Operand) -> Bounds:
    logits = operand(0)
    return Bounds(_exp(min(logits.low - logits.high, 0)) / max((1, *value.shape)), 1)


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


def _floor_quotient(value: Value, operand: Operand) -> Bounds:
    by = Bounds(*(2.0 ** min(end, 64) for end in operand(1))) if value.op == "rshift" else operand(1)
    low, high = _product(operand(0), _inverse(by))
    is_floor = value.option("rounding_mode", "floor") == "floor" or high >= 0
    return Bounds(low // 1 if math.isfinite(low) else low, high // 1 + (not is_floor) if math.isfinite(high) else high)


def _bitwise(value: Value, operand: Operand) -> Bounds:
    low, high = _union(value, operand)
    return Bounds(0, 2 ** int(high).bit_length() - 1) if low >= 0 and high < math.inf else Bounds()


def _blend(value: Value, operand: Operand) -> Bounds:
    """For ops that give weighted averages of the elements and of zeros."""
    return Bounds() if value.option("mode") in ("bicubic", "lanczos") else _hull(0, *operand(0))


def _rounding(value: Value, operand: Operand) -> Bounds:
    down, up = {"floor": (math.floor,) * 2, "ceil": (math.ceil,) * 2}.get(value.spelling, (math.floor, math.ceil))
    low, high = operand(0)
    return Bounds(down(low) if math.isfinite(low) else low, up(high) if math.isfinite(high) else high)


_BOUNDS: dict[str, Callable[[Value, Operand], Bounds]] = {
    **dict.fromkeys(("cast", "gather", "mean", "amax", "amin", "topk", "sort"), lambda v, x: x(0)),
    **dict.fromkeys(("cat", "stack", "full", "pad", "linspace"), _union),
    **dict.fromkeys(("one_hot", "hardsigmoid"), lambda v, x: Bounds(0, 1)),
    **dict.fromkeys(("rand", "rand_like"), lambda v, x: Bounds(0, 1 - 2**-24)),
    **dict.fromkeys(("floordiv", "rshift"), _floor_quotient),
    **dict.fromkeys(("or", "xor"), _bitwise),
    **dict.fromkeys(("norm", "var", "std", "softplus", "rsqrt"), lambda v, x: Bounds(low=0)),
    **dict.fromkeys(("layer_norm", "rms_norm"), _standardised),
    **dict.fromkeys(("softmax", "softmin"), _softmax),
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "sign", "softsign", "frac"), lambda v, x: Bounds(-1, 1)),
    **dict.fromkeys(("normalize", "cosine_similarity"), lambda v, x: Bounds(-1, 1)),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), lambda v, x: Bounds(high=0)),
    **dict.fromkeys(("triu", "tril", "nan_to_num", "pixel_shuffle", "interpolate", *AVERAGE_POOLS), _blend),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), _blend),
    **dict.fromkeys(("sum", "cumsum"), lambda v, x: _product(x(0), Bounds(*_summed(v)))),
    "number": _number,
    "item": lambda v, x: x(0) if hint(v.example) is None else _number(v, x),
    "arange": _arange,
    "view": _view,
    "matmul": _matmul,
    "dropout": lambda v, x: _hull(0, *(end / (1 - min(_dropped(v), 0.99)) for end in x(0))),
    "sigmoid": _increasing(lambda x: 1 / (1 + _exp(-x))),
    "where": lambda v, x: _union(v, x, first=1),
    "add": lambda v, x: _hull(x(0).low + x(1).low, x(0).high + x(1).high),
    "sub": _difference,
    "neg": lambda v, x: Bounds(-x(0).high, -x(0).low),
    "abs": lambda v, x: _absolute(x(0)),
    "mul": _multiplication,
    "div": _quotient,
    "reciprocal": lambda v, x: _inverse(x(0)),
    "pow": _power,
    "exp": _increasing(_exp),
    "log": _increasing(_log),
    "log2": _increasing(lambda x: _log(x) / math.log(2)),
    "log1p": _increasing(lambda x: _log(1 + x)),
    "sqrt": _increasing(lambda x: math.sqrt(max(x, 0))),
    "round": _rounding,
    "remainder": _remainder,
    "clamp": lambda v, x: Bounds(*(min(max(end, low), high) for end, low, high in zip(x(0), x(1), x(2), strict=True))),
    "maximum": lambda v, x: Bounds(*map(max, x(0), x(1))),
    "minimum": lambda v, x: Bounds(*map(min, x(0), x(1))),
    "and": lambda v, x: Bounds(0, min(ends)) if (ends := [x(i).high for i in (0, 1) if x(i).low >= 0]) else Bounds(),
}


def _dropped(dropout: Value) -> float:
    return (estimate(dropout.read(dropout.option("p", 0.5))) or 0.0) if dropout.option("training", True) else 0.0


def _summed(value: Value) -> tuple[float, float]:
    """The fewest and the most terms in an element of a sum or a running sum."""
    if value.op == "sum":
        return reduced_count(value), reduced_count(value)
    dim = value.option("dim")
    size = value.shape[dim] if isinstance(dim, int) and value.shape else -1
    return 1, size if size >= 0 else math.inf
