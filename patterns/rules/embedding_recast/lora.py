"""Recognises a lookup plus its low-rank delta, and fuses the two."""

import math

from torch import Tensor

from fixed_inductor.lowering.lora_blocks import blocks_for
from fixed_inductor.patterns import (
    Repair,
    RowLookup,
    Value,
    facts,
    insert,
    ops,
    paths,
    reach,
    replace,
)


def fuse_lora(total: Value) -> Repair | None:
    """The fusion of `total`, if it is `weight[ids] + (lora_a[ids] @ lora_b) * scale` and the kernel is the faster."""
    alpha = total.option("alpha", 1)
    if total.op not in (ops.ADD, ops.SCALED_ADD) or total.is_inserted or not isinstance(alpha, int | float):
        return None
    terms = [paths.trail(operand, _keeps_values) for operand in total.operands]
    if total.op is ops.ADD:
        terms.sort(key=lambda steps: steps[0].op is not ops.GATHER)
    outer = _unscaled(terms[1][-1])
    product = outer[-1]
    if product.op is not ops.MATMUL or product.spelling not in ("matmul", "mm", "linear") or len(product.operands) != 2:
        return None
    inner, lora_b = _unscaled(product.operand), product.operands[1]
    base, low = RowLookup.of(terms[0][0]), RowLookup.of(inner[-1])
    if base is None or low is None or not base.has_kernels or len(lora_b.shape) != 2:
        return None

    # A scalar is taken as the graph has it, and not taken apart, so that its gradient stays as it is.
    scalars = [
        (x, 1 if step.op is ops.MUL else -1)
        for step in (*outer[:-1], *inner[:-1])
        for x in step.operands
        if not x.shape
    ]
    constant = float(alpha * math.prod(x.example**power for x, power in scalars if _is_constant(x)))
    variables = [(x, power) for x, power in scalars if not _is_constant(x)]
    parts = [*terms[0], *outer, *inner]
    fits = (
        paths.same_elements(base.ids, low.ids, exactly=True)
        and base.table.shape[0] == low.table.shape[0]
        and base.value.shape == product.shape == total.shape
        and base.table.is_float
        and low.table.is_float
        and all(power == 1 for _, power in variables)
        and all(len(value.users) == 1 for value in parts)
        and len({value.grad_scope for value in (*parts, total)}) == 1
    )
    if not fits or not blocks_for(base.ids.example, base.table.example, low.table.example, product.example.dtype):
        return None

    # Registering a Triton op takes a tenth of a second, which healthy code should not pay.
    from fixed_inductor.lowering.lora_embedding import fused, padding_rows

    def look_up(ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, *variables: Tensor) -> Tensor:
        lora_b = math.prod(variables, start=lora_b.T if product.spelling == "linear" else lora_b)
        padding = padding_rows(weight, base.padding_row, low.padding_row)
        return fused(ids, weight, lora_a, lora_b.to(product.dtype), constant, *padding)  # As autocast may have.

    def fuse() -> None:
        strictest = low if base.takes_negative_ids else base
        ids = insert(strictest.value, strictest.rows, strictest.ids, strictest.table)
        replace(total, look_up, ids, base.table, low.table, lora_b, *(x for x, _ in variables))

    return Repair("the lookup and its LoRA delta run as one kernel", fuse)


def _unscaled(value: Value) -> list[Value]:
    """The values from `value` back to the one that it is a scalar multiple of."""

    def source(step: Value) -> list[Value]:
        tensors = [operand for operand in step.operands if operand.shape]
        is_scaling = step.op is ops.MUL or (step.op is ops.DIV and tensors == [step.operand])
        return tensors if len(tensors) == 1 and (is_scaling or _keeps_values(step)) else []

    return list(reach([value], source))


def _keeps_values(step: Value) -> bool:
    return paths.keeps_elements(step) and step.device == step.operand.device


def _is_constant(value: Value) -> bool:
    return value.op is ops.NUMBER and bool(facts.literal(value))
