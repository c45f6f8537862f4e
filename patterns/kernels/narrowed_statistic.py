"""Finds a statistic that a kernel rounds to half precision and then does nothing with but subtract."""

import triton.language as tl

from fixed_inductor.patterns.kernels.kernel import Kernel, KernelDefect
from fixed_inductor.patterns.kernels.values import HALF, WIDE, Op, Value, ancestors, reach
from fixed_inductor.patterns.kernels.widen import keep_in_fp32

_MERGES = (Op.BRANCH, Op.LOOP)


def narrowed_statistics(kernel: Kernel) -> list[KernelDefect]:
    defects: list[KernelDefect] = []
    covered: set[Value] = set()
    for value in kernel.values:
        if value in covered or not value.site or not _rounds_statistic(value):
            continue
        rounded = _copies(value)
        differences = _differences(rounded)
        if not differences or not all(_differences(_copies(twin)) for twin in _twins(rounded, kernel.values)):
            continue
        covered.update(rounded)

        edits = keep_in_fp32(rounded, differences)
        doubt = None
        if not any(_arrays(value) & _arrays(data) for data in differences.values()):
            doubt = "it is subtracted from other data than it was computed from, so no digits need cancel"
        elif edits is None:
            doubt = "the types that later code sees could not be kept as they are"
        dtype = "float16" if value.dtype == tl.float16 else "bfloat16"
        sites = [each.site for each in (*rounded, *differences) if each.site] + value.site.frame.callers
        defect = KernelDefect(
            (value.dtype_site or value.site).location,
            problem=f"a Triton kernel rounds the result of a reduction to {dtype} and then only subtracts it",
            repair="this graph launches a copy of the kernel that subtracts in float32",
            edits=tuple(edits or ()),
            doubt=doubt,
            related=tuple(site.location for site in sites),
        )
        defects.append(defect)
    return defects


# Before the rounding: what is a statistic?


def _rounds_statistic(value: Value) -> bool:
    if value.dtype not in HALF:
        return False
    if value.op is Op.CAST and value.inputs[0].dtype in WIDE:
        terms = _terms(value.inputs[0])
        # What is left of a statistic after its rounded part is taken away is the low half of a split.
        if any(term.op is Op.CAST and term.dtype in HALF and _is_statistic(term) for term in terms):
            return False
    elif value.op is Op.SUM:
        terms = [value]
    else:
        return False
    return _is_statistic(value) and not any(term.op is Op.SUM and _is_centred(term.inputs[0]) for term in terms)


def _is_statistic(value: Value) -> bool:
    """Whether the value is made of sums, and of nothing that varies from element to element."""
    return any(term.op is Op.SUM or _accumulates(term) for term in _terms(value)) and not _varies(value)


def _varies(value: Value) -> bool:
    return any(
        term.op is Op.DOT or (term.op is Op.LOAD and any(each.op is Op.RANGE for each in ancestors(term)))
        for term in _terms(value)
    )


def _terms(value: Value) -> list[Value]:
    """What the value is computed from, back to loads and reductions. Masks and divisors are left out."""

    def operands(term: Value) -> list[Value]:
        if term.op in (Op.LOAD, Op.SUM, Op.EXTREMUM, Op.DOT, Op.COMPARE, Op.DTYPE) or _accumulates(term):
            return []
        if term.op in (Op.DIV, Op.CAST, Op.VIEW):
            return term.inputs[:1]
        return term.inputs[1:] if term.op is Op.WHERE else term.inputs

    return reach([value], operands)


def _accumulates(value: Value) -> bool:
    """Whether the value is a total of data that a loop builds up from a constant, other than a matrix product."""
    if value.op is not Op.LOOP:
        return False
    first, update = value.inputs
    if any(each.op is Op.LOAD for each in _elementwise_ancestors(first)):
        return False
    steps = _elementwise_ancestors(update)
    adds = any(step.op is Op.ADD and value in _elementwise_ancestors(step) for step in steps)
    ops = {step.op for step in steps}
    return adds and Op.DOT not in ops and (Op.LOAD in ops or Op.SUM in ops)


def _elementwise_ancestors(value: Value) -> list[Value]:
    return reach([value], lambda step: [] if step.op in (Op.LOAD, Op.SUM, Op.EXTREMUM, Op.DTYPE) else step.inputs)


def _is_centred(value: Value) -> bool:
    """Whether a statistic has just been subtracted. The mean of such a value only corrects that statistic's error."""
    sources = reach([value], lambda step: step.inputs if step.op in (Op.CAST, Op.VIEW, Op.WHERE) else [])
    return any(source.op is Op.SUB and _is_statistic(source.inputs[1]) for source in sources)


def _arrays(value: Value) -> set[Value]:
    """The arguments that the value's data is loaded from."""
    loads = [each.inputs[0] for each in ancestors(value) if each.op is Op.LOAD]
    pointers = reach(loads, lambda step: [] if step.op is Op.LOAD else step.inputs)
    return {each for each in pointers if each.op is Op.ARGUMENT and isinstance(each.dtype, tl.pointer_type)}


# After the rounding: is it only subtracted?


def _copies(rounding: Value) -> list[Value]:
    """The values that carry a rounded statistic, and the constants and statistics that share a variable with it."""

    def step(value: Value) -> list[Value]:
        joined = value.inputs if value.op in _MERGES and value.dtype in HALF else []
        options = [each for each in joined if each.op in _MERGES or _is_filled(each) or _rounds_statistic(each)]
        return options + [user for user in value.users if _carries(user, value)]

    return reach([rounding], step)


def _is_filled(value: Value) -> bool:
    return value.op is Op.CAST and value.inputs[0].op is Op.CONSTANT


def _carries(user: Value, value: Value) -> bool:
    match user.op:
        case Op.VIEW | Op.NEG | Op.BRANCH | Op.LOOP:
            return True
        case Op.CAST:
            return user.dtype in HALF + WIDE
        case Op.DIV:
            return user.inputs[1] is not value
        case Op.MUL | Op.WHERE:
            return not _varies(user)
    return False


def _differences(rounded: list[Value]) -> dict[Value, Value]:
    """Each subtraction of the rounded values, with the data on its other side. Empty if they have any other use."""
    differences = {}
    for value in rounded:
        for user in value.users:
            if user in rounded or user.op is Op.DTYPE or (user.op is Op.TUPLE and not user.users):
                continue
            if user.op is not (Op.ADD if _is_negated(value) else Op.SUB):
                return {}
            data = user.inputs[1] if user.inputs[0] is value else user.inputs[0]
            # Taken from a statistic, it gives the rounding error, which the kernel then knows of.
            if _is_statistic(data) or not any(term.op is Op.LOAD for term in _terms(data)) or _is_summed(user):
                return {}
            differences[user] = data
    return differences


def _is_negated(value: Value) -> bool:
    match value.op:
        case Op.CONSTANT:
            return isinstance(value.known, int | float) and value.known < 0
        case Op.NEG:
            return not _is_negated(value.inputs[0])
        case Op.CAST | Op.VIEW:
            return _is_negated(value.inputs[0])
        case Op.MUL | Op.DIV:
            return _is_negated(value.inputs[0]) != _is_negated(value.inputs[1])
    return False


def _is_summed(value: Value) -> bool:
    """Whether the value or its exponential is summed, as in a second pass or a softmax, which undo any shift."""
    passing = (Op.CAST, Op.VIEW, Op.WHERE, Op.EXP)
    copies = reach([value], lambda step: [user for user in step.users if user.op in passing])
    return any(user.op is Op.SUM for copy in copies for user in copy.users)


def _twins(rounded: list[Value], values: list[Value]) -> list[Value]:
    """The casts that may repeat a rounding: it can be written out twice, or be implied by a store."""
    roundings = [value for value in rounded if value.op is Op.CAST and value.dtype in HALF and not _is_filled(value)]
    return [
        cast
        for rounding in roundings
        for cast in values
        if cast.op is Op.CAST and cast.dtype in (rounding.dtype, None)
        if cast.inputs[0].number == rounding.inputs[0].number
    ]
