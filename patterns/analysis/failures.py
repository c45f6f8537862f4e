"""Does a NaN, an infinity or a wrap reach a result, or is it absorbed or tested on the way?

Only the paths that a failure survives are followed. `min(inf, x)` absorbs, and `nan_to_num` does nothing for a wrap.
"""

import enum
import math
from collections.abc import Callable

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import literal
from fixed_inductor.patterns.analysis.paths import is_computed_from, origin, shares_data
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import BYTES, Value


class Failure(enum.Flag):
    """What may be wrong with some elements of a value."""

    NAN = enum.auto()
    PLUS_INFINITY = enum.auto()
    MINUS_INFINITY = enum.auto()
    #: An integer that is off by a multiple of its dtype's range.
    WRAP = enum.auto()
    #: Any other finite number, such as the 0 that an overflow leaves in `rsqrt`. Nothing can tell it from a right one.
    WRONG = enum.auto()
    INFINITY = PLUS_INFINITY | MINUS_INFINITY
    NON_FINITE = NAN | INFINITY


_NONE = Failure(0)
_EXTREMES = (math.inf, -math.inf, torch.finfo(torch.float16).max)
_OPPOSITE = {Failure.PLUS_INFINITY: Failure.MINUS_INFINITY, Failure.MINUS_INFINITY: Failure.PLUS_INFINITY}


def reaches_a_result(value: Value, failure: Failure) -> bool:
    """Whether it can show in what the program returns or stores."""
    return _reaches(value, failure, False)


def is_checked(value: Value, failure: Failure) -> bool:
    """Whether the program looks for this failure in this value, and so expects it.

    A test of a sum or a mean that is itself a result says nothing of its terms, nor does a test behind a layer. One
    `loss.isnan()` therefore excuses no line of a model.
    """
    return _meets(value, failure, _is_test)


def is_absorbed(value: Value, failure: Failure) -> bool:
    """Whether there is a path on which it leaves no trace, as an infinity does that loses a `min`."""
    return _meets(value, failure, _absorbs)


def is_handled(value: Value, failure: Failure) -> bool:
    """Whether the program checks for it, or it reaches no result."""
    return is_checked(value, failure) or not reaches_a_result(value, failure)


def failure_in(user: Value, operand: Value, failure: Failure) -> Failure:
    """What one step makes of a failure in its operand."""
    return _after(user, operand, failure)


@stored
def _reaches(value: Value, failure: Failure, is_behind_layer: bool) -> bool:
    def through(user: Value) -> bool:
        if is_behind_layer and (user.numel == 1 or user.has(Trait.MOVES)):
            left = failure  # A guard on the loss, or a mask, cannot bring back what a layer has spread it to.
        else:
            left = _after(user, value, failure)
        if not left or user.is_result or (user.op.is_opaque and not user.users):
            return bool(left)
        if user.has(Trait.CONTRACTS):
            return _reaches(user, Failure.NAN if left in Failure.NON_FINITE else Failure.WRONG, True)
        return _reaches(user, left, is_behind_layer)

    return _for_any_user(value, through)


@stored
def _meets(value: Value, failure: Failure, stop: Callable[[Value, Value, Failure], bool]) -> bool:
    def through(user: Value) -> bool:
        if stop(user, value, failure):
            return True
        left = _after(user, value, failure) & ~Failure.WRONG
        is_summary = user.has(Trait.REDUCES) and user.numel < value.numel
        if not left or user.has(Trait.CONTRACTS) or (is_summary and reaches_a_result(user, left)):
            return False
        return _meets(user, left, stop)

    return _for_any_user(value, through)


def _for_any_user(value: Value, holds: Callable[[Value], bool]) -> bool:
    def search(guess: bool) -> bool:
        return guess or any(map(holds, value.users))

    return bool(value.flow.memo.fixed_point(False, search)) if value.op is ops.LOOP else search(False)


def _is_test(user: Value, value: Value, failure: Failure) -> bool:
    return bool(failure & _caught(user, value))


def _absorbs(user: Value, value: Value, failure: Failure) -> bool:
    return not _after(user, value, failure)


def _caught(user: Value, value: Value) -> Failure:
    """The failures that `user` is there to find or to undo."""
    traits, caught = user.computes.traits, _NONE
    if traits & Trait.CATCHES_NAN:
        caught |= Failure.NAN
    if traits & Trait.CATCHES_INFINITY:
        caught |= Failure.INFINITY
    if traits & Trait.COMPARES:
        others = [x for x in user.operands if x is not value]
        caught |= Failure.WRAP if others else Failure.NAN
        caught |= Failure.NON_FINITE if any(literal(x) in _EXTREMES for x in others) else _NONE
    is_reread = user.op is ops.CAST and user.dtype != value.dtype and {user.dtype, value.dtype} <= set(BYTES)
    is_angle = traits & Trait.SCALES and any(reader.has(Trait.PERIODIC) for reader in user.users)
    return caught | Failure.WRAP if is_reread or is_angle or traits & Trait.MODULAR else caught


def _after(user: Value, value: Value, failure: Failure) -> Failure:
    """What is left of the failure in `user`."""
    op = user.computes
    if op is ops.STORE and any(x.is_float for mask in user.selectors[1:] for x in mask.ancestors()):
        return failure & Failure.WRONG  # It is stored only where the data passes a test.
    if user.is_result or op is ops.MUTATED:
        return failure
    if op.traits & Trait.COMPARES or (user.dtype == torch.bool and _caught(user, value)):
        return failure & Failure.WRONG
    failure &= ~_caught(user, value)
    if not failure or (value not in user.data and value in user.selectors):
        return Failure.WRONG if failure and op is not ops.WITH_GRADIENT else _NONE
    if _screens(user, value):
        return failure & Failure.WRONG

    left = failure & (Failure.NAN | Failure.WRONG)
    if Failure.WRAP in failure:
        keeps_residue = op is ops.CAST or op.traits & (Trait.MOVES | Trait.ADDS) or user.is_integer
        left |= Failure.WRAP if keeps_residue else Failure.WRONG
    for infinity in _OPPOSITE:
        left |= _after_infinity(user, value, infinity) if infinity in failure else _NONE
    is_finite = user.dtype is not None and not (user.is_float or user.dtype.is_complex)
    return (left & Failure.WRAP) | Failure.WRONG if is_finite and left & Failure.NON_FINITE else left


def _after_infinity(user: Value, value: Value, infinity: Failure) -> Failure:
    op, is_plus = user.computes, infinity is Failure.PLUS_INFINITY
    is_first = bool(user.operands) and user.operand is value
    if op is ops.CLAMP and is_first:
        return infinity if math.isinf(literal(user.operands[2 if is_plus else 1]) or 0) else _NONE
    if op in ((ops.MINIMUM, ops.AMIN) if is_plus else (ops.MAXIMUM, ops.AMAX)) or op.traits & Trait.SATURATES:
        return _NONE
    if op in (ops.EXP, ops.EXP2):
        return infinity if is_plus else _NONE
    if op is ops.NEG or (op is ops.SUB and not is_first):
        return _OPPOSITE[infinity]
    if op is ops.ABS:
        return Failure.PLUS_INFINITY
    if op in (ops.RSQRT, ops.RECIPROCAL) or (op is ops.DIV and not is_first):
        return Failure.WRONG
    if op in (ops.MUL, ops.DIV) and (factor := literal(user.operands[1 if is_first else 0])):
        return infinity if factor > 0 else _OPPOSITE[infinity]
    if op.traits & Trait.REDUCES_MAGNITUDE:
        return infinity if is_plus else Failure.NAN
    passes = op in (ops.CAST, ops.ROUND) or op.traits & (Trait.MOVES | Trait.PICKS | Trait.ADDS | Trait.AVERAGES)
    return infinity if passes else Failure.NON_FINITE


def _screens(user: Value, value: Value) -> bool:
    """Whether `user` tests the data behind `value`, and puts something else where that is singular."""
    if user.computes not in (ops.WHERE, ops.SETITEM):
        return False
    if all(is_computed_from(branch, origin(value)) for branch in user.data):
        return False
    return any(mask.dtype == torch.bool and shares_data(mask, value) for mask in user.selectors)
