"""Looks through the nodes that only move or retype data."""

from collections.abc import Callable, Iterator

from torch.fx import Node

from fixed_inductor.patterns.core.value import Value

Through = Callable[[Value], bool]

_REPEATABLE = ("add", "sub", "mul", "div", "neg", "exp", "sigmoid", "softmax", "log_softmax", "view", "amax")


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


def readers(value: Value, through: Through = is_transparent) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that does something with the data, and the trail from `value` to the operand that it reads."""
    pending, seen = [[value]], {value}
    while pending:
        steps = pending.pop()
        for user in steps[-1].users:
            if not through(user):
                yield user, steps
            elif user not in seen:
                seen.add(user)
                pending.append([*steps, user])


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
    settings = [[x for x in (*v.node.args, *v.node.kwargs.values()) if not isinstance(x, Node)] for v in (a, b)]
    pairs = zip(a.operands, b.operands, strict=False)
    return settings[0] == settings[1] and a.shape == b.shape and all(same_elements(*pair, depth - 1) for pair in pairs)


def share_data(a: Value, b: Value, limit: int = 24) -> bool:
    """Whether two values are computed from a common floating-point tensor, close by."""
    return not {value for value in a.ancestors(limit) if value.is_float}.isdisjoint(b.ancestors(limit))


def is_probed(value: Value) -> bool:
    """Whether code downstream looks for infinities or NaNs, and so expects them."""
    return any(
        user.op in _PROBES or user.spelling in _PROBES or (user.op in ("ne", "eq") and _compares_with_itself(user))
        for user in value.descendants(32)
    )


_PROBES = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "nan_to_num", "nan_to_num_", "fmax", "fmin"}
_PROBES |= {"nanmean", "nansum", "nanmedian", "nanquantile", "_amp_foreach_non_finite_check_and_unscale_"}


def _compares_with_itself(comparison: Value) -> bool:
    arguments = comparison.node.args
    return arguments[0] is arguments[-1] or arguments[-1] in (float("inf"), float("-inf"))
