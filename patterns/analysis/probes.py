"""What do a kernel's indices and masks hold in one program, on one turn of each loop?

A range says what may happen. A probe runs the integer arithmetic at the sizes of this launch, and so shows what does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.ranges import increment, range_of
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.value import Value, hint

#: An axis of the grid, or the index of a loop.
Counter = int | Value

_ARITHMETIC: dict[Operator, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM)},
    **{op: getattr(torch, op) for op in (ops.EQ, ops.NE, ops.LT, ops.LE, ops.GT, ops.GE)},
    **{op: getattr(torch, f"bitwise_{op}") for op in (ops.AND, ops.OR, ops.XOR)},
    ops.LSHIFT: torch.bitwise_left_shift,
    ops.RSHIFT: torch.bitwise_right_shift,
    ops.FLOORDIV: lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    ops.REMAINDER: torch.fmod,
    ops.CDIV: lambda x, y: torch.div(x + y - 1, y, rounding_mode="trunc"),
    ops.WHERE: lambda test, x, y: torch.where(test != 0, x, y),
    ops.ARANGE: lambda start, end, step: torch.arange(int(start), int(end), device="cpu"),
}


class Moment(NamedTuple):
    """Where each counter stands, with -1 for its last place. A loop that is not listed is not running."""

    places: frozenset[tuple[Counter, int]]

    @staticmethod
    def of(at: Value, program: int = 0, turn: int = 0) -> "Moment":
        return Moment(frozenset([*((axis, program) for axis in range(3)), *((loop, turn) for loop in at.loops)]))

    def moved(self, counter: Counter, place: int) -> "Moment":
        return Moment(frozenset({**dict(self.places), counter: place}.items()))


def probe(value: Value, at: Value, program: int = 0, turn: int = 0) -> Tensor | None:
    """What an integer or a mask holds when `at` runs in the first or last program, on the first or last turn."""
    return evaluate(value, Moment.of(at, program, turn))


@stored
def evaluate(value: Value, moment: Moment) -> Tensor | None:
    """The block as int64 or bool, with a pointer as its distance from the argument. None if it depends on data."""
    op = value.op
    if op is ops.NUMBER or op is ops.INPUT:
        return _scalar(0 if value.is_pointer else hint(value.example))
    if op is ops.PROGRAM_ID:
        return _scalar(_place(value.option("axis"), value, moment))
    if op is ops.NUM_PROGRAMS:
        return _scalar(count(value, moment))
    if op is ops.LOOP_INDEX:
        return _advanced(value.operand, value.operands[2], _place(value, value, moment), moment)
    if op is ops.LOOP:
        index, step = value.loops[-1], increment(value)
        if step is None or any(source.op in (ops.LOOP, ops.LOOP_INDEX) for source in step[0].ancestors()):
            return None
        turn = _place(index, index, moment)
        return _advanced(value.operand, step[0], turn and turn * step[1], moment)
    if value.is_float or not (op in _ARITHMETIC or op in (ops.VIEW, ops.CAST, ops.FULL, ops.INVERT)):
        return None
    blocks = [block for operand in value.operands if (block := evaluate(operand, moment)) is not None]
    if len(blocks) < len(value.operands) or (op in (ops.FLOORDIV, ops.REMAINDER, ops.CDIV) and not blocks[1].all()):
        return None
    result: Tensor | None
    if op in _ARITHMETIC:
        result = _ARITHMETIC[op](*(block if value.dtype == torch.bool else block.long() for block in blocks))
    else:
        result = _moved(value, blocks[0])
    if result is not None and value.dtype in (torch.uint32, torch.uint64) and (result < 0).any():
        return result % 2**32 if value.dtype == torch.uint32 else None
    return result


def count(counter: Value, moment: Moment) -> int | None:
    """How many places a program id or a loop's index takes."""
    if counter.op in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
        programs = counter.option("count")
        if programs is None:
            return None
        fewest, most = range_of(counter.read(programs), True)
        return int(most) if fewest == most else None
    bounds = [evaluate(x, moment) for x in counter.operands] if counter.op is ops.LOOP_INDEX else []
    known = [int(bound) for bound in bounds if bound is not None and bound.numel() == 1]
    return len(range(*known)) if len(known) == 3 and known[2] else None


def _place(counter: Counter, value: Value, moment: Moment) -> int | None:
    place = dict(moment.places).get(counter)
    places = None if place is None else count(value, moment)
    return place % places if place is not None and places else None


def _advanced(start: Value, step: Value, turns: int | None, moment: Moment) -> Tensor | None:
    first, stride = evaluate(start, moment), evaluate(step, moment)
    return None if first is None or stride is None or turns is None else first + stride * turns


def _moved(value: Value, block: Tensor) -> Tensor | None:
    if value.op is ops.INVERT:
        return ~block if block.dtype == torch.bool else None
    if min(value.shape, default=0) < 0:
        return None
    if value.op is not ops.VIEW:
        keeps_number = value.dtype in (torch.int32, torch.int64, torch.uint32, torch.uint64)
        return block.long().expand(value.shape) if keeps_number else None
    if value.has(Trait.KEEPS_ORDER):
        return block.reshape(value.shape) if block.numel() == value.numel else None
    if value.has(Trait.BROADCASTS):
        return block.expand(value.shape)
    return block.T if value.has(Trait.PERMUTES) and block.dim() == 2 and not value.options else None


def _scalar(number: Any) -> Tensor | None:
    return torch.tensor(number, device="cpu") if isinstance(number, int) and abs(number) < 2**63 else None
