"""Runs an op in float64. Most need only wider arguments; some kernels have no such form, and get a formula."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fixed_inductor.measure.deviation import MASK_LEVEL
from fixed_inductor.measure.sanitizer.operators import Operator, Role

Arguments = dict[str, Any]

#: What stands for a NaN or an infinity that is cast to an integer: no dtype makes this of one.
_NO_INTEGER = 1 << 40
# The fused optimizers read these as float32, whatever their dtype.
_KEPT = ("state_steps", "grad_scale", "found_inf", "lr")
# These pick a branch by an operand. The shadow takes the program's branch, as it does with indices and conditions.
_BRANCHES = ("threshold_backward", "hardtanh_backward", "leaky_relu_backward", "hardsigmoid_backward")


class NoForm(Exception):
    """The op cannot run in float64."""


def run_wide(op: Operator, arguments: Arguments, result: Any, read: Callable[[Tensor, bool], Tensor]) -> list[Any]:
    """The op's outputs, given the program's `result`. `read(tensor, exactly)` gives an argument in its wide dtype."""
    if op.has(Role.FOREIGN):
        raise NoForm("it is a custom op")
    first = next(iter(outputs_of(op, arguments, result)), None)
    gives_integers = isinstance(first, Tensor) and not first.is_floating_point() and first.dtype != torch.bool
    counts = gives_integers and op.has(Role.WRAPS | Role.CASTS | Role.ELEMENTWISE | Role.MOVES)

    def widen(name: str, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return _wide_dtype(x, counts)
        if not isinstance(x, Tensor) or (name in _KEPT and name not in op.written):
            return x
        if name in op.unread and name in op.written:
            return torch.empty_like(x, dtype=_wide_dtype(x.dtype, counts))
        is_decided = (op.stem in _BRANCHES and name == "self") or (counts and x.is_floating_point())
        wide = read(x, not is_decided)
        if x.is_floating_point() and counts:
            wide = wide.nan_to_num(_NO_INTEGER, _NO_INTEGER, _NO_INTEGER)
        elif not x.is_floating_point():
            wide = wide.long() if counts and x.dtype != torch.bool else wide
            if op.has(Role.ELEMENTWISE) and x.dtype != torch.bool and _is_float(first):
                wide = wide.double()  # The result would have the default dtype.
        return wide.clone() if name in op.written else wide

    wide = {
        name: [widen(name, item) for item in x] if isinstance(x, list | tuple) else widen(name, x)
        for name, x in arguments.items()
    }
    if _is_float(first) and any(each.name == "dtype" for each in op.func._schema.arguments):
        wide["dtype"] = torch.float64
    try:
        return outputs_of(op, wide, _compute(op, wide, arguments, result))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        reason = "there is no memory for it" if isinstance(error, torch.OutOfMemoryError) else "it has no float64 form"
        raise NoForm(reason) from None


def outputs_of(op: Operator, arguments: Arguments, result: Any) -> list[Any]:
    """What a call wrote or, if it writes nothing, returned."""
    returned = result if isinstance(result, list | tuple) else [result]
    written = [item for name in op.written for item in as_list(arguments.get(name))]
    return [*(x for x in returned if x is not None or not written if not any(x is y for y in written)), *written]


def as_list(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, list | tuple) else [argument]


def _wide_dtype(dtype: torch.dtype, widens_integers: bool) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.int64 if widens_integers else dtype


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _compute(op: Operator, wide: Arguments, given: Arguments, result: Any) -> Any:
    if op.is_attention:
        return _attention(wide)
    if op.stem == "native_dropout":
        return wide["input"] * result[1] * (1 if wide["train"] is False else 1 / (1 - wide["p"] or 1)), None
    if op.has(Role.RANDOM):
        raise NoForm("it draws random numbers")
    if op.stem in ("_softmax", "_log_softmax", "_safe_softmax") and wide["self"].numel():
        # A finite mask rounds away the scores of a row that it hides whole. Nobody reads such a row.
        is_hidden = given["self"].amax(wide["dim"], keepdim=True) <= MASK_LEVEL
        is_hidden &= given["self"].amax(wide["dim"], keepdim=True).isfinite()
        wide["self"] = torch.where(is_hidden, given["self"], wide["self"])
    if op.stem in ("topk", "sort") and wide["self"].dim():
        # The values are those at the program's indices. Whether these are the right ones is judged apart.
        return wide["self"].gather(wide.get("dim", -1), result[1]), op.func(**wide)[1]
    if "half_to_float" in wide:
        wide["half_to_float"] = False
    return op.func(**wide)


def _attention(wide: Arguments) -> list[Tensor]:
    """Any fused attention kernel, forward or backward. It takes one sequence at a time, to bound the memory."""
    if wide.get("dropout_p"):
        raise NoForm("it draws its dropout mask inside the kernel")
    query, key, value = wide["query"], wide["key"], wide["value"]
    bias = wide.get("attn_mask", wide.get("attn_bias"))
    bias = None if bias is None else bias.expand(*query.shape[:-1], key.size(-2))
    scale, groups = wide.get("scale") or 1 / math.sqrt(query.size(-1)), query.size(1) // key.size(1)
    future = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).triu_(1)
    results = []
    for index, q in enumerate(query):
        k, v = (x[index].repeat_interleave(groups, 0) for x in (key, value))
        scores = (q * scale) @ k.mT
        if bias is not None:
            scores += bias[index]
        if wide.get("is_causal"):
            scores.masked_fill_(future, -math.inf)
        weights = torch.ops.aten._safe_softmax(scores, -1)
        if (upstream := wide.get("grad_out", wide.get("grad_out_"))) is None:
            results.append([weights @ v])
            continue
        slopes = torch.ops.aten._softmax_backward_data(upstream[index] @ v.mT, weights, -1, weights.dtype)
        shared = (x.unflatten(0, (-1, groups)).sum(1) for x in (slopes.mT @ q * scale, weights.mT @ upstream[index]))
        results.append([slopes @ k * scale, *shared])
    return [torch.stack(parts) for parts in zip(*results, strict=True)]
