"""Padding that is no longer neutral when it enters a reduction."""

import math
from typing import NamedTuple

import torch

from fixed_inductor.patterns import (
    Access,
    CannotRepair,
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
    reach,
    rewrite_source,
    source_of,
)
from fixed_inductor.patterns.rules.stray_lanes.corrections import is_corrected, may_be_corrected
from fixed_inductor.patterns.rules.stray_lanes.overruns import count_strays
from fixed_inductor.patterns.rules.stray_lanes.padding import SENTINEL, Bound, Filling, bounds_in, padding, sources


class Stray(NamedTuple):
    """`reader` takes in the lanes of `term` that lie past a bound along an axis."""

    reader: Value
    term: Value
    axis: int
    bound: Bound

    def selection(self, filling: str, at: Value) -> str:
        return f"tl.where({_mask(self.bound, self.axis, at)}, {{}}, {filling})"


def judge_reduction(reduction: Value) -> Verdict:
    if not (strays := _strays(reduction)) or not facts.reaches_a_result(reduction, Failure.WRONG):
        return None
    if not (strays := [stray for stray in strays if _may_fail(stray.bound, stray.reader)]):
        return LeftAlone("the block divides the size")
    reader, term, axis, bound = strays[0]
    filling = padding(term, axis, bound.test)
    is_finite_sum = reduction.op is ops.SUM and (isinstance(filling, Filling) or math.isfinite(filling))
    if is_finite_sum and is_corrected(reduction):
        return LeftAlone("the sum may be corrected for the stray lanes afterwards")
    if _averages_padding(reduction, bound) or any(_stores_padding(each, bound) for each in Access.all_in(reduction)):
        return LeftAlone("the kernel pads its data on purpose")
    if reduction.op is ops.AMAX and _shifted_exponents(reduction):
        return LeftAlone("the maximum only shifts an exponent, which any number does")

    def repair() -> None:
        for stray in strays:
            rewrite_source(stray.term, stray.selection(_neutral(reduction, stray.term), stray.reader), stray.reader)
        _shift_by_the_data(term)

    held = filling.value if isinstance(filling, Filling) else f"{filling:g}".replace("nan", "NaN")
    kind = {ops.AMAX: "maximum", ops.AMIN: "minimum"}.get(reduction.op, "sum")
    when = "if the block does not divide the size, " if reduction.flow.is_supposed else ""
    problem = f"{when}the masked lanes of a block hold {held} when they enter a {kind}"
    remedy: Repair | str = Repair(
        f"this graph launches a copy of the kernel that leaves them out of the {kind}", repair
    )
    if reduction.has(Trait.PICKS) and filling is not Filling.DATA:
        if reduction.flow.is_supposed or not term.is_float:
            return LeftAlone("only the data can say whether the padding wins")
        remedy = f"the padding does no harm if the {kind} of the data never passes it"
    elif is_finite_sum and may_be_corrected(reduction):
        remedy = "something is added to the sum afterwards, which may take the padding away"
    elif is_finite_sum and paths.origin(term).op is ops.LOAD:
        remedy = "the load asks for that padding, so it may be meant to count"
    return Defect(reader, problem, remedy, [reduction])


def _strays(reduction: Value) -> list[Stray]:
    rank, dim = len(reduction.operand.shape), reduction.option("dim")
    if not rank or not isinstance(dim, int | None) or (reduction.op is ops.CUMSUM and not reduction.option("reverse")):
        return []  # A running sum meets the padding last.
    return [
        Stray(reader, term, axis, bound)
        for reader, term in _terms(reduction)
        for axis in (range(-rank, 0) if dim is None else [dim % rank - rank])
        for bound in sources(term, axis)
        if not _is_neutral(padding(term, axis, bound.test), term, reduction)
    ]


def _terms(reduction: Value) -> list[tuple[Value, Value]]:
    """What is reduced, with the op that reads it. A loop may add up blocks first."""
    total = paths.origin(reduction.operand, paths.keeps_elements)
    if reduction.op is ops.SUM and total.op is ops.LOOP and (step := facts.increment(total)):
        return [(total.operands[1], step[0])]
    return [(reduction, reduction.operand)]


def _is_neutral(filling: float | Filling, term: Value, reduction: Value) -> bool:
    if isinstance(filling, Filling):
        return filling is Filling.UNKNOWN
    if math.isnan(filling):
        return reduction.has(Trait.PICKS)  # Triton's extremes pass over it.
    if reduction.has(Trait.PICKS) and _is_passed_anyway(filling, reduction):
        return True
    low, high = facts.range(term)
    if reduction.op is ops.AMAX:
        return filling <= max(low, -SENTINEL)
    return filling >= min(high, SENTINEL) if reduction.op is ops.AMIN else abs(filling) < 1e-30


def _is_passed_anyway(filling: float, extreme: Value) -> bool:
    """Whether the extreme meets only bounds beyond the padding, as in `max(top, 0)` and `max(top, -bottom)`."""

    def unsigned(step: Value) -> bool:
        return paths.is_transparent(step) or step.op in (ops.NEG, ops.ABS)

    def passes(reader: Value, steps: list[Value]) -> bool:
        if reader.op not in (ops.MAXIMUM, ops.MINIMUM):
            return False
        other = reader.operands[reader.operand is steps[-1]]
        twin = paths.origin(other, unsigned)
        if {twin.op, extreme.op} == {ops.AMAX, ops.AMIN} and twin.operand is extreme.operand:
            return filling == 0 and reader.op is ops.MAXIMUM
        if not all(map(paths.is_transparent, steps[1:])):
            return False
        if extreme.op is ops.AMAX:
            return reader.op is ops.MAXIMUM and facts.range(other).low >= filling
        return reader.op is ops.MINIMUM and facts.range(other).high <= filling

    return all(passes(reader, steps) for reader, steps in paths.readers(extreme, unsigned))


def _neutral(reduction: Value, term: Value) -> str:
    if not reduction.has(Trait.PICKS) or (reduction.op is ops.AMAX and facts.range(term).low >= 0):
        return "0"
    if not term.is_float:
        raise CannotRepair("the neutral value of that type is not known")
    return 'float("-inf")' if reduction.op is ops.AMAX else 'float("inf")'


def _may_fail(bound: Bound, at: Value) -> bool:
    index, limit = bound.sides
    if facts.range(index).high < facts.range(limit).low + (bound.test.op in (ops.LE, ops.GE)):
        return False
    corners = [facts.probe(bound.test, at, program, turn) for program in (0, -1) for turn in (0, -1)]
    if any(lanes is not None and not lanes.all() for lanes in corners):
        return True
    may_differ = facts.range(limit) != facts.sampled_range(limit) or any(lanes is None for lanes in corners)
    return may_differ and all(_runs_to(limit, x) for x in index.ancestors() if x.op is ops.LOOP_INDEX)


def _runs_to(limit: Value, index: Value) -> bool:
    """A loop with another end may take only whole blocks, and leave the rest to a second one."""
    return paths.origin(index.operands[1], lambda x: x.op in (ops.CDIV, ops.CAST, ops.VIEW)).is_computed_like(limit)


def _averages_padding(reduction: Value, bound: Bound) -> bool:
    """Whether it, or an earlier sum of the same lanes, is divided by the number of all lanes, stray ones among them."""

    def has_the_lanes(total: Value) -> bool:
        return any(bound in sources(total.operand, dim - len(total.operand.shape)) for dim in paths.reduced_dims(total))

    def is_mean(total: Value, user: Value) -> bool:
        product = facts.product(user)
        sizes = [facts.sampled_range(x) for x in product.denominator if not x.is_computed_like(bound.sides[1])]
        divisor = math.prod(size.low if size.low == size.high else 0 for size in sizes)
        return len(product.powers) == 1 + len(sizes) and product.coefficient * facts.reduced_count(total) == divisor

    totals = (x for x in reduction.ancestors() if x is reduction or (x.op is ops.SUM and has_the_lanes(x)))
    return any(is_mean(total, user) for total in totals for user, _ in paths.readers(total))


def _stores_padding(access: Access, bound: Bound) -> bool:
    """Whether what is computed in the lanes past the bound is a result too, in a tensor that has room for it."""
    if access.value.op is not ops.STORE:
        return False
    data, limit = access.value.operands[1], bound.sides[1]
    for axis in range(-len(data.shape), 0):
        own = bounds_in(access.mask, axis) if access.mask else []
        is_hidden = any(not each.is_upper or each.sides[1].is_computed_like(limit) for each in own)
        if bound in sources(data, axis) and not is_hidden:
            return padding(data, axis, bound.test) not in (0, Filling.UNKNOWN) and not count_strays(access)
    return False


def _shifted_exponents(maximum: Value) -> list[Value]:
    def is_exponent(gap: Value) -> bool:
        uses = paths.readers(gap, lambda x: x.op in (ops.MUL, ops.DIV, ops.CAST))
        return any(reader.op in (ops.EXP, ops.EXP2) for reader, _ in uses)

    tops = reach([maximum], lambda x: (u for u in x.users if u.op in (ops.MAXIMUM, ops.LOOP, ops.VIEW, ops.CAST)))
    return [x for top in tops for x in top.users if x.op is ops.SUB and x.operands[1] is top and is_exponent(x)]


def _shift_by_the_data(term: Value) -> None:
    """Takes the padding out of a maximum that shifts the term's exponent, since it may lie far above the data."""
    steps = set(paths.upstream(term, lambda step: step.has(Trait.ELEMENTWISE)))
    for maximum in (x for x in term.ancestors() if x.op is ops.AMAX and x.operand.is_float):
        gaps = [gap for gap in _shifted_exponents(maximum) if gap in steps]
        assert maximum.operand.dtype is not None
        lowest = torch.finfo(maximum.operand.dtype).min  # With -inf, an empty block would give NaN.
        for stray in _strays(maximum) if gaps else ():
            rewrite_source(stray.term, stray.selection(str(lowest), maximum), maximum)
            for gap in (gap for gap in gaps if stray.bound in sources(gap, stray.axis)):
                rewrite_source(gap, stray.selection("0", gap))


def _mask(bound: Bound, axis: int, at: Value) -> str:
    text, shape = source_of(bound.test, at), bound.test.shape
    if bound.axis == axis and len(shape) <= len(at.operand.shape):
        return text
    if math.prod(shape) == 1:
        raise CannotRepair("the mask has another shape than the block")
    line = text if len(shape) == 1 else f"tl.ravel({text})"
    return line if axis == -1 else f"{line}[:{', None' * (-axis - 1)}]"
