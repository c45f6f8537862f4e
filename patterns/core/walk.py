"""Looks through the nodes that only move or retype data."""

import math
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from fixed_inductor.patterns.core.value import Value, hint

Through = Callable[[Value], bool]

#: Ops whose result depends on their arguments alone.
_REPEATABLE = {"add", "sub", "mul", "div", "neg", "abs", "clamp", "exp", "sigmoid", "tanh", "gelu", "silu", "softmax"}
_REPEATABLE |= {"log_softmax", "view", "cast", "pad", "amax", "sum", "mean", "matmul"}


def is_view(value: Value) -> bool:
    return value.op == "view" or (value.op == "cast" and value.dtype == value.operand.dtype)


def is_transparent(value: Value) -> bool:
    """A view, or a cast from one floating-point dtype to another."""
    return is_view(value) or (value.op == "cast" and value.is_float and value.operand.is_float)


def rearranges(value: Value) -> bool:
    """A transparent node, or a pick of elements by integer index."""
    return is_transparent(value) or (value.op == "gather" and all(x.is_integer for x in value.operands[1:]))


def trail(value: Value, through: Through = is_transparent) -> list[Value]:
    """The values from the one that made the data, through first operands, to `value`."""
    steps = [value]
    while through(steps[-1]):
        steps.append(steps[-1].operand)
    return steps[::-1]


def origin(value: Value, through: Through = is_transparent) -> Value:
    """The value that made the data."""
    return trail(value, through)[0]


def readers(value: Value, through: Through = is_transparent, limit: int = 64) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that does something with the data, and the trail from `value` to the operand that it reads.

    Whatever reads the end of a trail that is `limit` long counts as doing something.
    """
    pending, seen = [[value]], {value}
    while pending:
        steps = pending.pop()
        for user in steps[-1].users:
            if len(steps) >= limit or not through(user):
                yield user, steps
            elif user not in seen:
                seen.add(user)
                pending.append([*steps, user])


def is_mask(value: Value) -> bool:
    """Whether the value is a boolean or one-hot tensor, or a cast of one."""
    source = origin(value, lambda step: step.op in ("view", "cast") and step.dtype != torch.bool)
    return source.dtype == torch.bool or source.op == "one_hot"


def keeps_elements(value: Value) -> bool:
    """A transparent node that leaves every element in its place."""
    return is_transparent(value) and (value.op == "cast" or value.spelling in ("clone", "contiguous", "alias"))


def same_elements(a: Value, b: Value, depth: int = 3) -> bool:
    """Whether two values are equal element by element, apart from rounding. The same call made twice counts."""
    a, b = (origin(x, lambda step: keeps_elements(step) or step.spelling == "detach") for x in (a, b))
    if a is b or a.op == b.op == "number":
        return a is b or (isinstance(a.example, int | float) and a.example == b.example)
    if not depth or a.op not in _REPEATABLE or (a.op, a.spelling) != (b.op, b.spelling):
        return False
    if len(a.operands) != len(b.operands) or (a.op == "cast" and a.dtype != b.dtype):
        return False
    pairs = zip(a.operands, b.operands, strict=True)
    return _settings(a) == _settings(b) and a.shape == b.shape and all(same_elements(*x, depth - 1) for x in pairs)


def _settings(value: Value) -> list[object]:
    arguments = map(value.read, tree_leaves((value.node.args, value.node.kwargs)))
    return [hint(argument.example) for argument in arguments if argument.tensor is None]


def share_data(a: Value, b: Value, limit: int = 24) -> bool:
    """Whether two values are computed from a common floating-point tensor, close by."""
    return not {value for value in a.ancestors(limit) if value.is_float}.isdisjoint(b.ancestors(limit))


def is_screened(reader: Value, value: Value) -> bool:
    """Whether `reader` is a `where` that tests the data behind `value`, and so drops its singular elements."""
    return reader.op == "where" and share_data(reader.operand, value, 8)


def is_probed(value: Value) -> bool:
    """Whether code downstream looks for infinities or NaNs, and so expects them."""
    return any(x.op in _PROBES or x.spelling in _PROBES or _is_range_test(x) for x in value.descendants(32))


_PROBES = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num", "nan_to_num_", "fmax", "fmin"}
_PROBES |= {"nanmean", "nansum", "nanmedian", "nanquantile", "_amp_foreach_non_finite_check_and_unscale_"}
_EXTREMES = (math.inf, -math.inf, torch.finfo(torch.float16).max)


def _is_range_test(value: Value) -> bool:
    arguments = value.node.args
    if value.op not in ("eq", "ne", "lt", "le", "gt", "ge") or len(arguments) != 2:
        return False
    return arguments[0] is arguments[1] or arguments[1] in _EXTREMES
