"""Recognises a lookup plus its low-rank delta, and fuses the two."""

import math

from torch import Tensor

from fixed_inductor.patterns.core.edit import replace
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Repair
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_view, origin
from fixed_inductor.patterns.embeddings.lookup import is_row_lookup, padding_row, row_ids


def fuse_lora(total: Value) -> Repair | None:
    """The fusion of `total`, if it is `weight[ids] + (lora_a[ids] @ lora_b) * scale` and the kernel can honour it."""
    total = _source(total)
    if total.op != "add" or total.is_inserted:
        return None
    base, delta = sorted(map(_source, total.operands), key=lambda value: value.op != "gather")
    parts, scales = [base, delta], []
    while delta.op in ("mul", "div"):
        other, factor = delta.operands[::-1] if delta.op == "mul" and delta.operand.op == "number" else delta.operands
        if factor.op != "number" or not (number := literal(factor)):
            return None
        scales.append(number if delta.op == "mul" else 1 / number)
        parts.append(delta := _source(other))
    if delta.spelling not in ("matmul", "mm", "linear") or len(delta.operands) != 2:
        return None
    low, lora_b = _source(delta.operand), delta.operands[1]
    if not (is_row_lookup(base) and is_row_lookup(low) and len(lora_b.shape) == 2):
        return None
    (weight, ids), (lora_a, lora_ids) = base.operands, low.operands
    parts.append(low)
    fits = (
        _source(ids) is _source(lora_ids)
        and weight.shape[0] == lora_a.shape[0]
        and base.shape == delta.shape == total.shape
        and {value.dtype for value in (*parts, weight, lora_a, lora_b)} == {total.dtype}
        and all(len(value.users) == 1 for value in parts)
        and len({total.flow.grad_scope(value.node) for value in (*parts, total)}) == 1
    )

    # Registering a Triton op takes a tenth of a second, which healthy code should not pay.
    from fixed_inductor.lowering.lora_embedding import lora_embedding

    def fused(ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        lora_b = lora_b.T if delta.spelling == "linear" else lora_b
        skipped, lora_skipped = padding_row(base), padding_row(low)
        scale = float(math.prod(scales))
        return lora_embedding(ids, weight, lora_a, lora_b, scale, padding_idx=skipped, lora_padding_idx=lora_skipped)

    def fuse() -> None:
        strictest = low if base.spelling == "index" else base
        replace(total, fused, row_ids(strictest), weight, lora_a, lora_b)

    return Repair("the lookup and its LoRA delta run as one kernel", fuse) if fits else None


def _source(value: Value) -> Value:
    """Looks through what changes nothing: a cast to the same dtype, a copy, dropout that is off."""

    def is_identity(step: Value) -> bool:
        if step.op == "dropout":
            return not step.option("p", 0.5) or not step.option("training", True)
        is_copy = step.op == "cast" or step.spelling in ("clone", "contiguous")
        return is_copy and is_view(step) and step.example.device == step.operand.example.device

    return origin(value, is_identity)
