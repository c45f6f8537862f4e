"""Recognises a lookup plus its low-rank delta, and fuses the two."""

from dataclasses import dataclass, field

from torch import Tensor

from fixed_inductor.patterns.core.edit import replace
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Repair
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_transparent, trail
from fixed_inductor.patterns.embeddings.lookup import is_row_lookup, padding_row, row_ids, same_ids


@dataclass
class _Delta:
    """What has been peeled off a delta so far."""

    constant: float = 1.0
    #: Scalars that are known only at run time.
    variables: list[Value] = field(default_factory=list)
    steps: list[Value] = field(default_factory=list)

    def peel(self, value: Value) -> Value:
        """What is left of `value` without casts and scalar factors."""
        while True:
            self.steps += (steps := trail(value, _keeps_values))
            value = steps[0]
            if value.op not in ("mul", "div"):
                return value
            rest, factor = value.operands[::-1] if value.op == "mul" and not value.operand.shape else value.operands
            if factor.op == "number" and (number := literal(factor)):
                self.constant *= number if value.op == "mul" else 1 / number
            elif value.op == "mul" and not factor.shape:
                self.variables.append(factor)
            else:
                return value
            value = rest


def fuse_lora(total: Value) -> Repair | None:
    """The fusion of `total`, if it is `weight[ids] + (lora_a[ids] @ lora_b) * scale` and the kernel can honour it."""
    alpha = total.option("alpha", 1)
    if total.op not in ("add", "scaled_add") or total.is_inserted or not isinstance(alpha, int | float):
        return None
    terms = [trail(operand, _keeps_values) for operand in total.operands]
    if total.op == "add":
        terms.sort(key=lambda steps: steps[0].op != "gather")
    if len(terms) != 2:
        return None
    base, delta = terms[0][0], _Delta(alpha)
    product = delta.peel(terms[1][-1])
    if product.spelling not in ("matmul", "mm", "linear") or len(product.operands) != 2:
        return None
    low, lora_b = delta.peel(product.operand), product.operands[1]
    if not (is_row_lookup(base) and is_row_lookup(low) and len(lora_b.shape) == 2):
        return None
    (weight, ids), (lora_a, lora_ids) = base.operands, low.operands
    parts = [*terms[0], *delta.steps]
    fits = (
        same_ids(ids, lora_ids)
        and weight.shape[0] == lora_a.shape[0]
        and base.shape == product.shape == total.shape
        and weight.is_float
        and lora_a.is_float
        and lora_a.dtype == lora_b.dtype == product.dtype
        and all(len(value.users) == 1 for value in parts)
        and len({total.flow.grad_scope(value.node) for value in (*parts, total)}) == 1
    )
    if not fits:
        return None

    # Registering a Triton op takes a tenth of a second, which healthy code should not pay.
    from fixed_inductor.lowering.lora_embedding import lora_embedding

    def fused(ids: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, *variables: Tensor) -> Tensor:
        lora_b = lora_b.T if product.spelling == "linear" else lora_b
        for variable in variables:
            lora_b = lora_b * variable
        padding = {"padding_idx": padding_row(base), "lora_padding_idx": padding_row(low)}
        return lora_embedding(ids, weight, lora_a, lora_b, float(delta.constant), **padding)

    def fuse() -> None:
        strictest = low if base.spelling == "index" else base
        replace(total, fused, row_ids(strictest), weight, lora_a, lora_b, *delta.variables)

    return Repair("the lookup and its LoRA delta run as one kernel", fuse)


def _keeps_values(step: Value) -> bool:
    """A copy, a cast among floating-point dtypes on one device, or dropout that is off."""
    if step.op == "dropout":
        return not step.option("p", 0.5) or not step.option("training", True)
    is_copy = step.op == "cast" or step.spelling in ("clone", "contiguous")
    return is_copy and is_transparent(step) and step.example.device == step.operand.example.device
