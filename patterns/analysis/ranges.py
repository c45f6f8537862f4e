"""What can a value be? One stored range for each value, one transfer function for each op, anything for the rest.

A range holds every element but NaN. It allows for rounding each result to its dtype and for keeping it wider, as a
fused kernel does, but not for the last digits of a long sum or of a library function.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import limits, literal, rounded
from fixed_inductor.patterns.analysis.intervals import Range, exp, hull, log, whole
from fixed_inductor.patterns.analysis.paths import (
    is_transparent,
    keeps_elements,
    origin,
    reduced_dims,
    reduction_over,
    same_elements,
)
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.value import FP8, Value, hint


@stored
def range_of(value: Value, is_sampled: bool) -> Range:
    """For every call, or else for the sizes and Python scalars of the call being compiled."""
    return _in_dtype(_exact_range(value, is_sampled), value)


def may_wrap(value: Value, is_sampled: bool = True) -> bool:
    """Whether an integer's exact result can lie outside its dtype, given the ranges of its operands."""
    return value.is_integer and not (_exact_range(value, is_sampled) or Range()).within(limits(value.dtype))


def turns(index: Value, is_sampled: bool = True) -> float:
    """The most times that a kernel's loop runs, given its index. Infinite if that is not known."""
    if index.op is not ops.LOOP_INDEX:
        return math.inf
    start, end, step = (range_of(x, is_sampled) for x in index.operands)
    if step.holds(0):
        return math.inf
    length = end.high - start.low if step.low > 0 else start.high - end.low
    return max(whole(math.ceil, length / step.absolute().low), 0)


def increment(loop: Value) -> tuple[Value, int] | None:
    """What each turn adds to a variable that a loop carries, and the sign that it is added with."""
    following = loop.operands[1]
    if following.op is ops.ADD and loop in following.operands:
        return following.operands[following.operand is loop], 1
    return (following.operands[1], -1) if following.op is ops.SUB and following.operand is loop else None


def _exact_range(value: Value, is_sampled: bool) -> Range | None:
    transfer = TRANSFERS.get(value.computes)
    return transfer(_Call(value, is_sampled)) if transfer else None


def reduced_count(reduction: Value, shape: tuple[int, ...] | None = None) -> float:
    """How many elements a reduction combines into one, in the call being compiled. Infinite if that is not known."""
    shape = reduction.operand.shape if shape is None else shape
    sizes = [shape[dim] for dim in reduced_dims(reduction)] if shape else []
    return math.inf if min(sizes, default=0) < 0 else math.prod(sizes)


def _in_dtype(exact: Range | None, value: Value) -> Range:
    dtype = value.dtype
    if dtype is None:
        return exact or Range()
    if dtype.is_complex:
        return Range()
    if not dtype.is_floating_point:
        truncated = (exact or Range()).map(partial(whole, math.trunc))
        return truncated if dtype != torch.bool and truncated.within(limits(dtype)) else Range(*limits(dtype))
    if dtype in FP8 and dtype != torch.float8_e5m2:  # These have no infinity. A cast saturates or gives NaN.
        low, high = limits(dtype)
        exact = (exact or Range()).map(lambda end: min(max(end, low), high))
    if exact is None or (dtype.itemsize == 1 and dtype not in FP8):
        return Range()
    return hull(*exact, *exact.map(partial(rounded, dtype=dtype)))


class _Call:
    """What a transfer function is given. `call[i]` is the range of operand i."""

    def __init__(self, value: Value, is_sampled: bool) -> None:
        self.value, self.is_sampled = value, is_sampled

    def __getitem__(self, index: int) -> Range:
        return self.of(self.value.operands[index])

    def of(self, value: Value) -> Range:
        return range_of(value, self.is_sampled)

    def option(self, name: str, default: float) -> Range:
        return self.of(self.value.read(self.value.option(name, default)))

    def shape(self, value: Value) -> tuple[int, ...]:
        return value.shape if self.is_sampled else value.static_shape

    @property
    def count(self) -> float:
        return reduced_count(self.value, self.shape(self.value.operand))


# Constants and inputs.


def _number(call: _Call) -> Range:
    example = call.value.example
    if isinstance(example, torch.SymInt | torch.SymFloat) and not call.is_sampled:
        symbol: Any = example.node
        known = symbol.shape_env.bound_sympy(symbol.expr)
        return Range(float(known.lower), float(known.upper))
    number = hint(example) if call.is_sampled else example
    return Range(number, number) if isinstance(number, int | float) and not math.isnan(number) else Range()


def _item(call: _Call) -> Range:
    return _number(call) if call.is_sampled and hint(call.value.example) is not None else call[0]


def _steps(call: _Call) -> Range:
    start, end, step = call[0], call[1], call[2]
    if all(each.low == each.high and math.isfinite(each.low) for each in (start, end, step)) and step.low:
        return hull(start.low, start.low + step.low * max(math.ceil((end.low - start.low) / step.low) - 1, 0))
    return hull(*start, *end)


def _program(call: _Call) -> Range:
    """A launch gives the number of programs on an axis as the option "count", if it is known."""
    fewest, most = call.option("count", math.nan)
    most = min(max(most, 1), 2**31 - 1)
    return Range(max(fewest, 1), most) if call.value.op is ops.NUM_PROGRAMS else Range(0, most - 1)


# Moves.


def _union(call: _Call) -> Range:
    ends = [end for part in call.value.data for end in call.of(part)]
    return hull(*ends) if ends else Range()


def _view(call: _Call) -> Range:
    """The head of a range of positions is shorter than the whole."""
    value, index = call.value, call.value.option("index")
    first = index[0] if isinstance(index, tuple | list) and index else index
    if isinstance(first, slice) and first.start in (None, 0) and first.step in (None, 1):
        source, length = origin(value.operand, keeps_elements), call.shape(value)[0]
        source = source.operand if source.op is ops.CAST and call.of(source) == call.of(source.operand) else source
        if source.op is ops.ARANGE and [literal(x) for x in source.operands[::2]] == [0, 1] and length > 0:
            return Range(0, length - 1)
    return call[0]


def _mutated(call: _Call) -> Range:
    writer = call.value.operands[-1]
    gives_its_result = writer.computes is not writer.op or writer.op is ops.SETITEM
    targets = [x for x in writer.operands if x.storage == call.value.storage]
    return _union(call) if gives_its_result and all(x.dtype == call.value.dtype for x in targets) else Range()


def _loop(call: _Call) -> Range:
    """A counter goes as far as the turns take it. Any other end that moves in one turn may go anywhere."""
    value = call.value
    if value.is_integer and (step := increment(value)) and value not in step[0].ancestors():
        return call[0].plus(call.of(step[0]).times(hull(0, step[1] * turns(value.loops[-1], call.is_sampled))))

    def widened(guess: Range) -> Range:
        low, high = call[1]
        moved = Range(guess.low if low >= guess.low else -math.inf, guess.high if high <= guess.high else math.inf)
        return _in_dtype(moved, call.value)

    result: Range = call.value.flow.memo.fixed_point(_in_dtype(call[0], call.value), widened)
    return result


def _nan_to_num(call: _Call) -> Range:
    if not call.value.is_float:
        return call[0]
    lowest, highest = limits(call.value.dtype)
    low, high = call[0]
    ends = [*call.option("nan", 0), max(low, lowest), min(high, highest)]
    ends += call.option("neginf", lowest) if low < lowest else ()
    ends += call.option("posinf", highest) if high > highest else ()
    return hull(*ends)


def _clamp(call: _Call) -> Range:
    return Range(*(min(max(end, low), high) for end, low, high in zip(call[0], call[1], call[2], strict=True)))


# Arithmetic.


def _difference(call: _Call) -> Range:
    low, high = call[0].plus(call[1].negated())
    left, right = (origin(x, keeps_elements) for x in call.value.operands)
    is_gap = (left.op, right.op) == (ops.MINIMUM, ops.MAXIMUM) and set(left.operands) == set(right.operands)
    top = reduction_over(right)
    is_shift = top is not None and top.op is ops.AMAX and same_elements(top.operand, left)
    return Range(min(low, 0), min(high, 0)) if is_gap or is_shift else Range(low, high)


def _multiplication(call: _Call) -> Range:
    left, right = call.value.operands
    return call[0].absolute().times(call[1].absolute()) if left is right else call[0].times(call[1])


def _quotient(call: _Call) -> Range:
    dividend, divisor = call.value.operands
    size = reduction_over(divisor, _only_raises)
    if size is not None and size.op is ops.AMAX:
        size = size.operand
    is_size = size is not None and (size.op is ops.ABS or (size.op is ops.NORM and _order(size) > 0))
    if size is not None and is_size and same_elements(size.operand, dividend):
        return Range(-1, 1)
    return call[0].times(call[1].inverse())


def _only_raises(value: Value) -> bool:
    if value.op is ops.CLAMP:
        return literal(value.operands[2]) == math.inf and value.shape == value.operand.shape
    return value.op is ops.ADD and (literal(value.operands[1]) or 0) > 0 and value.shape == value.operand.shape


def _order(norm: Value) -> float:
    order = norm.option("p", 2)
    return 2 if isinstance(order, str) else literal(norm.read(order)) or 0


def _power(call: _Call) -> Range:
    base, exponent = call[0], call[1]
    if exponent == (2, 2):
        return base.absolute().times(base.absolute())
    if base.low > 0:
        powers = base.map(log).times(exponent).map(exp)
    elif base.low == 0 and exponent.low > 0:
        powers = Range(0, 1 if base.high <= 1 else exp(log(base.high) * exponent.high))
    else:
        return Range()
    return Range(whole(math.floor, powers.low) - 1, powers.high + 1) if call.value.is_integer else powers


def _remainder(call: _Call) -> Range:
    top = call[1].magnitude - call.value.is_integer
    is_positive = call[0].low >= 0 if call.value.spelling == "fmod" else call[1].low > 0
    return Range(0 if is_positive else -top, top) if top >= 0 else Range()


def _floor_quotient(call: _Call, divisor: Range) -> Range:
    if divisor.holds(0) or math.isinf(divisor.magnitude + call[0].magnitude):
        return call[0].times(divisor.inverse()).plus(Range(-1, 1))
    floors = [x // y for x in call[0] for y in divisor]
    truncates = call.value.option("rounding_mode") == "trunc"
    return Range(min(floors), max(floors) + (truncates and max(floors) < 0))


def _shift(call: _Call) -> Range:
    return _floor_quotient(call, call[1].map(lambda n: 2 ** int(n))) if call[1].within((0, 63)) else Range()


def _shift_left(call: _Call) -> Range:
    return call[0].times(call[1].map(lambda n: 2 ** int(n))) if call[1].within((0, 63)) else Range()


def _ceiling_quotient(call: _Call) -> Range:
    """Triton adds the divisor less one, which may wrap, and then truncates."""
    (low, high), (least, most) = call[0], call[1]
    is_plain = low >= 0 and least > 0 and high + most <= limits(call.value.dtype or torch.int32)[1]
    return Range(-(-low // most), -(-high // least)) if is_plain else Range()


def _bits(call: _Call) -> Range:
    low, high = _union(call)
    return Range(0, 2 ** int(high).bit_length() - 1) if low >= 0 and high < math.inf else Range()


def _masked_bits(call: _Call) -> Range:
    ends = [each.high for each in (call[0], call[1]) if each.low >= 0]
    return Range(0, min(ends)) if ends else Range()


def _rounding(call: _Call) -> Range:
    down = math.ceil if call.value.spelling == "ceil" else math.floor
    up = math.floor if call.value.spelling == "floor" else math.ceil
    return Range(whole(down, call[0].low), whole(up, call[0].high))


def _dropout(call: _Call) -> Range:
    if not call.value.option("training", True):
        return call[0]
    kept = call.option("p", 0.5).negated().plus(Range(1, 1))
    return hull(0, *call[0].times(kept.inverse()))


# Reductions and products.


def _sum(call: _Call) -> Range:
    if call.value.is_integer and call.value.operand.is_float:  # Each term is truncated first.
        return Range()
    fewest = 0 if math.isinf(call.count) else 1 if call.value.op is ops.CUMSUM else call.count
    return call[0].times(hull(fewest, call.count))


def _blend(call: _Call) -> Range:
    """For ops that give weighted averages of the elements and of zeros."""
    return Range() if call.value.option("mode") in ("bicubic", "lanczos") else hull(0, *call[0])


def _softmax(call: _Call) -> Range:
    spread = call[0].plus(call[0].negated())
    return Range(exp(min(spread.low, 0)) / max(call.count, 1), 1)


def _standardised(call: _Call) -> Range:
    sizes = call.shape(call.value)[-len(call.value.option("normalized_shape")) :]
    root = math.sqrt(math.prod(sizes)) if min(sizes) >= 0 and len(call.value.operands) == 1 else math.inf
    return Range(-root, root)


def _matmul(call: _Call) -> Range:
    """Unit vectors give cosines, if each lies along the dimension that is contracted."""
    value = call.value
    second = {"matmul": -2, "mm": -2, "bmm": -2, "linear": -1}.get(value.spelling)
    if second is None or len(value.operands) != 2:
        return Range()
    a, b = value.operands
    return Range(-1, 1) if _is_unit(a, -1) and _is_unit(b, second if len(b.shape) > 1 else -1) else Range()


def _is_unit(value: Value, dim: int) -> bool:
    view = origin(value, lambda step: step.op is ops.CAST and is_transparent(step))
    source = origin(
        view, lambda step: step.has(Trait.PERMUTES | Trait.KEEPS_ORDER) and step.storage == step.operand.storage
    )
    if (along := _unit_dim(source)) is None:
        return False
    return (view.shape[dim], view.strides[dim]) == (source.shape[along], source.strides[along])


def _unit_dim(value: Value) -> int | None:
    """The dimension along which `normalize`, or a division by their own length, has made unit vectors."""
    if value.op is ops.NORMALIZE:
        along = value.option("dim", 1)
        return along if _order(value) == 2 and isinstance(along, int) else None
    norm = reduction_over(value.operands[1], _only_raises) if value.op is ops.DIV else None
    if norm is None or norm.op is not ops.NORM or _order(norm) != 2 or not same_elements(norm.operand, value.operand):
        return None
    dims = reduced_dims(norm)
    return dims[0] if len(dims) == 1 and value.shape == value.operand.shape else None


def _always(low: float, high: float) -> Callable[[_Call], Range]:
    return lambda call: Range(low, high)


def _increasing(function: Callable[[float], float]) -> Callable[[_Call], Range]:
    return lambda call: call[0].map(function)


#: The transfer function of each op. It gives the exact result's range, before that is put in a dtype.
TRANSFERS: dict[Operator, Callable[[_Call], Range]] = {
    **{op: _union for op in ops.table() if op.traits & (Trait.MOVES | Trait.PICKS)},
    **{op: _blend for op in ops.table() if op.traits & Trait.AVERAGES},
    **dict.fromkeys((ops.CAST, ops.FULL, ops.LINSPACE, ops.MEAN, ops.FMAX, ops.FMIN, ops.BRANCH), _union),
    **dict.fromkeys((ops.ONE_HOT, ops.EYE, ops.HARDSIGMOID), _always(0, 1)),
    **dict.fromkeys(
        (ops.RAND, ops.RAND_LIKE), lambda call: Range(0, 1 - torch.finfo(call.value.example.dtype).eps / 2)
    ),
    **dict.fromkeys((ops.NORM, ops.VAR, ops.STD, *ops.DISTANCES), _always(0, math.inf)),
    **dict.fromkeys((ops.SIN, ops.COS, ops.TANH, ops.ERF, ops.SIGN, ops.SOFTSIGN, ops.FRAC), _always(-1, 1)),
    **dict.fromkeys((ops.LOG_SOFTMAX, ops.LOG_SIGMOID), _always(-math.inf, 0)),
    **dict.fromkeys((ops.LAYER_NORM, ops.RMS_NORM), _standardised),
    **dict.fromkeys((ops.SOFTMAX, ops.SOFTMIN), _softmax),
    **dict.fromkeys((ops.SUM, ops.CUMSUM), _sum),
    **dict.fromkeys((ops.OR, ops.XOR), _bits),
    **dict.fromkeys((ops.ARANGE, ops.LOOP_INDEX), _steps),
    **dict.fromkeys((ops.PROGRAM_ID, ops.NUM_PROGRAMS), _program),
    ops.NUMBER: _number,
    ops.INPUT: _number,
    ops.ITEM: _item,
    ops.VIEW: _view,
    ops.MUTATED: _mutated,
    ops.LOOP: _loop,
    ops.NAN_TO_NUM: _nan_to_num,
    ops.CLAMP: _clamp,
    ops.MAXIMUM: lambda call: Range(*map(max, call[0], call[1])),
    ops.MINIMUM: lambda call: Range(*map(min, call[0], call[1])),
    ops.ADD: lambda call: call[0].plus(call[1]),
    ops.SUB: _difference,
    ops.NEG: lambda call: call[0].negated(),
    ops.ABS: lambda call: call[0].absolute(),
    ops.MUL: _multiplication,
    ops.DIV: _quotient,
    ops.RECIPROCAL: lambda call: call[0].inverse(),
    ops.POW: _power,
    ops.REMAINDER: _remainder,
    ops.FLOORDIV: lambda call: _floor_quotient(call, call[1]),
    ops.RSHIFT: _shift,
    ops.LSHIFT: _shift_left,
    ops.CDIV: _ceiling_quotient,
    ops.AND: _masked_bits,
    ops.ROUND: _rounding,
    ops.SQRT: _increasing(lambda x: math.sqrt(max(x, 0))),
    ops.RSQRT: lambda call: call[0].map(math.sqrt).inverse() if call[0].low > 0 else Range(),
    ops.EXP: _increasing(exp),
    ops.EXP2: _increasing(lambda x: 2.0**x if x < 1024 else math.inf),
    ops.LOG: _increasing(log),
    ops.LOG2: _increasing(lambda x: math.log2(x) if x > 0 else -math.inf),
    ops.LOG1P: _increasing(lambda x: math.log1p(x) if x > -1 else -math.inf),
    ops.SIGMOID: _increasing(lambda x: 1 / (1 + exp(-x))),
    ops.SOFTPLUS: lambda call: (
        Range(low=0) if min(call.option("beta", 1).low, call.option("threshold", 20).low) > 0 else Range()
    ),
    ops.DROPOUT: _dropout,
    ops.INTERPOLATE: _blend,
    ops.NORMALIZE: lambda call: Range(-1, 1) if _order(call.value) > 0 else Range(),
    ops.COSINE_SIMILARITY: _always(-1, 1),
    ops.MATMUL: _matmul,
}
