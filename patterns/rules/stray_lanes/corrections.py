"""Is the padding that enters a sum taken away again, by the kernel or by the graph around it?"""

from fixed_inductor.patterns import EPSILON, Access, Trait, Value, facts, ops, paths, reach

_ADDS = (ops.ADD, ops.SUB, ops.ADDCMUL)
_LINEAR = (*_ADDS, ops.NEG, ops.MUL, ops.DIV, ops.SUM, ops.VIEW, ops.CAST, ops.WHERE, ops.BRANCH, ops.LOOP)


def is_corrected(total: Value) -> bool:
    """Whether a multiple of something that may count the stray lanes is later added to the sum, or taken from it."""

    def parts(value: Value) -> list[Value]:
        if value.op in (ops.LOAD, ops.LOOP) or value.has(Trait.REDUCES | Trait.COMPARES):
            return []
        return value.operands[:1] if value.op is ops.DIV else value.data

    later = list(reach([total], lambda x: (user for user in x.users if user.numel <= total.numel)))
    terms = [x for step in later if step.op in _ADDS for x in step.operands if x not in later]
    return any(map(_may_count, reach(terms, parts)))


def _may_count(value: Value) -> bool:
    """Any whole number may: the launcher or a constexpr can have worked it out. So may a sum that reads no block."""
    if value.op is ops.SUM:
        return not any(x.op is ops.LOAD and x.shape for x in paths.upstream(value.operand, lambda step: step.shape))
    low, high = facts.sampled_range(value)
    return low != 0 and float(low).is_integer() if low == high else value.is_integer


def may_be_corrected(total: Value) -> bool:
    """Whether anything but an epsilon is added to a multiple of the sum, before or after that is stored."""

    def multiples(value: Value) -> list[Value]:
        users = (x for x in value.users if x.op in _LINEAR and x.numel <= total.numel)
        return [x for x in users if x.op is not ops.DIV or x.operand is value]

    later = list(reach([total], multiples))
    terms = ((step, x) for step in later if step.op in (*_ADDS, ops.LOOP) for x in step.operands if x not in later)
    writes = (user for step in later for user in step.users if user.op in (ops.STORE, ops.ATOMIC))
    return not all(_is_harmless(*term) for term in terms) or any(_is_added_to(Access.of(x)) for x in writes)


def _is_harmless(step: Value, term: Value) -> bool:
    """Whether a term is where a running total starts, or guards a root or a division."""
    if (number := facts.literal(term)) is not None:
        return number >= 0 if step.op is ops.LOOP else abs(number) < EPSILON
    is_guarded = all(x.has(Trait.REDUCES_MAGNITUDE) or x.op is ops.DIV for x, _ in paths.readers(step))
    return step.op is ops.ADD and paths.origin(term).op is ops.INPUT and is_guarded


def _is_added_to(write: Access) -> bool:
    others = (x for x in Access.all_in(write.value) if x.pointer is write.pointer and x != write)
    return write.is_shifted or any(other.value.op is not ops.STORE for other in others)
