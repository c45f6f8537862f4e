from functools import partial

from fixed_inductor.patterns import (
    Defect,
    Facts,
    Failure,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Var,
    Verdict,
    ops,
    paths,
)
from fixed_inductor.patterns.rules.mask_overflow.masks import is_pushed_over, mask_in, overflows
from fixed_inductor.patterns.rules.mask_overflow.repair import (
    added_mask,
    can_widen,
    floor_mask,
    floor_scores,
    floor_shifted_scores,
    widen_masks,
)

_SOFTMAXES = (ops.SOFTMAX, ops.LOG_SOFTMAX)
_SHIFTED = Op(ops.SUB, Var("scores"), Op(ops.AMAX, Var("scores")), name="shifted")


class MaskOverflow(Rule):
    """A finite mask constant, or the sum of two, becomes -inf before a softmax.

    The constant is finite so that a fully masked row stays finite. But -1e9 is -inf in fp16, fp32's minimum is -inf
    in bf16, and so is any minimum that is added to itself or scaled up. The row becomes NaN. In fp16, a score of -16
    is enough to take the minimum there. That counts where a literal -inf hides the rest of the row.

    ```python
    scores = scores + padding_mask + segment_mask  # Each holds finfo(dtype).min.
    return scores.softmax(-1)
    ```

    **Repair.** The softmax takes a score that has overflowed for a finite one, below all others. Attention stays
    fit to be fused: in fp16 the masks are applied in fp32 instead, and otherwise the added mask is what is made finite.
    Only rows that were NaN change, and nothing else that reads the mask. A mask that is an input is judged by its
    values in the call that is compiled.

    **Left alone.** A literal -inf, which says that fully masked rows cannot occur or are handled; a sum that is
    clamped; the sum of a causal mask and one other in bf16 or fp32, where every row keeps a finite element; a result
    that is tested for NaN, or masked again in inference; `scaled_dot_product_attention`, which gives 0 for such a row.
    """

    name = "mask-overflow"
    advice = "mask once with torch.finfo(dtype).min, and combine masks with | or torch.minimum"
    pattern = Op((*_SOFTMAXES, ops.EXP), _SHIFTED) | Op(_SOFTMAXES, Var("scores"))

    def judge(self, match: Match, facts: Facts) -> Verdict:
        softmax, mask = match.root, mask_in(match["scores"])
        at = mask.overflow or (softmax if overflows(mask.constant, softmax) else None)
        if at is None or mask.constant > 0:
            return None
        if facts.is_handled(softmax, Failure.NAN) or facts.is_checked(at, Failure.MINUS_INFINITY):
            return LeftAlone("the program handles the rows that are masked whole")
        if not softmax.requires_grad and all(reader.op is ops.WHERE for reader, _ in paths.readers(softmax)):
            return LeftAlone("the result is masked again, and has no gradient")

        is_sum = at.has(Trait.ADDS) and not any(overflows(mask_in(x).constant, at) for x in at.operands)
        culprit, dtype = "the sum of two masks" if is_sum else "a finite mask constant", at.dtype or at.operand.dtype
        culprit = "a finite mask plus a low score" if is_pushed_over(at, mask_in(at).constant) else culprit
        problem = f"{culprit} becomes -inf in {dtype}, so a fully masked row gives NaN"
        floor = "the softmax takes it for the lowest finite score"
        if "shifted" in match:
            repair = Repair(floor, partial(floor_shifted_scores, match["shifted"]))
        elif can_widen(softmax):
            repair = Repair("the masks are applied in float32", partial(widen_masks, softmax))
        elif addition := added_mask(softmax):
            repair = Repair("the mask holds the lowest finite number there", partial(floor_mask, *addition))
        else:
            repair = Repair(floor, partial(floor_scores, softmax))
        return Defect(at, problem, repair, [softmax])
