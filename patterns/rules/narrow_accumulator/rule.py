import torch
from torch import Tensor

from fixed_inductor.patterns import (
    HALF,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    facts,
    ops,
    paths,
    stored,
    widen,
)
from fixed_inductor.patterns.rules.narrow_accumulator.kernel_form import FEW, judge_total

_ADDITIONS = (ops.ADD, ops.SUB, ops.SCALED_ADD, ops.SCALED_SUB, ops.ADDCMUL)


class NarrowAccumulator(Rule):
    """Many terms are added, one at a time, to a total in fp16 or bf16.

    The total is rounded after each, and a term below half its last digit is lost: in bf16, a sum of ones stops at 256.
    `sum` and matmuls accumulate in fp32, but a loop over chunks does not, nor do `index_add` and `scatter_add`, nor
    does torch's `cumsum` kernel for CUDA.

    ```python
    for grad, x in zip(grads.split(128), inputs.split(128)):
        weight_grad += grad.T @ x
    ```

    **Repair.** The total is kept in fp32, and rounded once. The terms are computed as they were. Differences between
    the elements of a running sum are taken before it is rounded.

    **Left alone.** Up to 16 terms for each element; a residual stream, a compensated sum or any other total that is
    read on the way; terms that a router has weighted, most of which are 0; whole numbers that the dtype holds; a
    running count of a mask, which is for `narrow-integers` and `narrow-positions` to judge.

    **In a Triton kernel** it finds a 16-bit `tl.sum`, `tl.cumsum` or running total, and 16-bit atomic adds to an
    address that repeats. For those the graph passes an fp32 buffer, if the tensor is its own. A `tl.dot`, a sum that
    picks one lane, one addition for each address, and terms that are cast down on purpose are left alone.
    """

    name = "narrow-accumulator"
    advice = "keep the total in float32, and cast it once at the end"
    pattern = Op(_ADDITIONS) | Op((ops.CUMSUM, *ops.SCATTERED_SUMS), dtype=HALF)
    kernel_pattern = Op((ops.SUM, ops.CUMSUM, ops.ADD, ops.SUB, ops.ATOMIC), dtype=HALF)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        total = match.root
        if total.op in _ADDITIONS:
            return _judge_loop(total)
        return _judge_running_sum(total) if total.op is ops.CUMSUM else _judge_scatter(total)

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_total(match.root)


def _defect(at: Value, dtype: torch.dtype | None, region: list[Value]) -> Defect:
    problem = f"many terms are added one at a time to a total in {dtype}"
    return Defect(at, problem, Repair("the total is kept in float32, and rounded once", lambda: widen(region)), region)


# A loop.


def _judge_loop(last: Value) -> Verdict:
    if _roundings(last) < FEW or any(_total_before(reader) for reader, _ in paths.readers(last) if _adds(reader, last)):
        return None
    additions, region = [last], [last]
    while steps := _total_before(additions[-1]):
        additions.append(steps[0])
        region += steps
    narrow = [step for step in region if step.dtype in HALF]
    if all(map(facts.is_exact, narrow)):
        return LeftAlone("the dtype holds every total exactly")
    terms = [x for addition in additions for x in addition.operands if x not in region]
    if sum(map(_is_routed, terms)) >= len(additions) - FEW // 2:
        return LeftAlone("a router gives each element only a few of the terms")
    return _defect(narrow[0], narrow[0].dtype, region + _last_rounding(last))


def _adds(reader: Value, total: Value) -> bool:
    return reader.op in _ADDITIONS and total in _total_before(reader)


@stored
def _total_before(addition: Value) -> tuple[Value, ...]:
    """The trail from the addition that this one goes on from, if nothing else reads that total."""
    candidates = addition.operands if addition.op is ops.ADD else addition.operands[:1]
    trails = (paths.trail(x, paths.keeps_elements) for x in candidates if x.is_float)
    totals = [
        steps
        for steps in trails
        if steps[0].op in _ADDITIONS and steps[0].is_float and all(len(step.users) == 1 for step in steps)
    ]
    return tuple(max(totals, key=lambda steps: _roundings(steps[0]), default=()))


@stored
def _roundings(addition: Value) -> int:
    """How often the total has been rounded to half precision before this addition."""
    steps = _total_before(addition)
    return _roundings(steps[0]) + any(step.dtype in HALF for step in steps) if steps else 0


def _last_rounding(last: Value) -> list[Value]:
    return [user for user in last.users if user.op is ops.CAST and user.dtype in HALF]


def _is_routed(term: Value) -> bool:
    """Whether the term is weighted by a mask, by the largest of some scores, or by an input that is mostly 0."""
    if term.op is ops.WHERE:
        return True
    factors = facts.product(term).numerator
    weights = [factor for factor in factors if factor.numel < term.numel or paths.is_mask(factor)]
    sources = (source for weight in weights for source in paths.upstream(weight))
    return any(x.op is ops.TOPK or x.dtype == torch.bool or facts.sample(_is_mostly_zero, x) for x in sources)


def _is_mostly_zero(x: Tensor) -> bool:
    return 0 < 2 * int(x.count_nonzero()) <= x.numel()


# One op.


def _judge_running_sum(total: Value) -> Verdict:
    if facts.reduced_count(total) <= FEW:
        return LeftAlone("there are few terms")
    if facts.is_exact(total) or facts.looks_like_mask(total.operand):
        return LeftAlone("it counts")
    uses = list(paths.readers(total, lambda step: step.has(Trait.MOVES) and step.dtype in HALF))
    moved = {step for _, steps in uses for step in steps}
    differences = [
        step
        for reader, steps in uses
        if reader.op is ops.SUB and all(x in moved or x is total.operand for x in reader.operands)
        for step in (*steps, reader)
    ]
    differences += [step for reader, steps in uses if reader.op is ops.DIFF for step in (*steps, reader)]
    return _defect(total, total.dtype, [total, *differences])


def _judge_scatter(total: Value) -> Verdict:
    if total.option("reduce", "sum") not in ("sum", "mean") or not total.numel:
        return None
    terms, indices = total.data[-1], total.selectors
    count = indices[0].numel if total.op in (ops.SCATTER_ADD, ops.SCATTER_REDUCE) else terms.numel
    if count <= FEW * total.numel and not _is_crowded(total):
        return LeftAlone("there are few terms for each element")
    return _defect(total, total.dtype, [total])


def _is_crowded(scatter: Value) -> bool:
    """Whether the indices of this call send many terms to one place, as frequent tokens do."""
    if len(scatter.selectors) != 1 or not scatter.selectors[0].is_integer:
        return False
    index = paths.origin(scatter.selectors[0], lambda step: step.has(Trait.KEEPS_ORDER | Trait.BROADCASTS))
    is_list = scatter.op not in (ops.SCATTER_ADD, ops.SCATTER_REDUCE) or (
        index.numel == scatter.selectors[0].shape[scatter.option("dim", 0)]
    )
    return is_list and bool(facts.sample(_repeats_often, index))


def _repeats_often(index: Tensor) -> bool:
    return index.numel() > FEW and int(index.unique(return_counts=True)[1].max()) > FEW
