from fixed_inductor.patterns import Value, facts, ops, paths


def factors(value: Value) -> tuple[Value, Value] | None:
    """The two tensors that `value` is the product of. Those of a square are the same."""
    source = paths.origin(value, paths.keeps_elements)
    if source.op is ops.POW and facts.literal(source.operands[1]) == 2:
        return source.operand, source.operand
    if source.op is ops.MUL and not any(x.is_number for x in source.operands):
        return source.operands[0], source.operands[1]
    return None
