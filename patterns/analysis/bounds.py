"""Keeps a verdict that rests on a symbolic size from outliving that size."""

from typing import Any

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.ranges import range_of
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.value import Value, hint


def stays_below(size: Any, limit: int) -> bool:
    """Whether a number is below `limit`. If it is symbolic, the program is compiled again when the answer changes."""
    return hint(size) is not None and bool(size < limit)


def guard_against_wrap(value: Value) -> None:
    """Has the program compiled again at sizes for which an int32 of a kernel, which fits today, may not."""
    largest = _largest(value)
    stays_below(largest, max(2**31, (hint(largest) or 0) + 1))


@stored
def _largest(value: Value) -> Any:
    """A bound on the magnitude in terms of the launch's symbols, which are sizes and so not negative."""
    op = value.op
    if op in (ops.NUMBER, ops.INPUT) and hint(value.example) is not None:
        return abs(value.example) if isinstance(value.example, int) else value.example
    if op in (ops.PROGRAM_ID, ops.NUM_PROGRAMS) and value.option("count") is not None:
        return _largest(value.read(value.option("count"))) - (op is ops.PROGRAM_ID)
    if op in (ops.ADD, ops.SUB):
        return _largest(value.operand) + _largest(value.operands[1])
    if op is ops.MUL:
        return _largest(value.operand) * _largest(value.operands[1])
    if op in (ops.VIEW, ops.CAST, ops.NEG):
        return _largest(value.operand)
    if op in (ops.LOOP_INDEX, ops.REMAINDER):
        return _largest(value.operands[1])
    if op is ops.FLOORDIV and range_of(value.operands[1], False).low >= 1:
        return _largest(value.operand) // _largest(value.operands[1])
    return int(min(range_of(value, True).magnitude, 2**63))
