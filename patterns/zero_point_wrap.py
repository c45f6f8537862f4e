import torch

from fixed_inductor.patterns.core.bounds import Bounds, bounds, limits
from fixed_inductor.patterns.core.edit import cast, insert, repeat, substitute
from fixed_inductor.patterns.core.factors import numel
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import keeps_elements, origin, readers, rearranges

_BYTES = (torch.uint8, torch.int8)
_KEEP = ("view", "cast", "cat", "stack", "neg", "sum")
_SCALINGS = ("mul", "div", "matmul", "addcmul", "addmm", "conv1d", "conv2d", "conv3d", "ldexp")
_MODULAR = ("and", "or", "xor", "lshift", "rshift", "remainder", "bitcast")


class ZeroPointWrap(Rule):
    """An 8-bit zero point is subtracted in 8 bits, and the difference is then scaled.

    In uint8, `3 - 8` is 251, so every code below the zero point dequantizes to a large positive number.

    ```python
    return (codes - zero_point).float() * scale
    ```

    **Repair.** The subtraction is done in 32 bits.

    **Left alone.** Modular arithmetic and bit unpacking, where the difference is masked, shifted, read as the other
    8-bit type or used as an angle; a difference that cannot wrap, such as `x - x.min()`; one that is never scaled. The
    difference of two full-size tensors under a constant scale is only reported.
    """

    name = "zero-point-wrap"
    advice = "widen the codes before subtracting the zero point"
    anchors = ("sub", "add")

    def check(self, value: Value) -> Defect | None:
        if value.dtype not in _BYTES or (operands := _codes_and_zero_point(value)) is None:
            return None
        codes, zero = operands
        if not _may_wrap(codes, zero, value.dtype):
            return None
        uses = list(readers(value, _moves_bytes))
        exits = [(reader, path) for reader, path in uses if reader.dtype not in _BYTES and _scalings(reader)]
        if not exits or any(reader.op in _MODULAR for reader, _ in uses):
            return None
        scalings = [scaling for reader, _ in exits for scaling in _scalings(reader)]
        if any(user.op in ("sin", "cos") for scaling in scalings for user in scaling.users):
            return None

        problem = f"a zero point is subtracted in {value.dtype}, which wraps around"
        is_full_size = numel(zero) == numel(value) > 1 and numel(origin(zero, rearranges)) >= numel(value)
        if is_full_size and all(any(literal(x) for x in scaling.operands) for scaling in scalings):
            return Defect(value, problem, "both operands are full-size, so this may be modular arithmetic")

        def repair() -> None:
            wide = [x if x.tensor is None else cast(value, x, torch.int32) for x in operands]
            difference = insert(value, lambda a, b: a - b, *wide)
            for reader, path in exits:
                new = difference
                for old, step in zip(path, [*path[1:], reader], strict=True):
                    new = repeat(step, {index: new for index, x in enumerate(step.operands) if x is old})
                substitute(reader, new)

        return Defect(value, problem, Repair("it is subtracted in 32 bits", repair), scalings)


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


def _may_wrap(codes: Value, zero: Value, dtype: torch.dtype | None) -> bool:
    a, b = bounds(codes), bounds(zero)
    if Bounds(a.low - b.high, a.high - b.low).within(limits(dtype)):
        return False
    # Unsigned, `x - x.min()`, `x - (x >> 4 << 4)` and `x.clamp(min=z) - z` stay at or above zero.
    top, bottom = origin(codes, keeps_elements), origin(zero)
    is_part = bottom.op in ("and", "remainder", "lshift", "mul") and top in bottom.ancestors(4)
    is_least = bottom.op in ("amin", "minimum")
    is_raised = top.op in ("clamp", "maximum") and zero in top.operands
    return not is_part and not (dtype == torch.uint8 and (is_least or is_raised))


def _moves_bytes(value: Value) -> bool:
    return value.dtype in _BYTES and (rearranges(value) or value.op in ("cat", "stack"))


def _keeps_numbers(value: Value) -> bool:
    is_lookup = value.op == "gather" and origin(value.operand, lambda step: step.op in _KEEP).dtype in _BYTES
    is_exact_product = value.op in ("mul", "matmul", "_int_mm") and value.is_integer
    return (value.op in _KEEP or is_lookup or is_exact_product) and value.dtype not in (*_BYTES, torch.bool)


def _scalings(reader: Value) -> list[Value]:
    """The floating-point products and quotients that `reader` is, or leads to."""
    ends = [end for end, _ in readers(reader, _keeps_numbers)] if _keeps_numbers(reader) else [reader]
    return [end for end in ends if end.op in _SCALINGS and end.is_float]
