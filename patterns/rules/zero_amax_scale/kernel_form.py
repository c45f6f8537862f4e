"""A block of a Triton kernel that is divided by its own largest magnitude."""

from fixed_inductor.patterns import (
    Access,
    Defect,
    Failure,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    facts,
    ops,
    paths,
    rewrite_source,
)
from fixed_inductor.patterns.rules.zero_amax_scale.maximum import Maximum, zero_with_maximum


def judge_quotient(quotient: Value) -> Verdict:
    numerator, scale = quotient.operands
    if (maximum := zero_with_maximum(scale)) is None:
        return None
    uses = paths.readers(
        quotient, lambda x: paths.is_transparent(x) or (x.has(Trait.SCALES) and x.numel == quotient.numel)
    )
    products = {x: steps[-1] for x, steps in uses if x.op is ops.MUL and any(_is_data(y, maximum) for y in x.operands)}
    divides = _is_data(numerator, maximum)
    results = [quotient] if divides else list(products)
    if not results:
        return LeftAlone("something else is divided by the maximum, as in a relative error")
    if any(paths.shares_data(test, scale) for result in results for test, _ in result.conditions):
        return LeftAlone("the kernel tests the scale first")
    if all(facts.is_handled(result, Failure.NAN) or _is_clamped(result) for result in results):
        return LeftAlone("the kernel handles the result")

    def repair() -> None:
        if divides:
            rewrite_source(scale, "tl.where({} == 0, 1.0, {})", quotient)
        for product, inverse in products.items() if not divides else ():  # The inverse may be stored as it is.
            rewrite_source(inverse, 'tl.where({} == float("inf"), 1.0, {})', product)

    when = "if a block holds only zeros, its" if quotient.flow.is_supposed else "for a block of zeros, the"
    problem = f"{when} largest magnitude is zero, and a Triton kernel that divides by it gives NaN"
    outcome = "this graph launches a copy of the kernel in which a scale of zero divides as 1"
    return Defect(quotient, problem, Repair(outcome, repair), [*maximum.steps, *results])


def _is_data(value: Value, maximum: Maximum) -> bool:
    """Whether it is what the maximum was taken of. A second pass loads that again."""
    factors = facts.product(value).numerator
    loaded = {Access.of(x).pointer for x in map(paths.origin, maximum.tensors) if x.op is ops.LOAD} - {None}
    return any(maximum.is_taken_of(x) or (x.op is ops.LOAD and Access.of(x).pointer in loaded) for x in factors)


def _is_clamped(value: Value) -> bool:
    """Triton's minimum and maximum return their other operand for a NaN, unless they are told to pass it on."""
    uses = paths.readers(value, lambda x: x.op in (ops.VIEW, ops.ROUND, ops.ADD, ops.MUL) or paths.is_transparent(x))
    return all(x.op in (ops.CLAMP, ops.MINIMUM, ops.MAXIMUM) and not x.option("propagate_nan") for x, _ in uses)
