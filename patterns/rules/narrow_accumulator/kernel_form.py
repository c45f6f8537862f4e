"""Totals that a Triton kernel keeps in 16 bits: in a reduction, in a loop, or in memory by atomics."""

import torch

from fixed_inductor.patterns import (
    HALF,
    Access,
    Defect,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    facts,
    keep_in_fp32,
    ops,
    pass_copy,
    paths,
)

#: So many roundings cost about one unit in the last place, since they do not all go one way.
FEW = 16
_IN_FLOAT32 = "this graph launches a copy of the kernel that keeps the total in float32"


def judge_total(value: Value) -> Verdict:
    if value.op is ops.ATOMIC:
        return _judge_atomic(Access.of(value))
    if value.dtype not in HALF or value.is_inserted:
        return None
    return _judge_turn(value) if value.op in (ops.ADD, ops.SUB) else _judge_reduction(value)


def _problem(value: Value, how: str) -> str:
    if value.flow.is_supposed:
        return f"if its pointers are 16 bits wide, a Triton kernel adds many terms {how} in that precision"
    return f"a Triton kernel adds many terms {how} in {value.dtype}"


def _judge_reduction(total: Value) -> Verdict:
    if facts.reduced_count(total) <= FEW:
        return LeftAlone("there are few terms")
    if facts.has_one_term(total.operand) or facts.is_exact(total):
        return LeftAlone("the dtype holds the total exactly")
    if total.option("dtype") or any(map(_is_downcast, paths.upstream(total.operand, _multiplies))):
        return LeftAlone("the terms are rounded on purpose, as a reference does")
    uses = list(paths.readers(total, lambda step: paths.is_transparent(step) or facts.sampled_scale(step)))
    if uses and all(reader.op is ops.SUB and reader.numel != total.numel for reader, _ in uses):
        return LeftAlone("it is only subtracted, which is for `premature-downcast` to judge")
    return Defect(total, _problem(total, f"by tl.{total.spelling}"), Repair(_IN_FLOAT32, lambda: keep_in_fp32([total])))


def _multiplies(step: Value) -> bool:
    return step.op is ops.MUL or paths.is_view(step)


def _is_downcast(value: Value) -> bool:
    return value.op is ops.CAST and value.dtype in HALF and value.operand.dtype in (torch.float32, torch.float64)


def _judge_turn(addition: Value) -> Verdict:
    loop = next((x for x in addition.operands if x.op is ops.LOOP and x.operands[1] is addition), None)
    if loop is None or (step := facts.increment(loop)) is None:
        return None
    if loop in step[0].ancestors():
        return LeftAlone("each term depends on the total, as in a recurrence")
    if any(user.op is ops.SUB and set(user.operands) == {addition, loop} for user in addition.users):
        return LeftAlone("the kernel measures each rounding, as a compensated sum does")
    if facts.turns(loop.loops[-1]) <= FEW:
        return LeftAlone("there are few terms")
    if step[0].has(Trait.CONTRACTS):
        return LeftAlone("a dot is told to accumulate in 16 bits, for speed")
    if facts.has_one_term(step[0]):
        return LeftAlone("each element gets one term")
    repair = Repair(_IN_FLOAT32, lambda: keep_in_fp32([loop, addition]))
    return Defect(addition, _problem(addition, "to a running total"), repair)


def _judge_atomic(access: Access) -> Verdict:
    atomic, pointer, layout = access.value, access.pointer, access.layout
    if atomic.spelling != "atomic_add" or atomic.dtype not in HALF or pointer is None or pointer.input is None:
        return None
    if layout is None or access.visits is None:
        return LeftAlone("it is not known how often an address repeats")
    is_indexed = any(source.op is ops.LOAD for source in atomic.operand.ancestors())
    if is_indexed and access.visits == layout.numel:
        return LeftAlone("there is one addition for each address, as in a permutation")
    if access.visits <= FEW * (max(layout.shape[-1:], default=1) if is_indexed else layout.numel):
        return LeftAlone("there are few terms for each address")

    problem = (
        f"a Triton kernel adds many terms atomically to `{pointer.input.name}`, which rounds each to {atomic.dtype}"
    )
    remedy: Repair | str = Repair(
        "this graph passes a float32 buffer, and rounds it once", lambda: pass_copy(pointer, torch.float32)
    )
    others = (each.value for each in Access.all_in(atomic) if each.pointer in (pointer, None))
    if any(other.spelling != "atomic_add" or other.users for other in others):
        remedy = "the kernel may do more with that tensor than add to it"
    return Defect(atomic, problem, remedy)
