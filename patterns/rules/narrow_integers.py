import math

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
    cast,
    facts,
    ops,
    paths,
    reach,
    set_operand,
    stored,
    widen,
)

_ORDERS, _EQUALITIES = (ops.LT, ops.LE, ops.GT, ops.GE), (ops.EQ, ops.NE)
_ARITHMETIC = (ops.ADD, ops.SUB, ops.NEG, ops.ABS, ops.ROUND, ops.CLAMP, ops.MAXIMUM, ops.MINIMUM, ops.REMAINDER)
_SCALINGS = (ops.MUL, ops.DIV, ops.FLOORDIV)


class NarrowIntegers(Rule):
    """Whole numbers too large for fp16 or bf16 are held in it, and then compared or used as indices.

    bf16 holds every whole number up to 256, and fp16 up to 2048. Beyond that, neighbours become equal: a mask gains or
    loses columns, and an index points at the wrong row. A cast can do it, and so can a comparison of integers with a
    half-precision tensor.

    ```python
    columns = torch.arange(width, dtype=boxes.dtype)
    return (columns >= boxes[:, :1]) & (columns < boxes[:, 1:])
    ```

    A range, a count of a mask and an integer input are all such numbers. Their size is judged in the call that is
    compiled.

    **Repair.** They stay in fp32 until they are compared or made integers again.

    **Left alone.** Numbers that the dtype holds; a comparison with a constant that rounding cannot cross, such as
    `count > 0`; codes that are scaled, as in dequantizing; scores that hold a positional bias, and are tested for
    equality; a rounding whose error the program measures. These are only reported: half-precision data, which may have
    been rounded alike, in a test for equality or in any comparison with an integer input; a threshold that is taken
    from the rounded numbers, as by `topk`; and numbers too large for fp32 as well.
    """

    name = "narrow-integers"
    advice = "keep positions, counts and ids in an integer dtype or in float32"
    pattern = Op((*_ORDERS, *_EQUALITIES)) | Op(ops.CAST, dtype=(torch.int32, torch.int64))

    def judge(self, match: Match, facts: Facts) -> Verdict:
        use = match.root
        if promotion := _promotion(use):
            return _judge_promotion(use, *promotion)
        region = list(reach([x for x in use.operands if _is_affected(x)], _wide_operands))
        if not (rounded := sorted(filter(_is_rounded, region))):
            return None
        if use.op in _EQUALITIES and not all(_is_whole(x) for x in use.operands if x in region):
            return LeftAlone("what is tested for equality is data, such as a score with a bias")
        if any(map(_is_measured, rounded)):
            return LeftAlone("the program measures the error of the rounding")
        if _cannot_cross(use):
            return LeftAlone("rounding takes no number across the constant that it is compared with")
        others = [x for x in use.operands if x not in region and x.dtype in HALF]
        repair = Repair("they stay in float32", lambda: widen([*region, use]))
        doubt = _doubt(use, rounded, others) or _second_path(use, region, rounded)
        return _defect(rounded[0], rounded[0].dtype, use, doubt or repair)


def _defect(at: Value, dtype: torch.dtype | None, use: Value, repair: Repair | str) -> Defect:
    purpose = "made integers" if use.op is ops.CAST else "compared"
    problem = f"whole numbers above {_last_exact(dtype)} are rounded to {dtype}, and then {purpose}"
    return Defect(at, problem, repair, [use])


def _doubt(use: Value, numbers: list[Value], others: list[Value]) -> str | None:
    if max(map(_size, numbers)) > _last_exact(torch.float32):
        return "float32 cannot hold them either"
    if (use.op in _EQUALITIES or any(map(_is_given, numbers))) and not all(map(_is_whole, others)):
        return "what they are compared with may have been rounded in the same way"
    return None


def _second_path(use: Value, region: list[Value], rounded: list[Value]) -> str | None:
    outside = (x for step in (*region, use) for x in step.operands if x not in region and x.is_float)
    if any(paths.is_computed_from(x, numbers) for x in outside for numbers in rounded):
        return "they meet a value that is computed from them, and would stay rounded"
    return None


def _is_given(numbers: Value) -> bool:
    """Whether they are an input, such as timesteps, of which the caller may hold a rounded copy."""
    return _uncast(numbers, paths.rearranges).op is ops.INPUT


def _is_measured(rounded: Value) -> bool:
    """Whether it is held against the numbers that it was cast from, to test a round trip or to keep the remainder."""
    readers = (reader for reader, _ in paths.readers(rounded, lambda step: step.op is ops.CAST))
    pairs = (reader.operands for reader in readers if reader.op in (ops.SUB, *_EQUALITIES))
    return any(_uncast(a) is _uncast(b) for a, b in pairs)


def _uncast(value: Value, through: paths.Through = paths.keeps_elements) -> Value:
    return paths.origin(value, lambda step: step.op is ops.CAST or through(step))


def _promotion(use: Value) -> tuple[Value, Value] | None:
    """The integers that a comparison converts to half precision, and the operand whose dtype they take."""
    for integers, other in (use.operands, use.operands[::-1]) if use.op is not ops.CAST else ():
        if other.dtype in HALF and not _is_affected(other) and integers.is_integer and not integers.is_number:
            return (integers, other) if _size(integers) > _last_exact(other.dtype) else None
    return None


def _judge_promotion(use: Value, integers: Value, other: Value) -> Verdict:
    if facts.range(other).magnitude < _last_exact(other.dtype):
        return LeftAlone("rounding takes no number across the ones that it is compared with")

    def repair() -> None:
        set_operand(use, use.operands.index(other), cast(use, other, torch.float32))

    doubt = _doubt(use, [integers], [other])
    return _defect(use, other.dtype, use, doubt or Repair("they are compared in float32", repair))


def _cannot_cross(use: Value) -> bool:
    """Whether the numbers are only compared with constants, and rounding changes none that is near one."""
    numbers = [x for x in use.operands if _is_affected(x)]
    is_scaled = use.op is not ops.CAST and not all(map(_is_whole, numbers))
    constants = list(map(_compared_constant, use.users if use.op is ops.CAST else [use]))
    margin = min(map(_least_changed, numbers))
    return all(x is not None and (math.isinf(x) or is_scaled or abs(x) < margin) for x in constants)


def _compared_constant(test: Value) -> float | None:
    numbers = map(facts.sampled_value, test.operands if test.op in (*_ORDERS, *_EQUALITIES) else ())
    return next((number for number in numbers if number is not None), None)


@stored
def _least_changed(value: Value) -> float:
    """A magnitude that every element which rounding has changed reaches, before and after, with the same sign."""
    sources = _wide_operands(value)
    least = min(map(_least_changed, sources), default=math.inf)
    if sources and not _keeps_magnitude(value):
        is_offset = value.op in (ops.ADD, ops.SUB) and len(sources) == 1
        offsets = (facts.sampled_range(x).magnitude for x in value.data if x not in sources)
        least = least - sum(offsets) if is_offset else 0
    return min(least, _last_exact(value.dtype)) if _is_rounded(value) else least


def _keeps_magnitude(step: Value) -> bool:
    """Whether whole numbers come out no smaller, if at all."""
    if step.op in (ops.ADD, ops.SUM, ops.CUMSUM):
        return _is_tally(step)
    return step.has(Trait.MOVES | Trait.PICKS) or step.op in (ops.CAST, ops.GETITEM, ops.ABS, ops.NEG, ops.MUL)


@stored
def _is_tally(value: Value) -> bool:
    """Whether it has no negative terms."""
    if facts.sampled_range(value).low >= 0 or facts.looks_like_mask(value):
        return True
    combines = value.has(Trait.MOVES | Trait.PICKS) or value.op in (ops.CAST, ops.ADD, ops.MUL, ops.SUM, ops.CUMSUM)
    return combines and all(map(_is_tally, value.data))


def _last_exact(dtype: torch.dtype | None) -> int:
    assert dtype is not None
    return int(2 / torch.finfo(dtype).eps)


@stored
def _is_affected(value: Value) -> bool:
    """Whether it holds rounded whole numbers, or coordinates that are computed from them."""
    return value.is_float and (_is_rounded(value) or any(map(_is_affected, _carried(value))))


def _carried(value: Value) -> list[Value]:
    """The operands whose numbers are still positions or counts in `value`. A product with data holds neither."""
    if value.op in _SCALINGS:
        return value.data if all(facts.sampled_value(x) is not None or _is_whole(x) for x in value.data) else []
    moves = value.has(Trait.MOVES) or value.op in (ops.CAST, ops.GETITEM)
    return value.data if moves or value.op in _ARITHMETIC or _is_whole(value) else []


def _wide_operands(value: Value) -> list[Value]:
    return [x for x in _carried(value) if _is_affected(x)]


@stored
def _is_rounded(value: Value) -> bool:
    if value.dtype not in HALF or value.op is ops.INPUT or not _is_whole(value) or facts.literal(value) is not None:
        return False
    is_new = not paths.is_view(value) and not value.has(Trait.MOVES | Trait.PICKS) and value.op is not ops.GETITEM
    return is_new and _size(value) > _last_exact(value.dtype) and _counts(value) and not facts.is_exact(value)


@stored
def _counts(value: Value) -> bool:
    """False for flags and constants alone, of which an additive mask is made."""
    if value.op is ops.INPUT:
        return not value.is_number and _size(value) > 1
    return value.op in (ops.ARANGE, ops.SUM, ops.CUMSUM) or (
        value.dtype != torch.bool and any(map(_counts, value.data))
    )


@stored
def _is_whole(value: Value) -> bool:
    """Whether it is made of integers and masks. What `round` gives is whole too, but was never exact."""
    if (number := facts.literal(value)) is not None:
        return float(number).is_integer()
    if value.is_integer or value.dtype == torch.bool or isinstance(value.example, torch.SymInt):
        return True
    if value.op is ops.INPUT:
        return value.numel > 1 and not value.requires_grad and facts.looks_like_mask(value)
    keeps = value.has(Trait.KEEPS_WHOLE) and not value.has(Trait.CONTRACTS)
    return keeps and all(map(_is_whole, value.data))


@stored
def _size(value: Value) -> float:
    """The largest magnitude that whole numbers may have in the call being compiled. It is 0 if that is not known."""
    if value.op is ops.INPUT and not value.is_number:
        return 1 if value.is_float or value.dtype == torch.bool else facts.sample(_largest, value) or 0
    sizes = [_size(x) for x in value.data if x.op is not ops.NUMBER or facts.literal(x) is not None]
    if value.op in (ops.SUM, ops.CUMSUM):
        size = sizes[0] * facts.reduced_count(value)
    elif value.op in (ops.ADD, ops.SUB, ops.MUL):
        size = math.prod(sizes) if value.op is ops.MUL else sum(sizes) if value.op is ops.ADD else max(sizes)
    elif value.has(Trait.MOVES) or value.op in (ops.CAST, ops.GETITEM, ops.NEG, ops.ABS, ops.CLAMP):
        size = max(sizes, default=0)
    else:
        is_known = (
            value.is_number or value.has(Trait.FACTORY | Trait.COMPARES | Trait.MODULAR) or value.op is ops.ONE_HOT
        )
        size = math.inf if is_known else 0
    size = min(size, facts.sampled_range(value).magnitude)
    return size if size < 2**31 - 1 else 0


def _largest(x: Tensor) -> float:
    return float(x.double().abs().max()) if x.numel() else 0
