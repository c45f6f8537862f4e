"""Replaces attention by one `scaled_dot_product_attention`, which accumulates in fp32 and stores no scores."""

import math
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fixed_inductor.lowering.gradients import pin_layout, scaled_bmm, snapshot, with_gradient
from fixed_inductor.patterns import Trait, Value, insert, paths, replay, substitute
from fixed_inductor.patterns.rules.fp16_overflow.attention import ABSORBING, Attention
from fixed_inductor.patterns.rules.fp16_overflow.contraction import arranged
from fixed_inductor.patterns.rules.fp16_overflow.scores import Bias, Fill, within_range


def fuse(attention: Attention) -> None:
    scores, output = attention.scores, attention.output.value
    parts = [*scores.factors, *([] if attention.is_causal else scores.masks)]
    # The batch dimensions may be reshaped on the way. The call is made in the shape that the masks broadcast to.
    frame = next((part.step for part in parts if part.value.numel > 1), scores.steps[0])
    weights = next(x for x in attention.output.factors if x is not attention.values)
    shapes = scores.steps[0], frame, weights
    operands = [*scores.queries_and_keys, attention.values, *shapes, *(part.value for part in parts)]
    fused = insert(output, partial(_attend, attention, attention.may_absorb_scores), *operands)
    if output.requires_grad and paths.is_returned(output) and not attention.is_textbook:
        # Backward reads the fused call's result, and the caller may write to the one that it gets.
        fused = insert(output, lambda x: with_gradient(snapshot(x.detach()), x), fused)
    # Where the heads are merged next, only the result of that needs its old order in memory.
    for steps in _merges(output) or [[output]]:
        substitute(steps[-1], replay(steps[1:], fused))


def _merges(output: Value) -> list[list[Value]]:
    """The trails from the output through a transpose to a reshape, if it has no other readers."""
    trails = [[output, user, merge] for user in output.users for merge in user.users]
    are_merges = all(user.has(Trait.PERMUTES) for user in output.users) and all(
        steps[-1].has(Trait.KEEPS_ORDER) and not any(step.is_written for step in steps) for steps in trails
    )
    return trails if are_merges else []


def _attend(attention: Attention, may_absorb: bool, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    """`others` are three tensors that lend their shapes, then the factors and the masks."""
    scores, dtype, count = attention.scores, attention.output.value.dtype, len(attention.scores.factors)

    def rows_last(items: Any) -> list[Any]:
        dims = [len(items) + scores.query_dim, len(items) + scores.key_dim]
        return [*(item for dim, item in enumerate(items) if dim not in dims), *(items[dim] for dim in dims)]

    first, frame, last = (rows_last(like.shape)[:-2] for like in others[:3])

    def operand(x: Tensor, letters: str, order: list[str], batch: list[int]) -> Tensor:
        x = arranged(x, letters, order)
        return _as_heads(x.expand(*batch, -1, -1).reshape(*frame, *x.shape[-2:]), frame)

    def part(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.numel() == 1:
            return x.reshape(1, 1, 1, 1).to(q.device) if isinstance(x, Tensor) else x
        x = x[(None,) * (len(frame) + 2 - x.dim())]
        return _as_heads(x.permute(rows_last(range(x.dim()))), frame)

    *batch, query, key = rows_last(scores.product.result)
    q = operand(q, scores.letters[0], [*batch, query, *scores.product.summed], first)
    k = operand(k, scores.letters[1], [*batch, key, *scores.product.summed], first)
    *batch, query, key = rows_last(attention.weight_letters)
    v = operand(v, attention.value_letters, [*batch, key, attention.feature_letter], last)
    parts = list(map(part, others[3:]))
    if count:
        q, k = within_range(q, q.float() * scores.rest_of_the_scale(*parts[:count]), k)
    result = _masked(attention, may_absorb, q.to(dtype), k.to(dtype), v.to(dtype), parts[count:])
    result = result.reshape(*last, *result.shape[-2:])
    return arranged(result, [*batch, query, attention.feature_letter], attention.output.result)


def _as_heads(x: Tensor, batch: list[int]) -> Tensor:
    """With two batch dimensions, as the kernels want. Those that broadcast still do, as far as they can."""
    if len(batch) <= 2:
        return x[(None,) * (2 - len(batch))]
    heads = x if all(size == 1 for size in x.shape[1:-2]) else x.expand(-1, *batch[1:], -1, -1)
    return heads.flatten(1, -3)


def _masked(attention: Attention, may_absorb: bool, q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor]) -> Tensor:
    masks = list(zip(attention.scores.masks, tensors, strict=False))
    if not masks:
        return _call(attention, q, k, v, None)
    if len(masks) == 1 and isinstance(masks[0][0], Bias) and (masks[0][0].number, tensors[0].dtype) == (1, q.dtype):
        return _call(attention, q, k, v, tensors[0])

    bias, fills = q.new_zeros((), dtype=torch.float32), []
    for mask, x in masks:
        if isinstance(mask, Fill):
            fills.append(x if mask.flag else ~x)
            bias = torch.where(fills[-1], mask.number, bias)
        else:
            bias = bias + x.float() * mask.number
    if not fills:
        return _biased(attention, may_absorb, q, k, v, bias)

    # A fill replaces a score, where a bias would keep it, and a NaN with it.
    is_hidden = reduce(torch.logical_or, fills)
    k = torch.where(is_hidden.all(-2).unsqueeze(-1), 0, k)
    if any(isinstance(mask, Fill) and math.isfinite(mask.number) for mask, _ in masks):
        is_blind = is_hidden.all(-1, keepdim=True)
        q, bias = torch.where(is_blind, 0, q), torch.where(is_hidden & ~is_blind, -math.inf, bias)
    if is_hidden.size(-2) == 1:
        return _biased(attention, may_absorb, q, k, v, bias)
    # Some queries see a key that others do not. So the call takes finite keys, and the rows that see a NaN get it after
    # the call. So do their queries' gradients, for a loss scaler.
    nan = torch.where(_has_nan_weights(q.detach(), k.detach(), ~is_hidden), math.nan, 0.0).to(q.dtype)
    q, k = with_gradient(q, q * (1 + nan)), with_gradient(k.nan_to_num(), k)
    return _biased(attention, may_absorb, q, k, v, bias) + nan


def _has_nan_weights(q: Tensor, k: Tensor, is_visible: Tensor) -> Tensor:
    """The rows that see a NaN key, or an infinite one, unless all those of the head score -inf and so get no weight."""
    flags = torch.stack([k.isnan().any(-1), k.isinf().any(-1)], -1)
    sees_nan, sees_infinity = torch.einsum("bhij,bhjf->fbhi", is_visible.to(k.dtype), flags.to(k.dtype)) > 0
    score = (q * torch.where(k.isinf(), k, 0).sum(-2, keepdim=True)).sum(-1)
    return (sees_nan | (sees_infinity & (score != -math.inf))).unsqueeze(-1)


def _biased(attention: Attention, may_absorb: bool, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    # The kernels take a bias in half precision, which is fine enough near the largest of its row.
    top = bias.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    if not may_absorb:
        return _call(attention, q, k, v, bias - top)
    is_absorbed = top < -ABSORBING
    result = _call(attention, with_gradient(torch.where(is_absorbed, 0, q), q), k, v, bias - top)
    if not attention.scores.queries_and_keys[1].requires_grad:
        return result
    is_even = is_absorbed & (bias == top).all(-1, keepdim=True)
    return with_gradient(result, result + _slope(torch.where(is_even, q, 0), k, v, attention.scores.scale))


def _call(attention: Attention, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        bias = _dense(bias.to(q.dtype).expand(-1, -1, -1, k.size(-2)))
    options = {"dropout_p": attention.dropout, "is_causal": attention.is_causal, "scale": attention.scores.scale}
    heads = F.scaled_dot_product_attention(_dense(q), _dense(k), _dense(v), bias, **options)  # type: ignore[arg-type]
    return pin_layout(heads) if heads.is_cuda and attention.output.value.requires_grad else heads


def _slope(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """What gives the keys their gradient from rows with even weights. Only backward computes anything for it."""
    spread = (v - v.mean(-2, keepdim=True)).detach()
    slope = scaled_bmm(q.detach().flatten(0, 1), (k.mT @ spread).flatten(0, 1) / k.size(-2), scale)
    return slope.unflatten(0, q.shape[:2])


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
