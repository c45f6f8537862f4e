import torch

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
    Var,
    Verdict,
    facts,
    ops,
    paths,
    reach,
    stored,
    widen,
)
from fixed_inductor.patterns.rules.premature_downcast.kernel_form import judge_rounding
from fixed_inductor.patterns.rules.premature_downcast.statistics import statistic

_WIDE = Var("wide", lambda value: value.dtype in (torch.float32, torch.float64))


class PrematureDowncast(Rule):
    """A mean is rounded to fp16 or bf16 before it is subtracted.

    The subtraction exists to find small differences, and the rounding removes them. For the bf16 row
    `[1, 1.0078125]`, the result is `[0, 0.0078125]` where `[-0.00390625, 0.00390625]` is right. liger-kernel 0.8.5
    does this in the Triton kernel of its sparsemax backward.

    ```python
    mean = grad.float().mean(-1, keepdim=True).to(grad.dtype)
    return grad - mean
    ```

    A mean, a sum over a count and a logsumexp all count, whether they are cast or computed in half precision, in a
    forward, a hand-written backward or a Triton kernel. So do fp32 values that are narrowed only to be averaged.

    In a graph, the mean may leave one element out, or be weighted as the data is, as in entmax's backward. Tokens'
    log-probabilities count too, where another policy's are subtracted from them.

    **Repair.** The region stays in fp32, and is rounded once, after the subtraction. Output dtypes do not change.

    **Left alone.** A rounded mean that is also returned, stored or added back; hi/lo splits and error feedback; fake
    quantization; a cast before the next layer's norm; a weighted term of a loss. A cast down and straight up again, on
    fp32 data, is only reported. So are log-probabilities that meet stored half-precision ones, which were rounded
    alike.
    """

    name = "premature-downcast"
    advice = "keep the statistic in float32, and cast the difference"
    pattern = Op((ops.SUB, ops.ADD)) | Op((ops.CAST, ops.MEAN), _WIDE, dtype=HALF)
    kernel_pattern = Op((ops.CAST, ops.SUM), dtype=HALF)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        if "wide" in match:
            return _judge_average(match.root)
        difference = match.root
        if not difference.is_float or (subtrahend := _subtrahend(difference)) is None:
            return None
        minuend = next((x for x in difference.operands if x is not subtrahend), subtrahend)
        if verdict := _judge_log_ratio(difference):
            return verdict
        first = _judge_side(difference, subtrahend, minuend)
        return first if isinstance(first, Defect) else _judge_side(difference, minuend, subtrahend) or first

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return judge_rounding(match.root)


def _judge_side(difference: Value, side: Value, other: Value) -> Verdict:
    steps = _carried(side)
    unweighted, weighted = _common_factor(steps[-1], other)
    steps += [step for x in unweighted for step in _carried(x)]
    region = [value for step in steps for value in statistic(step)]
    narrowed = [value for value in (*region, *steps) if value.dtype in HALF and not paths.is_view(value)]
    if not region or not narrowed:
        return None
    if facts.sampled_value(other) is not None:
        return LeftAlone("the other side is a constant")
    first = min(narrowed)
    if side is not _subtrahend(difference) and first.op is not ops.CAST and not _is_taken_over(other, region):
        return LeftAlone("it is the first term of a loss, or of a variance")

    onward = (paths.readers(step, lambda x: _carries(x) or x in steps) for step in steps if step in narrowed)
    uses = [use for readers in onward for use in readers if _is_ours(use[1], steps)]
    if not all(_subtrahend(reader) and not _is_rounding_error(reader) for reader, _ in uses):
        return LeftAlone("the rounded statistic has another use, so the subtraction must match it")
    region += [*steps, *weighted, *(value for reader, path in uses for value in (*path, reader))]
    if others := [value for step in _carried(other) for value in statistic(step)]:
        region += [*others, *_carried(other)]

    problem = f"a statistic is rounded to {first.dtype} before it is subtracted"
    if _is_round_trip(first) and not any(value.dtype in HALF for value in paths.trail(other)):
        return Defect(first, problem, "a cast down and straight up again may be fake quantization", [difference])
    repair = Repair("it stays in float32 until after the subtraction", lambda: widen(region))
    return Defect(first, problem, repair, [difference])


def _common_factor(side: Value, other: Value) -> tuple[list[Value], list[Value]]:
    """For `mean * w` beside `x * w`: the mean, and the steps from `x * w` to `other`."""
    steps = _carried(other)
    if side.op is not ops.MUL or steps[-1].op is not ops.MUL:
        return [], []
    for mean, weight in (side.operands, side.operands[::-1]):
        region = [value for step in _carried(mean) for value in statistic(step)]
        for data, factor in (steps[-1].operands, steps[-1].operands[::-1]):
            is_its_own = _is_taken_over(data, region) or _is_taken_over(steps[-1], region)
            if is_its_own and paths.same_elements(weight, factor):
                return [mean], steps
    return [], []


def _judge_log_ratio(difference: Value) -> Verdict:
    """In bf16, the log-probability of an ordinary token is rounded by more than a step of training changes it."""
    sides = [_token_log_probabilities(x) for x in difference.operands]
    region = [step for side in sides for step in side]
    narrowed = [step for step in region if step.dtype in HALF and not step.is_inserted]
    if not narrowed or _is_rounding_error(difference):
        return None
    others = [x for x, side in zip(difference.operands, sides, strict=True) if not side]
    is_ratio = any(reader.op is ops.EXP for reader, _ in paths.readers(difference, _carries))
    if others and not (is_ratio and others[0].numel == difference.numel > 1):
        return LeftAlone("the other side is not known to hold log-probabilities")
    first = min(narrowed)
    problem = f"log-probabilities are rounded to {first.dtype} before they are subtracted"
    if any(step.dtype in HALF for other in others for step in _carried(other)):
        return Defect(first, problem, "the others are stored in half precision, and rounded alike", [difference])
    repair = Repair("they stay in float32 until after the subtraction", lambda: widen([*region, difference]))
    return Defect(first, problem, repair, [difference])


def _token_log_probabilities(value: Value) -> list[Value]:
    """The steps from each `log_softmax` that `value` holds picked elements of."""
    steps = _carried(value) if _holds_log_probabilities(value) else []
    return steps if any(step.op is ops.GATHER for step in steps) else []


@stored
def _holds_log_probabilities(value: Value) -> bool:
    cargo = _cargo(value)
    return all(map(_holds_log_probabilities, cargo)) if cargo else value.op is ops.LOG_SOFTMAX


def _judge_average(narrowing: Value) -> Verdict:
    if narrowing.is_inserted or _is_rounding_error(narrowing.operand):
        return None
    region = [narrowing]
    if narrowing.op is ops.CAST:
        uses = list(
            paths.readers(narrowing, lambda step: step.op is ops.SUM or (_carries(step) and step.dtype in HALF))
        )
        if len(uses) != 1 or uses[0][0].op is ops.LOGSUMEXP or not (average := statistic(uses[0][0])):
            return None
        region += [*uses[0][1], *average, *(x for step in uses[0][1] if step.op is ops.STACK for x in _carried(step))]
    problem = f"float32 values are rounded to {narrowing.dtype} only to be averaged"
    return Defect(narrowing, problem, Repair("they are averaged first", lambda: widen(region)), region)


def _carries(value: Value) -> bool:
    return bool(_cargo(value))


def _cargo(value: Value) -> list[Value]:
    """The operands that `value` only rearranges, retypes, negates or masks."""
    if paths.rearranges(value) or value.op in (ops.NEG, ops.NAN_TO_NUM):
        return [value.operand]
    if value.has(Trait.JOINS):
        return value.operands
    candidates = value.data if value.op in (ops.WHERE, ops.MUL) else []
    data = [x for x in candidates if facts.literal(x) not in (0, -1) and not facts.looks_like_mask(x)]
    return data if len(data) == 1 else []


def _carried(value: Value) -> list[Value]:
    """`value`, and the values upstream whose elements it carries."""
    return list(reach([value], _cargo))


def _is_ours(path: list[Value], steps: list[Value]) -> bool:
    """False for a path that takes another part, such as the variance, out of a stack of statistics."""
    stacks = [step for step in steps if step.has(Trait.JOINS)]
    if all(any(map(statistic, _carried(part))) for stack in stacks for part in stack.operands):
        return True
    picks = [step for step in path if step.spelling in ("slice", "select", "getitem")]
    return not picks or any(paths.same_elements(picks[0], step) for step in steps)


def _subtrahend(value: Value) -> Value | None:
    """The operand that is subtracted, if `value` is a difference in any spelling."""
    if value.op not in (ops.ADD, ops.SUB):
        return None
    left, right = value.operands
    is_left_negative, is_right_negative = _is_negated(left), _is_negated(right) != (value.op is ops.SUB)
    return None if is_left_negative == is_right_negative else left if is_left_negative else right


@stored
def _is_negated(value: Value) -> bool:
    flips = value.op is ops.NEG or (value.op is ops.MUL and -1 in map(facts.literal, value.operands))
    cargo = _cargo(value)
    return flips != (bool(cargo) and all(map(_is_negated, cargo)))


def _is_taken_over(data: Value, region: list[Value]) -> bool:
    source = paths.origin(data, lambda step: paths.rearranges(step) or step.op is ops.AMAX)
    return any(paths.origin(operand) is source for value in region for operand in value.operands)


def _is_rounding_error(value: Value) -> bool:
    """The low half of a hi/lo split."""
    return _subtrahend(value) is not None and paths.same_elements(*(_carried(x)[-1] for x in value.operands))


def _is_round_trip(narrowing: Value) -> bool:
    is_written_out = narrowing.op is ops.CAST and not narrowing.is_inserted
    return is_written_out and all(x.op is ops.CAST and x.frames[:1] == narrowing.frames[:1] for x in narrowing.users)
