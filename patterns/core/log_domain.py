"""Computes the logarithm of an expression of exponentials from the exponents, without computing the expression."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fixed_inductor.patterns.core.edit import insert, repeat, replay
from fixed_inductor.patterns.core.numbers import estimate, literal
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.value import Number, Value
from fixed_inductor.patterns.core.walk import is_mask, rearranges

_MAX_DEPTH = 5
_SIGMOID = Op("sigmoid", Var("x"), name="inner")
_SPELLED_OUT = 1 / (1 + Op("exp", Var("minus x"), name="inner"))


@dataclass(frozen=True)
class Term:
    """A non-negative value, and the terms that it is made of. `form` is its op, or the kind of leaf that it is."""

    value: Value
    form: str
    parts: tuple["Term", ...] = ()
    #: What a leaf is a function of.
    argument: Value | None = None

    def __iter__(self) -> Iterator["Term"]:
        yield self
        for part in self.parts:
            yield from part


def argument_of(log: Value) -> Term | None:
    """What a `log` or `log1p` is taken of, if that is made of exponentials alone."""
    if not log.is_float:
        return None
    if log.op != "log1p":
        return _term(log.operands[-1], _MAX_DEPTH)
    if match := (-_SIGMOID).match(log.operand):
        return _complement(match["inner"], match["x"], match.steps["inner"])
    part = _term(log.operand, _MAX_DEPTH)
    return part and Term(log, "add", (Term(Number(1), "constant"), part))


def logarithm(term: Term, reader: Value) -> Value:
    """Inserts the term's logarithm, in fp32 at least. Each step runs where the term's own does, in its grad mode."""
    value, logs = term.value, [logarithm(part, term.value) for part in term.parts]
    if term.form == "constant":
        return Number(math.log(number) if (number := literal(value)) else -math.inf)
    if term.form == "symbol":
        beside = next(operand for operand in reader.operands if operand.tensor is not None)
        return insert(reader, lambda x, n: x.new_full((), n, dtype=torch.float32).log(), beside, value)
    if term.argument is not None:
        wide = torch.promote_types(value.example.dtype, torch.float32)
        at = reader if term.form == "mask" else value
        return insert(at, lambda x: _LEAVES[term.form](value, x.to(wide, copy=term.form == "exp")), term.argument)
    if term.form in _COMBINATIONS:
        return insert(value, lambda *parts: _COMBINATIONS[term.form](value, *parts), *logs)
    if term.form == "where":
        return insert(value, torch.where, value.operand, *logs)
    return replay([value], *logs) if len(logs) == 1 and rearranges(value) else repeat(value, dict(enumerate(logs)))


def _term(value: Value, depth: int) -> Term | None:
    if (number := literal(value)) is not None and value.tensor is None:
        return Term(value, "constant") if number >= 0 else None
    if value.tensor is None:
        return Term(value, "symbol") if (estimate(value) or 0) > 0 else None
    if number in (0, 1) or is_mask(value):
        return Term(value, "mask", argument=value)
    if value.op in ("exp", "exp2", "sigmoid", "softmax", "softmin"):
        return Term(value, value.op, argument=value.operand)
    if value.op in ("sub", "add") and (match := (1 - _SIGMOID).match(value)):
        return _complement(match["inner"], match["x"], match.steps["inner"])
    if value.op in ("sub", "add") and (match := (1 - _SPELLED_OUT).match(value)):
        return _complement(match["inner"], match["minus x"], match.steps["inner"], form="sigmoid")

    if rearranges(value) or value.op in ("sum", "mean", "cumsum", "reciprocal"):
        operands = [value.operand]
    elif value.op in ("add", "mul", "div", "cat", "stack", "where"):
        operands = value.operands[value.op == "where" :]
    else:
        return None
    parts = []
    for operand in operands:
        if depth < 0 or (part := _term(operand, depth - (not rearranges(value)))) is None or _is_epsilon(part, value):
            return None
        parts.append(part)
    return Term(value, value.op, tuple(parts))


def _complement(inner: Value, argument: Value, steps: list[Value], form: str = "1 - sigmoid") -> Term:
    term = Term(inner, form, argument=argument)
    for step in steps:
        term = Term(step, step.op, (term,))
    return term


def _is_epsilon(part: Term, whole: Value) -> bool:
    allowed = {"add": 1, "where": 0}
    return whole.op in allowed and estimate(part.value) not in (None, allowed[whole.op])


def _log_sum(total: Value, x: Tensor) -> Tensor:
    dim = total.option("dim", ())
    return x.logsumexp(tuple(range(x.dim())) if dim in ((), []) else dim, total.option("keepdim", False))


def _log_mean(mean: Value, x: Tensor) -> Tensor:
    total = _log_sum(mean, x)
    count = torch.full((), x.numel() // total.numel(), dtype=x.dtype, device=x.device)
    return total - count.log()


def _log_add(total: Value, a: Tensor | float, b: Tensor | float) -> Tensor:
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    return torch.logaddexp(*tensors) if len(tensors) == 2 else -F.logsigmoid(-tensors[0])  # The constant is 1.


def _softmax_dim(softmax: Value) -> int:
    dim: int = softmax.option("dim", 0 if len(softmax.shape) in (0, 1, 3) else 1)
    return dim


# The logarithm of each leaf, from its argument.
_LEAVES: dict[str, Callable[[Value, Tensor], Tensor]] = {
    "mask": lambda value, x: x.log(),
    "exp": lambda value, x: x,
    "exp2": lambda value, x: x * math.log(2),
    "sigmoid": lambda value, x: F.logsigmoid(x),
    "1 - sigmoid": lambda value, x: F.logsigmoid(-x),
    "softmax": lambda value, x: x.log_softmax(_softmax_dim(value)),
    "softmin": lambda value, x: (-x).log_softmax(_softmax_dim(value)),
}
# The logarithm of each op's result, from those of its operands.
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    "add": _log_add,
    "mul": lambda value, a, b: a + b,
    "div": lambda value, a, b: a - b,
    "reciprocal": lambda value, a: -a,
    "sum": _log_sum,
    "mean": _log_mean,
    "cumsum": lambda value, a: a.logcumsumexp(value.option("dim")),
}
