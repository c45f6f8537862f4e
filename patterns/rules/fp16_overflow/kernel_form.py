"""A product that a Triton kernel computes in fp16, and only then scales down or widens."""

import torch

from fixed_inductor.patterns import (
    Defect,
    Failure,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    facts,
    keep_in_fp32,
    ops,
    paths,
)

_WIDE = (torch.float32, torch.float64)
_KEEPS_LARGE = (ops.VIEW, ops.CAST, ops.WHERE, ops.ADD, ops.SUM, ops.CUMSUM, ops.LOOP, ops.BRANCH)


def judge_product(product: Value) -> Verdict:
    powers = {factor: power for factor, power in facts.product(product).powers.items() if not paths.is_mask(factor)}
    if product.is_inserted or sum(powers.values()) < 2 or any(x.dtype != torch.float16 for x in product.operands):
        return None
    is_square = max(powers.values()) > 1
    uses = paths.readers(product, lambda step: step.dtype == torch.float16 and step.op in _KEEPS_LARGE)
    trails = [
        steps
        for reader, steps in uses
        if _needs_no_fp16(reader, steps[-1]) and (is_square or (_is_summed(reader) and not any(map(_is_total, steps))))
    ]
    if not trails:
        return LeftAlone("it is a result in float16 anyway, or its sum is for `narrow-accumulator` to judge")
    if any(step.op is ops.CAST and step.operand.dtype in _WIDE for x in product.operands for step in paths.trail(x)):
        return LeftAlone("a factor is rounded to float16 on purpose, as a reference does")
    if all(facts.sampled_range(steps[-1]).magnitude <= torch.finfo(torch.float16).max for steps in trails):
        return LeftAlone("the value is known to be small")
    if facts.is_checked(product, Failure.INFINITY):
        return LeftAlone("the kernel tests the result for infinity")

    when = "if its pointers are float16, " if product.flow.is_supposed else ""
    kind = "square" if is_square else "product"
    problem = f"{when}a Triton kernel computes a {kind} in float16, which can overflow before it is scaled or widened"
    region = [step for steps in trails for step in steps]
    outcome = "this graph launches a copy of the kernel that computes it in float32"
    return Defect(product, problem, Repair(outcome, lambda: keep_in_fp32([*_inner_products(product), *region])), region)


def _needs_no_fp16(reader: Value, large: Value) -> bool:
    """Whether the reader brings the value back down, or has the range for it."""
    if reader.op is ops.DIV:
        return reader.operand is large
    if reader.op is ops.CAST and not reader.is_in_source and reader.flow.is_supposed:
        return False
    return reader.has(Trait.REDUCES_MAGNITUDE) or (reader.dtype in _WIDE and reader.op in (*_KEEPS_LARGE, ops.MUL))


def _is_total(value: Value) -> bool:
    return value.op in (ops.SUM, ops.CUMSUM, ops.LOOP)


def _is_summed(widened: Value) -> bool:
    """A cast shows that the author wants the range, which merely adding to a wide total does not."""
    return widened.op is ops.CAST and any(_is_total(reader) for reader, _ in paths.readers(widened))


def _inner_products(product: Value) -> list[Value]:
    steps = paths.upstream(product, lambda step: step.op in (ops.MUL, ops.VIEW))
    return [step for step in steps if step.op is ops.MUL and step.dtype == torch.float16]
