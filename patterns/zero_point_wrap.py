import math

import torch

from fixed_inductor.patterns.core.edit import cast, insert, repeat, replay, substitute
from fixed_inductor.patterns.core.numbers import Bounds, bounds, limits, literal
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_view, origin, readers

_BYTES = (torch.uint8, torch.int8)


class ZeroPointWrap(Rule):
    """An 8-bit zero point is subtracted in 8 bits, and the difference is then scaled.

    In uint8, `3 - 8` is 251, so every code below the zero point dequantizes to a large positive number.

    ```python
    return (codes - zero_point).float() * scale
    ```

    **Repair.** The subtraction is done in 32 bits.

    **Left alone.** Modular arithmetic and bit unpacking, where the difference is masked, shifted or read as the other
    8-bit type; a difference that cannot wrap; one that is never scaled. The difference of two full-size tensors
    under a constant scale is only reported.
    """

    name = "zero-point-wrap"
    advice = "widen the codes before subtracting the zero point"
    anchors = ("sub", "add")

    def check(self, value: Value) -> Defect | None:
        if value.dtype not in _BYTES or (operands := _codes_and_zero_point(value)) is None:
            return None
        codes, zero = operands
        a, b = bounds(codes), bounds(zero)
        if codes.tensor is None or Bounds(a.low - b.high, a.high - b.low).within(limits(value.dtype)):
            return None
        uses = list(readers(value, _keeps_numbers))
        if not uses or not all(reader.op in ("mul", "div", "matmul") and reader.is_float for reader, _ in uses):
            return None

        problem = f"a zero point is subtracted in {value.dtype}, which wraps around"
        scales = [x for reader, steps in uses for x in reader.operands if x is not steps[-1]]
        is_full_size = math.prod(origin(zero).shape) >= math.prod(value.shape) > 1
        if is_full_size and all(literal(scale) is not None for scale in scales):
            return Defect(value, problem, "both operands are full-size, so this may be modular arithmetic")

        def repair() -> None:
            wide = [cast(value, x, torch.int32) if x.tensor is not None else x for x in operands]
            difference = insert(value, torch.sub, *wide)
            for reader, steps in uses:
                leaves = next((step for step in steps if step.dtype not in _BYTES), reader)
                inside = steps[1 : steps.index(leaves)] if leaves in steps else steps[1:]
                index = leaves.operands.index([value, *inside][-1])
                substitute(leaves, repeat(leaves, {index: replay(inside, difference)}))

        return Defect(value, problem, Repair("it is subtracted in 32 bits", repair), [reader for reader, _ in uses])


def _codes_and_zero_point(value: Value) -> tuple[Value, Value] | None:
    left, right = value.operands
    if value.op == "sub":
        return left, right
    for codes, term in ((left, right), (right, left)):
        if term.op == "neg":
            return codes, term.operand
        if term.op == "number" and (literal(term) or 0) < 0:
            return codes, value.read(-term.example)
    return None


def _keeps_numbers(value: Value) -> bool:
    return is_view(value) or (value.op == "cast" and value.dtype not in (*_BYTES, torch.bool))
