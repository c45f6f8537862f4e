"""Reads a value as weighted exponentials, perhaps summed, and computes it again with their largest exponent apart."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import Op, Value, Var, insert, ops, paths, replay, stored

_EXPONENTIALS = (ops.EXP, ops.EXP2)
_ZERO_FILLED = Op(ops.WHERE, Var(), Var("kept"), 0) | Op(ops.WHERE, Var(), 0, Var("kept"))


class Scaled(NamedTuple):
    """`mantissa * exp(exponent)`, in fp32 or wider. The exponent is -inf where there is nothing to sum."""

    mantissa: Value
    exponent: Value


@dataclass(frozen=True)
class Term:
    #: From an exponential, through views, masks and weights.
    steps: list[Value]
    #: From the sum of those, through views. Empty if there is no sum.
    total: list[Value]

    @classmethod
    def of(cls, value: Value) -> Term | None:
        total = paths.trail(value, _rearranges)
        if total[0].op is not ops.SUM or not total[0].is_float:
            total = []
        steps = [total[0].operand if total else value]
        while (source := _source(steps[-1])) is not None:
            steps.append(source)
        is_term = steps[-1].op in _EXPONENTIALS and steps[-1].operand.is_float
        return cls(steps[::-1], total) if is_term and steps[-1].numel else None

    @property
    def exponential(self) -> Value:
        return self.steps[0]

    @property
    def has_values(self) -> bool:
        """Whether it is weighted by something other than a mask, as a pooled feature is."""
        return any(step.op is ops.MUL and not _masks(step) for step in self.steps)

    @property
    def has_weights(self) -> bool:
        """Whether it has a factor that is not known to be a boolean mask."""
        factors = (_other(step, source) for source, step in pairwise(self.steps) if step.op is ops.MUL)
        return not all(map(paths.is_mask, factors))

    def scaled(self, at: Value) -> Scaled:
        exponents, weights = self._exponents_and_weights(at)
        if not self.total:
            return Scaled(insert(at, _product, *weights) if weights else at.read(1), exponents)
        total = self.total[0]
        dims, rank = paths.reduced_dims(total), len(total.operand.shape)
        kept = [] if total.option("keepdim") else dims

        def largest(x: Tensor) -> Tensor:
            top = x.detach()[(None,) * (rank - x.dim())].amax(dims, keepdim=True)
            return top.nan_to_num(neginf=-math.inf)

        def summed(x: Tensor, top: Tensor, *weights: Tensor) -> Tensor:
            return _product((x - finite(top)).exp(), *weights).sum(dims, keepdim=not kept)

        top = insert(at, largest, exponents)
        mantissa = insert(at, summed, exponents, top, *weights)
        shift = insert(at, lambda x, like: x.squeeze(kept).expand_as(like), top, mantissa)
        return Scaled(replay(self.total[1:], mantissa, at), replay(self.total[1:], shift, at))

    def _exponents_and_weights(self, at: Value) -> tuple[Value, list[Value]]:
        """A masked exponent is -inf, so that it does not count for the maximum."""
        rate = math.log(2) if self.exponential.op is ops.EXP2 else 1
        exponents, weights = insert(at, lambda x: _wide(x) * rate, self.exponential.operand), list[Value]()
        for source, step in pairwise(self.steps):
            if step.op is ops.WHERE:
                hide = _hide_unless if step.operands[1] is source else _hide_where
                exponents = insert(at, hide, exponents, step.operand)
            elif step.op is ops.MUL:
                weights.append(factor := _other(step, source))
                exponents = insert(at, _hide_unless, exponents, factor) if _masks(step) else exponents
            else:
                parts = [exponents, *weights]
                whole = (insert(at, lambda x, *all: torch.broadcast_tensors(x, *all)[0], x, *parts) for x in parts)
                exponents, *weights = (replay([step], x, at) for x in whole)
        return exponents, weights


def _rearranges(step: Value) -> bool:
    """Each step is run again on the exponents, so one that stops a gradient by a change of grad mode will not do."""
    return paths.rearranges(step) and step.grad_scope == step.operand.grad_scope


def _source(step: Value) -> Value | None:
    """The operand through which an exponential reaches `step`."""
    if _rearranges(step):
        return step.operand
    if step.op is ops.WHERE:
        return match["kept"] if (match := _ZERO_FILLED.match(step)) and not match["kept"].is_number else None
    if step.op is not ops.MUL or any(x.is_number for x in step.operands):
        return None
    sources = [x for x in step.operands if _is_exponential(x)]
    return sources[0] if len(sources) == 1 else None


@stored
def _is_exponential(value: Value) -> bool:
    source = _source(value)
    return value.op in _EXPONENTIALS if source is None else _is_exponential(source)


def _other(product: Value, operand: Value) -> Value:
    return next(x for x in product.operands if x is not operand)


def _masks(product: Value) -> bool:
    """Whether the factor is taken for a mask. It may hold any weights, so long as no gradient is lost at its zeros."""
    source = _source(product)
    assert source is not None
    return not _other(product, source).requires_grad and product.shape == source.shape


def _hide_unless(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask != 0, x, -math.inf)


def _hide_where(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, -math.inf, x)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def finite(shift: Tensor) -> Tensor:
    """What to subtract, so that an infinite exponent stays so, and a NaN does not spread to the others."""
    return shift.detach().nan_to_num(neginf=0.0)


def _product(*factors: Tensor) -> Tensor:
    return reduce(torch.mul, map(_wide, factors))
