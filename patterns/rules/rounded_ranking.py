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

_PLACES = (ops.ARGMAX, ops.ARGMIN, ops.ARGSORT)
_RANKINGS = (*_PLACES, ops.TOPK, ops.SORT, ops.AMAX, ops.AMIN)
_SCORING = (ops.CAST, ops.ADD, ops.SUB, ops.NEG, ops.SIGMOID, ops.SOFTMAX, ops.LOG_SOFTMAX)


class RoundedRanking(Rule):
    """Scores or biases in fp32 are rounded to half precision just before `topk`, `sort` or `argmax`.

    bf16 has 8 bits, so near scores tie, and the tie goes to whichever comes first. A router then favours its first
    experts, and does not feel the small steps of a balancing bias.

    ```python
    weights = logits.softmax(-1, dtype=torch.float32).to(hidden.dtype)
    weights, experts = weights.topk(2)
    ```

    **Repair.** The scores are ranked in fp32, and the chosen ones are rounded afterwards. That changes the routing
    that a checkpoint was trained with, so this rule only reports unless `opt_in` names it.

    **Left alone.** Scores that were never wider, or that half precision holds exactly; a ranking of which only the
    values are used; features that a norm has computed in fp32; a mask that is added to the scores.
    """

    name = "rounded-ranking"
    advice = "rank the float32 scores, and cast the ones that are chosen"
    opt_in = True
    pattern = Op(_RANKINGS, Var("scores", lambda value: value.is_float))

    def judge(self, match: Match, facts: Facts) -> Verdict:
        ranking = match.root
        if ranking.spelling == "getitem" or not _is_rounded(match["scores"]):
            return None
        if ranking.op not in _PLACES and not any(part.op in _PLACES and part.users for part in ranking.users):
            return LeftAlone("only the values are used, which rounding keeps in order")
        region = list(reach([match["scores"]], lambda step: filter(_is_rounded, _scores_in(step))))
        first = min(filter(_narrows, region))
        repair = Repair("they are ranked in float32", lambda: widen([*region, ranking]))
        return Defect(first, f"scores are rounded to {first.dtype} before they are ranked", repair, [ranking])


@stored
def _is_rounded(scores: Value) -> bool:
    return scores.is_float and (_narrows(scores) or any(map(_is_rounded, _scores_in(scores))))


def _scores_in(value: Value) -> list[Value]:
    """The operands that are scores or biases if `value` is. A sum with more than a bias may be a residual stream."""
    if value.op in (ops.ADD, ops.SUB):
        has_bias = any(x.numel < value.numel for x in value.operands)
        return value.operands if has_bias else []
    if value.has(Trait.SCALES):
        return value.operands if facts.sampled_scale(value) is not None else []
    return value.data if value.op in _SCORING or value.has(Trait.MOVES) else []


def _narrows(value: Value) -> bool:
    """Whether it is a cast of the program's own that takes digits from scores."""
    if value.op is not ops.CAST or value.dtype not in HALF or value.is_inserted or value.numel == 1:
        return False
    sources = [step.dtype for step in paths.trail(value.operand)]
    if not all(dtype in (torch.float32, torch.float64) for dtype in sources) or facts.is_exact(value):
        return False
    return not _is_normalised(source := paths.origin(value)) and not _is_mask(source)


def _is_normalised(value: Value) -> bool:
    norms = (ops.LAYER_NORM, ops.RMS_NORM, ops.GROUP_NORM, ops.NORMALIZE, ops.RSQRT)
    return any(factor.op in norms for factor in facts.product(value).powers)


@stored
def _is_mask(value: Value) -> bool:
    """Flags, and constants that flags choose or scale."""
    if facts.literal(value) is not None or facts.looks_like_mask(value):
        return True
    is_plain = value.has(Trait.MOVES) or value.op in (ops.CAST, ops.ADD, ops.SUB, ops.MUL)
    return is_plain and all(map(_is_mask, value.data))
