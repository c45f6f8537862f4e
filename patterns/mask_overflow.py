import math
import sys
from dataclasses import dataclass

import torch

from fixed_inductor.patterns.core.edit import insert, repeat, replace, set_operand
from fixed_inductor.patterns.core.numbers import estimate, limits, rounded
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_probed

_MASKING = -1e4  # Anything below this is a mask, and not a score.


class MaskOverflow(Rule):
    """A finite mask constant, or the sum of two, becomes -inf before a softmax.

    The constant is finite so that a fully masked row stays finite. But -1e9 is -inf in fp16, fp32's minimum is -inf
    in bf16, and so is any minimum added to itself. The row becomes NaN.

    ```python
    scores = scores + causal_mask + padding_mask  # Each holds finfo(dtype).min.
    return scores.softmax(-1)
    ```

    **Repair.** The constant or the sum stops at the lowest finite value of the dtype.

    **Left alone.** A literal -inf, which says that fully masked rows cannot occur or are handled; a sum that is
    clamped; a result that is tested for NaN.
    """

    name = "mask-overflow"
    advice = "mask once with torch.finfo(dtype).min, and combine masks with | or torch.minimum"
    anchors = ("softmax", "log_softmax", "attention")

    def check(self, value: Value) -> Defect | None:
        if value.op == "attention" and (len(value.operands) < 4 or not value.operands[3].is_float):
            return None
        floor = _Floors().of(value.operands[3 if value.op == "attention" else 0])
        if floor.overflow is None or floor.number == -math.inf or is_probed(value):
            return None
        at = floor.overflow
        what = "the sum of two masks" if at.op in ("add", "sub") else "a finite mask constant"
        repair = Repair("it stops at the lowest finite value", lambda: _keep_finite(at))
        return Defect(at, f"{what} becomes -inf in {at.dtype}, so a fully masked row gives NaN", repair, [value])


@dataclass(frozen=True)
class _Floor:
    """The lowest mask constant in a value, as written, and the first node whose dtype cannot hold it."""

    number: float = 0.0
    overflow: Value | None = None


class _Floors:
    def __init__(self) -> None:
        self._known: dict[Value, _Floor] = {}

    def of(self, value: Value) -> _Floor:
        if value not in self._known:
            self._known[value] = _Floor()
            if len(self._known) < 48:
                floor = self._combine(value)
                if floor.overflow is None and value.is_float and floor.number > -math.inf:
                    overflows = floor.number < _MASKING and rounded(floor.number, value.dtype) == -math.inf
                    floor = _Floor(floor.number, value if overflows else None)
                self._known[value] = floor
        return self._known[value]

    def _combine(self, value: Value) -> _Floor:
        if value.op == "number" or (value.op == "input" and math.prod(value.shape) == 1):
            return _Floor(min(estimate(value) or 0.0, 0.0))
        if value.op == "input":
            return _Floor(_lowest(value))
        if value.op in ("view", "cast", "gather", "triu", "tril", "full", "dropout") and value.operands:
            return self.of(value.operand)
        if value.op in ("where", "minimum", "cat", "stack"):
            return _lowest_of([self.of(x) for x in value.operands[value.op == "where" :]])
        if value.op == "add":
            a, b = map(self.of, value.operands)
            return _Floor(_sum(a.number, b.number), a.overflow or b.overflow)
        if value.op == "sub":
            a, b = self.of(value.operand), _scaled_flags(value.operands[1], sign=-1)
            return _Floor(_sum(a.number, b), a.overflow)
        return _Floor(_scaled_flags(value, sign=1)) if value.op == "mul" else _Floor()


def _lowest_of(floors: list[_Floor]) -> _Floor:
    return _Floor(min(floor.number for floor in floors), next((f.overflow for f in floors if f.overflow), None))


def _sum(a: float, b: float) -> float:
    return max(a + b, -sys.float_info.max) if math.isfinite(a) and math.isfinite(b) else -math.inf


def _scaled_flags(value: Value, sign: int) -> float:
    """The constant in `(1 - mask) * constant`."""
    constants = [estimate(x) for x in value.operands] if value.op == "mul" else []
    return min((sign * number for number in constants if number is not None and sign * number < _MASKING), default=0.0)


def _lowest(value: Value) -> float:
    data = value.input.data if value.input is not None and not value.input.is_parameter else None
    lowest = data.min().item() if data is not None and data.numel() and value.dtype in (torch.float32, *HALF) else 0.0
    return lowest if lowest < _MASKING else 0.0


def _keep_finite(value: Value) -> None:
    lowest = limits(value.dtype).low
    if value.op == "cast":  # A -inf that the program passes in is not ours to change.
        set_operand(value, 0, insert(value, lambda x: torch.where(x.isinf(), x, x.clamp(min=lowest)), value.operand))
    elif value.op in ("add", "sub") and all(operand.tensor is not None for operand in value.operands):
        if abs(_scaled_flags(value.operands[1], sign=-1)) > -lowest:
            _keep_finite(value.operands[1])
        else:
            replace(value, lambda x: x.clamp(min=lowest), repeat(value, {}))
    else:
        for index, operand in enumerate(value.operands):
            if abs(number := estimate(operand) or 0.0) > -lowest:
                limited = (
                    insert(value, lambda x: x.clamp(lowest, -lowest), operand) if operand.tensor is not None else None
                )
                set_operand(value, index, limited or value.read(math.copysign(lowest, number)))
