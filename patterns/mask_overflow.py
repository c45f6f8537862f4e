import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fixed_inductor.patterns.core.bounds import bounds, limits
from fixed_inductor.patterns.core.edit import ensure_editable, insert, repeat, substitute
from fixed_inductor.patterns.core.numbers import compute, estimate, rounded
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_probed, origin, readers

_MASKING = 1e4  # Anything larger than this is a mask, and not a score.
_ARITHMETIC = ("add", "sub", "neg", "mul", "div", "clamp", "maximum")
_KEEP = ("view", "cast", "gather", "triu", "triu_", "tril", "tril_", "full", "dropout", "pad", "addmm", "baddbmm")
_FILLS = ("setitem", "masked_fill_", "fill_", "index_fill", "index_fill_", "copy_", "scatter", "scatter_")


class MaskOverflow(Rule):
    """A finite mask constant, or the sum of two, becomes -inf before a softmax.

    The constant is finite so that a fully masked row stays finite. But -1e9 is -inf in fp16, fp32's minimum is -inf
    in bf16, and so is any minimum that is added to itself or scaled up. The row becomes NaN.

    ```python
    scores = scores + padding_mask + segment_mask  # Each holds finfo(dtype).min.
    return scores.softmax(-1)
    ```

    **Repair.** The constant or the sum stops at the lowest finite value of the dtype. A mask that is an input is judged
    by its values in the call that is compiled.

    **Left alone.** A literal -inf, which says that fully masked rows cannot occur or are handled; a sum that is
    clamped; the sum of a causal mask and one other in bf16 or fp32, where every row keeps a finite element; a result
    that is tested for NaN, or masked again in inference.
    """

    name = "mask-overflow"
    advice = "mask once with torch.finfo(dtype).min, and combine masks with | or torch.minimum"
    anchors = ("softmax", "log_softmax", "attention", "exp")

    def check(self, value: Value) -> Defect | None:
        if (scores := _masked_operand(value)) is None:
            return None
        masks = _Masks()
        mask = masks.of(scores)
        at = mask.overflow or (value if _overflows(mask.constant, value) else None)
        if at is None or mask.constant > 0 or is_probed(value) or is_probed(at) or _is_masked_again(value):
            return None
        is_sum = at.op in ("add", "sub") and not any(_overflows(masks.of(x).constant, at) for x in at.operands)
        problem = f"{'the sum of two masks' if is_sum else 'a finite mask constant'} becomes -inf in {_dtype(at)}"
        repair = Repair("it stops at the lowest finite value", lambda: _keep_finite(at, masks))
        return Defect(at, f"{problem}, so a fully masked row gives NaN", repair, [value])


def _masked_operand(value: Value) -> Value | None:
    if value.op == "attention":
        return value.operands[3] if len(value.operands) > 3 and value.operands[3].is_float else None
    if value.op == "exp":  # A softmax by hand.
        shifted = origin(value.operand)
        return shifted.operand if shifted.op == "sub" and origin(shifted.operands[1]).op == "amax" else None
    return value.operand


def _is_masked_again(value: Value) -> bool:
    return not value.example.requires_grad and all(reader.op == "where" for reader, _ in readers(value))


def _dtype(value: Value) -> torch.dtype | None:
    return value.operand.dtype if value.op == "setitem" else value.dtype


def _overflows(constant: float, at: Value) -> bool:
    return (
        abs(constant) > _MASKING and _dtype(at) in (*HALF, torch.float32) and math.isinf(rounded(constant, _dtype(at)))
    )


@dataclass(frozen=True)
class _Mask:
    """The largest finite mask constant in a value, before rounding, and the first node whose dtype cannot hold it."""

    constant: float = 0.0
    overflow: Value | None = None


class _Masks:
    def __init__(self) -> None:
        self._known: dict[Value, _Mask] = {}

    def of(self, value: Value) -> _Mask:
        if value.op in ("number", "item"):
            return _Mask(_as_mask(estimate(value)))
        if value not in self._known and len(self._known) < 64:
            self._known[value] = _Mask()
            constant, sources = self._combine(value)
            constant = min(max(constant, -sys.float_info.max), sys.float_info.max)
            overflow = next(filter(None, (self.of(source).overflow for source in sources)), None)
            self._known[value] = _Mask(constant, overflow or (value if _overflows(constant, value) else None))
        return self._known.get(value, _Mask())

    def _combine(self, value: Value) -> tuple[float, list[Value]]:
        """The constant, and the operands whose overflow would reach this value."""
        if value.op == "input":
            return _passed_in(value), []
        if value.op not in _ARITHMETIC:
            sources = _chosen_from(value)
            return max((self.of(x).constant for x in sources), key=abs, default=0.0), sources
        operands = value.operands
        constants = [self.of(x).constant for x in operands]
        if value.op in ("add", "sub") and all(constants) and value.dtype != torch.float16:
            # One minimum plus any score is finite, so only rows that both masks cover are lost.
            constants = [0.0 if self._is_causal(x) else self.of(x).constant for x in operands]
        if value.op in ("add", "sub", "neg"):
            return compute(value.op, *constants) or 0.0, operands
        if value.op in ("clamp", "maximum"):
            limit = 1 if constants[0] < 0 else -1
            is_open = math.isinf(estimate(operands[limit]) or 0)
            return (constants[0], operands[:1]) if is_open else (min(constants[0], constants[limit], key=abs), [])
        index = 1 if value.op == "mul" and not constants[0] else 0
        gain = _gain(operands[1 - index]) if constants[index] else 0
        return (compute(value.op, constants[index], gain) or 0.0, [operands[index]]) if gain else (0.0, [])

    def _is_causal(self, value: Value) -> bool:
        """Whether the only mask in `value` is a triangle, which spares an element of every row."""
        value = origin(value)
        masked = [x for x in value.operands if self.of(x).constant and estimate(x) is None]
        if value.op in ("add", "sub", "div") or (value.op == "where" and masked):
            return value.op != "where" and len(masked) == 1 and self._is_causal(masked[0])
        pattern = list((value.operand if value.op == "where" else value).ancestors(24))
        leaves = [x for x in pattern if x.op in ("input", "mutated") and math.prod(x.shape) > 1]
        return all(map(_is_triangle, leaves)) and any(x.op == "arange" or _is_triangle(x) for x in pattern)


def _is_triangle(value: Value) -> bool:
    if value.op in ("triu", "tril"):
        diagonal = estimate(value.read(value.option("diagonal", (*value.node.args, 0)[1]))) or 0
        return diagonal >= (value.op == "triu")
    data = value.input.data if value.input is not None else None
    if data is None or data.dim() < 2 or data.size(-1) != data.size(-2) or data.numel() < 4:
        return False
    is_hidden = data == data[..., :1, -1:]
    return not is_hidden.diagonal(0, -2, -1).any() and not (~is_hidden).triu(1).any()


def _gain(factor: Value) -> float:
    """What a factor does to a mask: a number scales it, and flags such as `1 - mask` or `mask - 1` pass it on."""
    if (number := estimate(factor)) is not None:
        return number
    reach, source = bounds(factor), origin(factor)
    if reach.magnitude > 1 and any(x.op == "matmul" or _holds_scores(x) for x in factor.ancestors(8)):
        return 0
    return -1 if reach.high <= 0 or (source.op == "sub" and estimate(source.operands[1]) == 1) else 1


def _holds_scores(value: Value) -> bool:
    data = value.input.data if value.input is not None and value.is_float else None
    return data is not None and bool((data.float().abs() > 1).any())


def _chosen_from(value: Value) -> list[Value]:
    """The values that each element is taken from."""
    if value.op == "mutated":
        return [value.writer]
    if value.op in _FILLS:
        return [value.operand, value.read(value.node.kwargs.get("value", value.node.args[-1]))]
    if value.op in ("where", "minimum", "cat", "stack"):
        return value.operands[value.op == "where" :]
    return value.operands[:1] if value.op in _KEEP else []


def _as_mask(number: float | None) -> float:
    return number if number is not None and _MASKING < abs(number) < math.inf else 0.0


def _passed_in(value: Value) -> float:
    data = value.input.data if value.input is not None and not value.input.is_parameter else None
    if data is None or not data.numel() or value.dtype not in (*HALF, torch.float32, torch.float64):
        return 0.0
    lowest = data.nan_to_num(posinf=0, neginf=0).min().item()
    return _as_mask(lowest) if lowest < 0 or data.numel() == 1 else 0.0


def _keep_finite(value: Value, masks: _Masks) -> None:
    """Limits the arguments that the node's dtype cannot hold, or else its result. A -inf that comes in stays."""
    ensure_editable(value)
    lowest = limits(_dtype(value)).low

    def stopped(x: Value, constant: float, sources: list[Value]) -> Value:
        unbounded = [source for source in sources if source.tensor is not None and math.isinf(bounds(source).magnitude)]
        return insert(value, partial(_stop_at, math.copysign(lowest, constant)), x, *unbounded)

    def limited(argument: Any) -> Any:
        operand = value.read(argument)
        if operand.tensor is None:
            number = estimate(operand) or 0
            return math.copysign(lowest, number) if math.isfinite(number) and abs(number) > -lowest else argument
        constant = masks.of(operand).constant
        return stopped(operand, constant, [operand]).node if _overflows(constant, value) else argument

    args, kwargs = tuple(map(limited, value.node.args)), {key: limited(x) for key, x in value.node.kwargs.items()}
    if (args, kwargs) != (value.node.args, value.node.kwargs):
        value.flow.set_arguments(value.node, args, kwargs)
    else:
        substitute(value, stopped(repeat(value, {}), masks.of(value).constant, value.operands))


def _stop_at(end: float, x: Tensor, *sources: Tensor) -> Tensor:
    """`x`, no further from zero than `end` on that side, except where a source is infinite."""
    limit: Any = torch.full_like(x, end) if sources else end
    for source in sources:
        limit = limit.masked_fill(source.isinf(), end * math.inf)
    return x.clamp(min=limit) if end < 0 else x.clamp(max=limit)
