"""Follows data through the ops that only move or retype it. A walk ends where its `through` says, and nowhere else."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import FP8, Value, reach

Through = Callable[[Value], object]

# What a walk may look through, from the strictest to the widest.


def keeps_elements(value: Value) -> bool:
    """A copy or a rounding, which leaves every element in its place and passes gradients."""
    return is_transparent(value) and (
        value.op is not ops.VIEW or (value.has(Trait.KEEPS_PLACE) and not value.has(Trait.DETACHES))
    )


def keeps_order(value: Value) -> bool:
    """A reshape, a copy or a rounding."""
    return is_transparent(value) and (value.op is not ops.VIEW or value.has(Trait.KEEPS_ORDER))


def is_view(value: Value) -> bool:
    """A view, or a cast that changes no dtype."""
    return value.op is ops.VIEW or (value.op is ops.CAST and value.dtype == value.operand.dtype)


def is_transparent(value: Value) -> bool:
    """A view, dropout that is off, or a rounding. A cast to FP8 quantizes, and is none."""
    if value.op is ops.DROPOUT:
        return not value.option("p", 0.5) or not value.option("training", True)
    if value.op is not ops.CAST:
        return value.op is ops.VIEW
    dtype, source = value.dtype, value.operand
    return dtype == source.dtype or (value.is_float and source.is_float and dtype not in FP8)


def keeps_all(value: Value) -> bool:
    """A transparent op that passes on every element of its operand, or the reading of a scalar."""
    if not is_transparent(value):
        return value.op is ops.ITEM
    is_piece = value.spelling == "getitem" and value.operand.op is ops.VIEW
    return not is_piece and value.operand.numel <= value.numel


def rearranges(value: Value) -> bool:
    """A transparent op, a diagonal, or a pick of elements by integer index."""
    if value.op is ops.GATHER:
        return all(index.is_integer for index in value.selectors)
    return is_transparent(value) or (value.op is ops.DIAG and len(value.shape) == 1)


def within_layer(value: Value) -> bool:
    """Anything but a matmul, a convolution or attention, behind which data is other data."""
    return not value.has(Trait.CONTRACTS)


# Walks.


def trail(value: Value, through: Through = is_transparent) -> list[Value]:
    """The values from the one that made the data, through first operands, to `value`."""
    steps = [value]
    while through(steps[-1]):
        steps.append(steps[-1].operand)
    return steps[::-1]


def origin(value: Value, through: Through = is_transparent) -> Value:
    """The value that made the data."""
    while through(value):
        value = value.operand
    return value


def upstream(value: Value, through: Through = within_layer) -> Iterator[Value]:
    """`value` and the tensors that it is computed from, nearest first, up to the first that `through` refuses."""
    return reach([value], lambda step: (x for x in step.operands if x.op is not ops.NUMBER) if through(step) else ())


def readers(value: Value, through: Through = is_transparent) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that does something with the data, and a trail from `value` to the operand that it reads."""
    pending, seen = [[value]], {value}
    for steps in pending:
        for user in steps[-1].users:
            if not through(user):
                yield user, steps
            elif user not in seen:
                seen.add(user)
                pending.append([*steps, user])


def is_returned(value: Value) -> bool:
    """Whether the caller gets the value's memory."""
    return any(reader.op is ops.OUTPUT for reader, _ in readers(value, is_view))


# Relations between values.


def is_computed_from(value: Value, source: Value, through: Through = within_layer) -> bool:
    if ops.NUMBER in (value.op, source.op):
        return value is source
    return source in upstream(value, lambda step: not step < source and through(step))


def shares_data(a: Value, b: Value) -> bool:
    """Whether two values are computed from a common tensor that is no mask, with no layer in between."""
    sources = {value for value in upstream(a) if value.dtype not in (None, torch.bool)}
    if not sources or b.op is ops.NUMBER:
        return False
    earliest = min(sources)
    return not sources.isdisjoint(upstream(b, lambda step: not step < earliest and within_layer(step)))


def same_elements(a: Value, b: Value, *, exactly: bool = False, with_gradients: bool = False) -> bool:
    """Whether two values are equal element by element in every call. The same call made twice counts.

    Rounding is ignored, unless they must be equal `exactly`. So is a `detach`, unless one is to stand in for the
    other `with_gradients`.
    """

    def is_copy(step: Value) -> bool:
        keeps = step.has(Trait.KEEPS_PLACE) or (keeps_elements(step) and (is_view(step) or not exactly))
        return keeps and (not with_gradients or step.requires_grad == step.operand.requires_grad)

    pending, seen = [(a, b)], set()
    while pending:
        x, y = (origin(value, is_copy) for value in pending.pop())
        if x is not y and (x, y) not in seen:
            if not _is_same_call(x, y) or (with_gradients and x.requires_grad != y.requires_grad):
                return False
            seen.add((x, y))
            pending += zip(x.operands, y.operands, strict=True)
    return True


def _is_same_call(a: Value, b: Value) -> bool:
    if a.op is not b.op or a.op.is_opaque or a.has(Trait.UNREPEATABLE):
        return False
    if a.op is ops.NUMBER:
        return _setting(a) == _setting(b)
    if a.shape != b.shape or len(a.operands) != len(b.operands):
        return False
    if a.op is ops.CAST:
        return a.dtype == b.dtype
    return a.spelling == b.spelling and _setting(a.options) == _setting(b.options)


def _setting(option: Any) -> Any:
    """An option in a form that compares with no guard on a symbol."""
    if isinstance(option, dict):
        return {name: _setting(each) for name, each in option.items()}
    if isinstance(option, list | tuple):
        return [_setting(each) for each in option]
    if isinstance(option, slice):
        return _setting((option.start, option.stop, option.step))
    if isinstance(option, Value) and option.op is ops.NUMBER:
        return option.example if isinstance(option.example, int | float) else str(option.example)
    return option


def is_mask(value: Value) -> bool:
    """Whether the value is a boolean or one-hot tensor, or a cast of one."""
    source = origin(value, lambda step: step.op in (ops.VIEW, ops.CAST) and step.dtype != torch.bool)
    return source.dtype == torch.bool or source.op is ops.ONE_HOT


def reduced_dims(reduction: Value) -> list[int]:
    """The dimensions of its operand that a reduction runs along."""
    rank, dim = len(reduction.operand.shape), reduction.option("dim", ())
    return sorted(each % max(rank, 1) for each in ([dim] if isinstance(dim, int) else dim or range(rank)))


def reduction_over(value: Value, through: Through = lambda step: False) -> Value | None:
    """The reduction that `value` is, if it broadcasts each result back over the elements which that came from.

    `through` names further elementwise steps to look through.
    """
    kept = origin(value, lambda step: keeps_elements(step) or step.has(Trait.BROADCASTS) or through(step))
    reduction = origin(kept, lambda step: keeps_order(step) or through(step))
    if not reduction.has(Trait.REDUCES) or reduction.spelling == "getitem" or not reduction.operands:
        return None
    dims = reduced_dims(reduction)
    expected = tuple(1 if dim in dims else size for dim, size in enumerate(reduction.operand.shape))
    return reduction if (1,) * (len(expected) - len(kept.shape)) + kept.shape == expected else None
