"""Computes the logarithm of an expression of exponentials from the exponents, without computing the expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from fixed_inductor.lowering.gradients import with_gradient
from fixed_inductor.patterns import (
    Match,
    Op,
    Trait,
    Value,
    Var,
    facts,
    insert,
    ops,
    paths,
    repeat,
    replay,
    stored,
)

_SIGMOID = Op(ops.SIGMOID, Var("x"), name="inner")
_NEGATED, _COMPLEMENT = -_SIGMOID, 1 - _SIGMOID
_SPELLED_OUT_COMPLEMENT = 1 - 1 / (1 + Op(ops.EXP, Var("x"), name="inner"))
_EXP = Op(ops.EXP, Var("x"), name="inner")
_NEGATED_EXP, _REST = -_EXP, 1 - _EXP


class Form:
    """The kinds of term that are no op."""

    CONSTANT, SIZE, MASK, COMPLEMENT = "constant", "size of a tensor", "mask", "1 - sigmoid"
    DETACHED, REST, POWER = "detached", "1 - exp", "a power"


EXPONENTIALS = (ops.EXP, ops.EXP2, Form.POWER)


@dataclass(frozen=True, eq=False)
class Term:
    """A non-negative value, and the terms that it is made of. `form` is its op, or the kind of leaf that it is."""

    value: Value
    form: str
    parts: tuple[Term, ...] = ()
    #: What a leaf is a function of.
    argument: Value | None = None
    rank: int = field(default_factory=itertools.count().__next__)

    def in_order(self) -> list[Term]:
        """This term and all that it is made of, each after its parts."""
        found, pending = {self}, [self]
        while pending:
            parts = set(pending.pop().parts) - found
            found |= parts
            pending += parts
        return sorted(found, key=lambda term: term.rank)


def argument_of(log: Value) -> Term | None:
    """What a `log` or `log1p` is taken of, if that is made of exponentials alone."""
    if not log.is_float:
        return None
    # `1 - exp(x)` may be negative, so it is no term of anything else.
    if match := (_NEGATED_EXP if log.op is ops.LOG1P else _REST).match(log.operands[-1]):
        return _complement(match, Form.REST) if match["x"].is_float else None
    if log.op is not ops.LOG1P:
        return term_of(log.operands[-1])
    if match := _NEGATED.match(log.operand):
        return _complement(match, Form.COMPLEMENT)
    part = term_of(log.operand)
    return part and Term(log, ops.ADD, (Term(log.read(1), Form.CONSTANT), part))


@stored
def term_of(value: Value) -> Term | None:
    """The value as a term, if it is made of exponentials alone."""
    number = facts.literal(value)
    if value.is_number:
        if number is not None:
            return Term(value, Form.CONSTANT) if number >= 0 else None
        return Term(value, Form.SIZE) if facts.range(value).low > 0 else None
    if number in (0, 1) or paths.is_mask(value):
        return None if value.requires_grad else Term(value, Form.MASK, argument=value)
    if value.op in _LEAVES:
        return Term(value, value.op, argument=value.operand)
    if value.op is ops.POW and value.is_float and 1 < (facts.literal(value.operand) or 0) < math.inf:
        return Term(value, Form.POWER, argument=value.operands[1]) if value.operands[1].shape == value.shape else None
    if value.op in (ops.SUB, ops.ADD) and (match := _COMPLEMENT.match(value)):
        return _complement(match, Form.COMPLEMENT)
    if value.op in (ops.SUB, ops.ADD) and (match := _SPELLED_OUT_COMPLEMENT.match(value)):
        return _complement(match, ops.SIGMOID)
    if not (paths.rearranges(value) or value.op in (*_COMBINATIONS, ops.WHERE) or value.has(Trait.JOINS)):
        return None
    parts = []
    for operand in value.data[:1] if paths.rearranges(value) else value.data:
        if (part := term_of(operand)) is None or _is_epsilon(part, value):
            return None
        parts.append(part)
    return Term(value, value.op, tuple(parts))


def _complement(match: Match, form: str) -> Term:
    term = Term(match["inner"], form, argument=match["x"])
    for step in match.steps["inner"]:
        term = Term(step, step.op, (term,))
    is_under_no_grad = match["inner"].requires_grad and not match.root.requires_grad
    return Term(match.root, Form.DETACHED, (term,)) if is_under_no_grad else term


def _is_epsilon(part: Term, whole: Value) -> bool:
    if whole.op not in (ops.ADD, ops.WHERE):
        return False
    if (number := facts.literal(part.value)) is None:
        return part.form == Form.SIZE
    return not 1 <= number < math.inf if whole.op is ops.ADD else number != 0


def logarithm(whole: Term, log: Value) -> Value:
    """Inserts the term's logarithm, in fp32 at least. Each step runs where the term's own does, in its grad mode."""
    terms = whole.in_order()
    wide = torch.float64 if any(term.value.dtype == torch.float64 for term in terms) else torch.float32
    logs: dict[Term, Value] = {}

    def of(term: Term, reader: Value) -> Value:
        """Constants and masks have no gradient, and so are taken where they are read."""
        value = term.value
        if term.form == Form.CONSTANT:
            return reader.read(math.log(number) if (number := facts.literal(value)) else -math.inf)
        if term.form == Form.SIZE:
            return insert(reader, lambda n: torch.full((), n, dtype=wide, device=reader.device).log(), value)
        return insert(reader, lambda mask: mask.to(wide).log(), value) if term.form == Form.MASK else logs[term]

    for term in terms:
        if rest := _rest_of_the_total(term):  # Two large logarithms would cancel.
            logs[term] = insert(
                term.value, lambda a, b: F.logsigmoid(a - b), of(term.parts[0], term.value), of(rest, term.value)
            )
        elif term.parts:
            logs[term] = _combine(term, [of(part, term.value) for part in term.parts])
        elif term.argument is not None and term.form != Form.MASK:
            logs[term] = _leaf(term, term.argument, wide, paths.is_returned(log) and log.requires_grad)
    return of(whole, log)


def _rest_of_the_total(share: Term) -> Term | None:
    """`b`, if the term is `a / (a + b)`."""
    if share.form is not ops.DIV or (total := share.parts[1]).form is not ops.ADD:
        return None
    own, pairs = share.parts[0].value, (total.parts, total.parts[::-1])
    return next((b for a, b in pairs if paths.same_elements(a.value, own, with_gradients=True)), None)


def _leaf(term: Term, argument: Value, wide: torch.dtype, may_be_written: bool) -> Value:
    stable = _log_softmax_by_hand if may_be_written and term.form is ops.SOFTMAX else _LEAVES[term.form]
    return insert(term.value, lambda x: stable(term.value, x.to(wide, copy=term.form is ops.EXP)), argument)


def _log_softmax_by_hand(softmax: Value, x: Tensor) -> Tensor:
    """The backward of `log_softmax` reads its result, so a caller who gets that could no longer write to it."""
    dim = _softmax_dim(softmax)
    shifted = x - x.detach().amax(dim, keepdim=True) if 0 not in softmax.static_shape else x
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _combine(term: Term, logs: list[Value]) -> Value:
    value = term.value
    if term.form in _COMBINATIONS:
        return insert(value, lambda *parts: _COMBINATIONS[term.form](value, *parts), *logs)
    if term.form is ops.WHERE:
        return insert(value, torch.where, value.operand, *logs)
    return replay([value], *logs) if paths.rearranges(value) else repeat(value, dict(enumerate(logs)))


def _log_sum(total: Value, x: Tensor) -> Tensor:
    """`logsumexp`, but that has a NaN gradient where all terms are 0."""
    dims = paths.reduced_dims(total)
    if 0 in total.operand.static_shape:
        return x.sum(dims, keepdim=total.option("keepdim", False)) - math.inf
    top = x.detach().amax(dims, keepdim=True)
    shift = top.masked_fill(top.isinf(), 0)
    is_empty = top == -math.inf
    # Unlike a fill, a sum hands on a gradient that has overflowed, so a loss scaler sees it.
    result = ((x - shift).exp().sum(dims, keepdim=True) + is_empty).log() + shift.masked_fill(is_empty, -math.inf)
    return result if total.option("keepdim", False) else result.squeeze(dims)


def _log_mean(mean: Value, x: Tensor) -> Tensor:
    count = math.prod(x.size(dim) for dim in paths.reduced_dims(mean)) if x.dim() else 1
    return _log_sum(mean, x) - torch.full((), count, dtype=x.dtype, device=x.device).log()


def _log_add(total: Value, a: Tensor | float, b: Tensor | float) -> Tensor:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        (x,) = (x for x in (a, b) if isinstance(x, Tensor))
        constant = b if x is a else a
        return constant - F.logsigmoid(constant - x) if constant else -F.logsigmoid(-x)
    is_empty = (a == -math.inf) & (b == -math.inf)
    result = torch.logaddexp(torch.where(is_empty, 0.0, a), b).masked_fill(is_empty, -math.inf)
    return _showing_overflow(result, a + b)


def _log_running_sum(total: Value, x: Tensor) -> Tensor:
    lowest = torch.finfo(x.dtype).min
    result = x.masked_fill(x == -math.inf, lowest).logcumsumexp(total.option("dim"))
    return _showing_overflow(result.masked_fill(result == lowest, -math.inf), x)


def _showing_overflow(result: Tensor, terms: Tensor) -> Tensor:
    """Gives the terms a NaN where the result's gradient is not finite, as the source does. A loss scaler needs that.

    A fill stops such a gradient, and the backward of `logcumsumexp` reads a NaN as 0.
    """
    copy = terms.clone()  # Its gradient is `g - g`. Inductor would fold `0 * g`.
    return with_gradient(result, result + (copy - copy))


def _log_rest(exponential: Value, x: Tensor) -> Tensor:
    """`log(1 - exp(x))`. Near 0 it goes through `tanh`, since torch 2.11 compiles `expm1` for CPUs as `exp(x) - 1`."""
    is_near = x > -1
    half = (torch.where(is_near, x, -1.0) / -2).tanh()
    return torch.where(is_near, (2 * half).log() - half.log1p(), (-torch.where(is_near, -1.0, x).exp()).log1p())


def _softmax_dim(softmax: Value) -> int:
    dim: int = softmax.option("dim", 0 if len(softmax.shape) in (0, 1, 3) else 1)
    return dim


# The logarithm of each leaf, from its argument.
_LEAVES: dict[str, Callable[[Value, Tensor], Tensor]] = {
    ops.EXP: lambda value, x: x,
    ops.EXP2: lambda value, x: x * math.log(2),
    Form.POWER: lambda value, x: x * math.log(facts.literal(value.operand) or 1),
    Form.REST: _log_rest,
    ops.SIGMOID: lambda value, x: F.logsigmoid(x),
    Form.COMPLEMENT: lambda value, x: F.logsigmoid(-x),
    ops.SOFTMAX: lambda value, x: x.log_softmax(_softmax_dim(value)),
    ops.SOFTMIN: lambda value, x: (-x).log_softmax(_softmax_dim(value)),
}
# The logarithm of each op's result, from those of its operands.
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    ops.ADD: _log_add,
    ops.MUL: lambda value, a, b: a + b,
    ops.DIV: lambda value, a, b: a - b,
    ops.RECIPROCAL: lambda value, a: -a,
    Form.DETACHED: lambda value, a: a.detach(),
    ops.SUM: _log_sum,
    ops.MEAN: _log_mean,
    ops.CUMSUM: _log_running_sum,
}
