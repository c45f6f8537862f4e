"""Tensors of zeros and ones, and the products that they make zero."""

from fixed_inductor.patterns import Value, facts, ops, paths, stored


@stored
def is_mask(value: Value) -> bool:
    if value.requires_grad or value.is_number or facts.literal(value) is not None:
        return False
    if value.op in (ops.TRIL, ops.TRIU):
        return facts.literal(value.operand) == 1 or is_mask(value.operand)
    if value.op is ops.SUB:
        return facts.literal(value.operand) == 1 and is_mask(value.operands[1])
    if value.op is ops.MUL:
        return all(map(is_mask, value.operands))
    return value.op is ops.EYE or facts.looks_like_mask(value) or (_moves(value) and is_mask(value.operand))


def _moves(value: Value) -> bool:
    return value.op is ops.CAST or paths.rearranges(value)


@stored
def masks_of(factor: Value) -> tuple[Value, ...]:
    """The masks that `factor` is a multiple of, element by element."""
    if is_mask(factor):
        return (factor,)
    if factor.op is ops.MUL:
        return tuple(dict.fromkeys(mask for operand in factor.operands for mask in masks_of(operand)))
    return masks_of(factor.operand) if factor.op in (ops.DIV, ops.NEG) or paths.keeps_elements(factor) else ()


def are_related(a: Value, b: Value) -> bool:
    """Whether two masks are made from a common tensor."""
    return not set(paths.upstream(a)).isdisjoint(paths.upstream(b))
