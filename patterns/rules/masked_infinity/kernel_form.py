"""Exponentials of a Triton kernel that leave the range where a mask, a shift or a logarithm should have saved them."""

import math

import torch

from fixed_inductor.patterns import (
    Access,
    CannotRepair,
    Defect,
    Failure,
    LeftAlone,
    Match,
    Op,
    Repair,
    Trait,
    Value,
    Var,
    Verdict,
    facts,
    ops,
    paths,
    reach,
    rewrite_source,
    source_of,
)

_EXPONENTIALS = (ops.EXP, ops.EXP2)
_LOGARITHM_OF = {ops.EXP: (ops.LOG, ops.LOG1P), ops.EXP2: (ops.LOG2,)}
_BOUNDS = (ops.ABS, ops.CLAMP, ops.MINIMUM, ops.MAXIMUM)
#: From here on, 1 is lost beside the exponential in any dtype. It overflows a little later.
_THRESHOLD = 80

_EXP = Op(_EXPONENTIALS, Var("x"), name="exp", direct=True)
_SOFTPLUS = Op((ops.LOG, ops.LOG2), 1 + _EXP) | Op(ops.LOG1P, _EXP)
_FROM_MINUS_INFINITY = Var("top", lambda x: x.op is ops.LOOP and facts.literal(x.operand) == -math.inf)
PATTERN = Op(ops.MUL, Var("exposed"), Var("masking")) | _SOFTPLUS | Op(ops.MAXIMUM, _FROM_MINUS_INFINITY, Var("block"))


def judge_exponential(match: Match) -> Verdict:
    if "top" in match:
        carried = match["top"].operands[1]  # The maximum, or a log-sum-exp that is built on it.
        is_running = carried is match.root or (carried.op is ops.ADD and match.root in carried.operands)
        return _judge_running_maximum(match.root, match["block"]) if is_running else None
    if "exp" in match:
        return _judge_softplus(match.root, match["exp"])
    return _judge_product(match.root, match["exposed"], match["masking"])


def _is_tested(value: Value, source: Value) -> bool:
    return any(paths.shares_data(test, source) and _reads_floats(test) for test, _ in value.conditions)


def _reads_floats(test: Value) -> bool:
    return any(source.is_float for source in test.ancestors())


def _may_overflow(exponential: Value) -> bool:
    return math.isinf(facts.range(exponential).high)


# A product with a mask.


def _judge_product(product: Value, exposed: Value, masking: Value) -> Verdict:
    masks = [x for x in facts.product(masking).numerator if paths.is_mask(x)]
    exponentials = [x for x in facts.product(exposed).numerator if x.op in _EXPONENTIALS and _may_overflow(x)]
    factors = [factor for x in exponentials for factor in facts.product(x.operand).powers.items()]
    gaps = [gap for gap, power in factors if gap.op is ops.SUB and power == 1]  # A square has one sign in all lanes.
    if not masks or not gaps or any(map(paths.is_mask, facts.product(exposed).numerator)):
        return None
    if any(paths.is_mask(factor) for factor, _ in factors):
        return LeftAlone("the exponent is masked too")
    if all(map(_is_shifted_by_its_maximum, gaps)):
        return LeftAlone("the exponent is shifted by its maximum")
    if all(_only_hides_padding(mask, gaps) for mask in masks):
        return LeftAlone("the mask only hides padding, which the loads have filled")
    if all(any(side.op.is_opaque for test in _comparisons(mask) for side in test.operands) for mask in masks):
        return LeftAlone("nothing is known of the mask, which may be a random one for dropout")
    if facts.is_handled(product, Failure.NAN):
        return LeftAlone("the kernel handles the result")

    def repair() -> None:
        selection = f"tl.where({source_of(masking, product)} != 0, {{}}, 0)"
        try:
            rewrite_source(exposed, selection, product)
        except CannotRepair:  # It is the variable of a `*=`.
            rewrite_source(product, selection)

    problem = "where an exponential overflows in lanes that a Triton kernel multiplies by a mask, the result is NaN"
    outcome = "this graph launches a copy of the kernel in which those lanes give 0"
    return Defect(product, problem, Repair(outcome, repair), exponentials)


def _is_shifted_by_its_maximum(gap: Value) -> bool:
    """The maximum may be a running one, or be part of a log-sum-exp."""
    passes = (ops.VIEW, ops.CAST, ops.MAXIMUM, ops.WHERE, ops.LOOP, ops.ADD)
    return any(shift.op is ops.AMAX for shift in paths.upstream(gap.operands[1], lambda step: step.op in passes))


def _comparisons(mask: Value) -> list[Value]:
    parts = paths.upstream(mask, lambda step: not step.has(Trait.COMPARES))
    return [part for part in parts if part.has(Trait.COMPARES)]


def _only_hides_padding(mask: Value, gaps: list[Value]) -> bool:
    loads = [Access.of(source) for gap in gaps for source in gap.ancestors() if source.op is ops.LOAD]
    bounds = [test for load in loads if load.mask for test in _comparisons(load.mask)]
    return all(any(map(test.is_computed_like, bounds)) for test in _comparisons(mask))


# A running maximum.


def _judge_running_maximum(top: Value, block: Value) -> Verdict:
    if not (gaps := _shifted_by(top)):
        return None
    if not _may_be_hidden_whole(block, top):
        return LeftAlone("the first block of each row has a finite element, or is the whole row")
    if all(facts.is_handled(gap, Failure.NAN) or _is_tested(gap, top) for gap in gaps):
        return LeftAlone("the kernel handles the result")

    def repair() -> None:
        for gap, shift in (gaps | _shifted_by(block)).items():
            rewrite_source(shift, 'tl.where({} == float("-inf"), 0, {})', gap)
        # The total is 0 until then, and some kernels divide by it on each turn.
        later = list(reach([*gaps], lambda x: (user for user in x.users if top.loops[-1] in user.loops)))
        totals = [x.operands[1] for x in later if x.op is ops.LOOP]
        for quotient in (x for x in later if x.op is ops.DIV and paths.origin(x.operands[1]) in totals):
            rewrite_source(quotient.operands[1], "tl.where({} == 0, 1.0, {})", quotient)

    problem = (
        "if a row starts with a block of -inf, a Triton kernel subtracts its running maximum of -inf, and gets NaN"
    )
    outcome = "this graph launches a copy of the kernel that shifts by 0 while the maximum is -inf"
    return Defect(min(gaps), problem, Repair(outcome, repair), [top, *gaps])


def _shifted_by(maximum: Value) -> dict[Value, Value]:
    """The exponents that it is subtracted in, each with the form that it has there."""

    def is_form(step: Value) -> bool:
        return step.op in (ops.VIEW, ops.CAST) or (step.op is ops.MUL and not all(x.shape for x in step.operands))

    uses = paths.readers(maximum, is_form)
    return {x: steps[-1] for x, steps in uses if x.op is ops.SUB and x.operands[1] is steps[-1] and _is_exponent(x)}


def _is_exponent(gap: Value) -> bool:
    uses = paths.readers(gap, lambda step: step.op in (ops.VIEW, ops.CAST, ops.MUL, ops.DIV))
    return any(reader.op in _EXPONENTIALS for reader, _ in uses)


def _may_be_hidden_whole(block: Value, at: Value) -> bool:
    """Whether loaded scores may be -inf, or a mask hides the first block of a row that has later ones."""

    def sources(step: Value) -> list[Value]:
        if step.op is ops.LOAD or math.isfinite(facts.range(step).low):
            return []
        if step.op in (ops.MUL, ops.DIV, ops.SUB):  # A scale or a shift is not -inf.
            return [x for x in step.operands[: 2 if step.op is ops.MUL else 1] if x.shape == step.shape]
        passes = step.op in (ops.CAST, ops.BRANCH) or step.has(Trait.MOVES | Trait.PICKS | Trait.ADDS)
        return step.data if passes and step.op not in (ops.SUM, ops.CUMSUM) else []

    steps = list(reach([block], sources))
    if any(step.op is ops.LOAD and step.is_float and step.shape and not _is_whole_row(step) for step in steps):
        return True
    fills = (
        (x, side) for x in steps if x.op is ops.WHERE for side in (0, 1) if facts.literal(x.data[side]) == -math.inf
    )
    return any(_hides_a_start(where.operand, bool(side), at) for where, side in fills)


def _is_whole_row(load: Value) -> bool:
    """Whether one turn of one loop reads it all. A row that is all -inf has no softmax in any case."""
    layout, is_once = Access.of(load).layout, all(facts.turns(loop, False) <= 1 for loop in load.loops[-1:])
    return is_once and layout is not None and load.shape[-1:] >= layout.shape[-1:]


def _hides_a_start(mask: Value, keeps: bool, at: Value) -> bool:
    if any(source.op is ops.LOAD and source.shape for source in mask.ancestors()):
        return True
    for program in (0, -1):
        first, last = (facts.probe(mask, at, program, turn) for turn in (0, -1))
        if first is not None and last is not None and torch.any((last == keeps).any(-1) & ~(first == keeps).any(-1)):
            return True
    return False


# A softplus.


def _judge_softplus(logarithm: Value, exponential: Value) -> Verdict:
    if logarithm.op not in _LOGARITHM_OF[exponential.op] or logarithm.shape != exponential.shape:
        return None
    if not _may_overflow(exponential):
        return LeftAlone("the exponent is known to be small")
    steps = paths.upstream(exponential.operand, lambda step: step.has(Trait.ELEMENTWISE))
    if any(step.op in _BOUNDS or (step.op is ops.WHERE and _reads_floats(step.operand)) for step in steps):
        return LeftAlone("the kernel bounds the exponent, or chooses it by a test of the data")
    if any(end is not logarithm for end, _ in paths.readers(exponential, lambda x: x.op in (ops.ADD, ops.CAST))):
        return LeftAlone("something else reads the exponential, and would be infinite still")
    if facts.is_handled(logarithm, Failure.PLUS_INFINITY) or _is_tested(logarithm, exponential.operand):
        return LeftAlone("the kernel has a threshold of its own")

    def repair() -> None:
        x = source_of(exponential.operand, logarithm)
        rewrite_source(logarithm, f"tl.where({x} > {_THRESHOLD}, {x}, {{}})")

    problem = "a Triton kernel computes log(1 + exp(x)), which is infinite where the exponential overflows"
    outcome = f"this graph launches a copy of the kernel that gives x itself above {_THRESHOLD}"
    return Defect(logarithm, problem, Repair(outcome, repair), [exponential])
