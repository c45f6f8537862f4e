"""A statistic that a Triton kernel rounds to half precision, and then does nothing with but subtract."""

import torch

from fixed_inductor.patterns import (
    HALF,
    Defect,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    facts,
    keep_in_fp32,
    ops,
    paths,
    reach,
)

_WIDE = (torch.float32, torch.float64)
_MERGES = (ops.BRANCH, ops.LOOP)


def judge_rounding(value: Value) -> Verdict:
    if not value.is_in_source or not _rounds_statistic(value):
        return None
    rounded = _copies(value)
    earlier = (x for x in (*rounded, *_terms(value)) if x < value and x.is_in_source and _rounds_statistic(x))
    if any(value in (copies := _copies(other)) and _differences(copies) for other in earlier):
        return None  # The first rounding speaks for all that follow from it, or share its variable.
    differences = _differences(rounded)
    if not differences or not all(_differences(_copies(twin)) for twin in _twins(rounded)):
        return LeftAlone("the rounded statistic has another use, so the subtraction must match it")

    dtype = str(value.dtype).removeprefix("torch.")
    when, dtype = ("if its pointers are 16 bits wide, ", "that precision") if value.flow.is_supposed else ("", dtype)
    problem = f"{when}a Triton kernel rounds the result of a reduction to {dtype} and then only subtracts it"
    remedy: Repair | str = "it is subtracted from other data than it was computed from, so no digits need cancel"
    if value.flow.has_other_paths:
        remedy = "another configuration of the autotuner runs other code, which may use the rounded statistic"
    elif any(_arrays(value) & _arrays(data) for data in differences.values()):
        outcome = "this graph launches a copy of the kernel that subtracts in float32"
        remedy = Repair(outcome, lambda: keep_in_fp32(rounded, differences))
    return Defect(value, problem, remedy, [*rounded, *differences])


# Before the rounding: what is a statistic?


def _is_total(value: Value) -> bool:
    return value.op in (ops.SUM, ops.CUMSUM) and not facts.has_one_term(value.operand)


def _rounds_statistic(value: Value) -> bool:
    if value.dtype not in HALF or not (_is_total(value) or (value.op is ops.CAST and value.operand.dtype in _WIDE)):
        return False
    terms = [value] if _is_total(value) else _terms(value.operand)
    # What is left of a statistic after its rounded part is taken away is the low half of a split.
    is_low_half = any(term.op is ops.CAST and term.dtype in HALF and _is_statistic(term) for term in terms)
    return not is_low_half and _is_statistic(value) and not any(_is_total(x) and _is_centred(x.operand) for x in terms)


def _is_statistic(value: Value) -> bool:
    """Whether the value is made of sums, and of nothing that varies from element to element."""
    return any(_is_total(term) or _accumulates(term) for term in _terms(value)) and not _varies(value)


def _varies(value: Value) -> bool:
    def is_block(load: Value) -> bool:
        return any(source.op in (ops.ARANGE, ops.BLOCK_POINTER) for source in load.ancestors())

    return any(term.has(Trait.CONTRACTS) or (term.op is ops.LOAD and is_block(term)) for term in _terms(value))


def _is_source(value: Value) -> bool:
    return value.op is ops.LOAD or value.has(Trait.REDUCES | Trait.READS_NO_DATA)


def _terms(value: Value) -> list[Value]:
    """What the value is computed from, back to loads and reductions. Masks and divisors are left out."""

    def operands(term: Value) -> list[Value]:
        if _is_source(term) or term.has(Trait.CONTRACTS | Trait.COMPARES) or _accumulates(term):
            return []
        return term.operands[:1] if term.op is ops.DIV else term.data

    return list(reach([value], operands))


def _accumulates(value: Value) -> bool:
    """Whether the value is a total of data that a loop builds up from a constant, other than a matrix product."""
    if value.op is not ops.LOOP:
        return False
    first, steps = (_elementwise_ancestors(operand) for operand in value.operands)
    adds = any(step.op is ops.ADD and value in _elementwise_ancestors(step) for step in steps)
    reads_data = any(step.op is ops.LOAD or _is_total(step) for step in steps)
    return adds and reads_data and not any(x.op is ops.LOAD for x in first) and all(map(paths.within_layer, steps))


def _elementwise_ancestors(value: Value) -> list[Value]:
    return list(paths.upstream(value, lambda step: not _is_source(step)))


def _is_centred(value: Value) -> bool:
    """Whether a statistic has just been subtracted. The mean of such a value only corrects that statistic's error."""
    sources = paths.upstream(value, lambda step: step.op is ops.CAST or step.has(Trait.MOVES))
    return any(source.op is ops.SUB and _is_statistic(source.operands[1]) for source in sources)


def _arrays(value: Value) -> set[Value]:
    """The arguments that the value's data is loaded from."""
    addresses = [load.operand for load in value.ancestors() if load.op is ops.LOAD]
    sources = reach(addresses, lambda step: [] if step.op is ops.LOAD else step.operands)
    return {source for source in sources if source.op is ops.INPUT and source.is_pointer}


# After the rounding: is it only subtracted?


def _copies(rounding: Value) -> list[Value]:
    """The values that carry a rounded statistic, and the constants and statistics that share a variable with it."""

    def step(value: Value) -> list[Value]:
        joined = value.operands if value.op in _MERGES and value.dtype in HALF else []
        options = [each for each in joined if each.op in _MERGES or _is_filled(each) or _rounds_statistic(each)]
        return options + [user for user in value.users if _carries(user, value)]

    return list(reach([rounding], step))


def _is_filled(value: Value) -> bool:
    return value.op in (ops.CAST, ops.FULL) and value.operand.is_number


def _carries(user: Value, value: Value) -> bool:
    if user.op is ops.CAST:
        return user.dtype in HALF + _WIDE
    if user.op is ops.DIV:
        return user.operands[1] is not value
    return not _varies(user) if user.op in (ops.MUL, ops.WHERE) else user.op in (ops.VIEW, ops.NEG, *_MERGES)


def _differences(rounded: list[Value]) -> dict[Value, Value]:
    """Each subtraction of the rounded values, with the data on its other side. Empty if they have any other use."""
    differences = {}
    for value in rounded:
        for user in value.users:
            if user in rounded or (user.op is ops.TUPLE and not user.users):
                continue
            if user.op is not (ops.ADD if facts.product(value).coefficient < 0 else ops.SUB):
                return {}
            data = user.operands[1] if user.operand is value else user.operand
            # Taken from a statistic, it gives the rounding error, which the kernel then knows of.
            if _is_statistic(data) or not any(term.op is ops.LOAD for term in _terms(data)) or _is_summed(user):
                return {}
            differences[user] = data
    return differences


def _is_summed(value: Value) -> bool:
    """Whether the value or its exponential is summed, as in a second pass or a softmax, which undo any shift."""
    uses = paths.readers(value, lambda step: step.op in (ops.CAST, ops.EXP, ops.EXP2) or step.has(Trait.MOVES))
    return any(_is_total(reader) for reader, _ in uses)


def _twins(rounded: list[Value]) -> list[Value]:
    """The casts that may repeat a rounding: it can be written out twice, or be implied by a store."""
    roundings = [value for value in rounded if value.op is ops.CAST and value.dtype in HALF and not _is_filled(value)]
    casts = [value for value in rounded[0].flow if value.op is ops.CAST]
    return [
        cast
        for rounding in roundings
        for cast in casts
        if cast.dtype in (rounding.dtype, None) and cast.operand.is_computed_like(rounding.operand)
    ]
