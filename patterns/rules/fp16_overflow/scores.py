"""Reads the way from a product of queries and keys to a softmax: its scales, biases and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import Trait, Value, facts, ops, paths
from fixed_inductor.patterns.rules.fp16_overflow.contraction import Contraction, arranged

#: A score that is filled with this or less is hidden.
HIDDEN = -1e3


class Factor(NamedTuple):
    """A scale that is not a constant. `step` multiplies the scores by `value ** power`."""

    step: Value
    value: Value
    power: int


class Bias(NamedTuple):
    """`step` adds `value` to the scores, which counts `number` times by the softmax."""

    step: Value
    value: Value
    number: float


class Fill(NamedTuple):
    """`step` sets the scores where `value` equals `flag`, to what is `number` by the softmax."""

    step: Value
    value: Value
    number: float
    flag: bool


@dataclass
class Scores:
    """Each of `steps` is read by the next alone. The first is the product, and the last the softmax."""

    product: Contraction
    steps: list[Value]
    constant: float
    factors: list[Factor] = field(default_factory=list)
    masks: list[Bias | Fill] = field(default_factory=list)

    @classmethod
    def of(cls, value: Value) -> Scores | None:
        if (product := Contraction.of(value)) is None or len(product.summed) != 1:
            return None
        scores = cls(product, [value], product.alpha, masks=[Bias(value, x, product.beta) for x in product.addends])
        while value.op is not ops.SOFTMAX:
            if (user := only_user(value)) is None or not scores._take(user, value):
                return None
            scores.steps.append(value := user)
        return scores if scores._is_regular() else None

    @property
    def key_dim(self) -> int:
        """Counted from the end, as is `query_dim`."""
        rank = len(self.steps[-1].shape)
        return paths.reduced_dims(self.steps[-1])[0] - rank

    @property
    def query_dim(self) -> int:
        """0 if there is none."""
        result, keys = self.product.result, self.letters[1]
        return max((dim for dim in range(-len(result), 0) if result[dim] not in keys), default=0)

    @property
    def is_swapped(self) -> bool:
        """Whether the keys are the product's first factor."""
        return self.product.result[self.key_dim] in self.product.a

    @property
    def letters(self) -> list[str]:
        """Of the queries, and of the keys."""
        return [self.product.b, self.product.a] if self.is_swapped else [self.product.a, self.product.b]

    @property
    def queries_and_keys(self) -> list[Value]:
        return self.product.factors[::-1] if self.is_swapped else self.product.factors

    @property
    def scale(self) -> float:
        """What the accumulator is scaled by. With `factors`, it is the usual scale, and the queries take the rest."""
        width = self.product.factors[0].shape[self.product.a.index(self.product.summed[0])]
        return 2.0 ** -math.ceil(math.log2(width) / 2) if self.factors else self.constant

    def rest_of_the_scale(self, *factors: Tensor | float) -> Tensor | float:
        rest: Tensor | float = self.constant / self.scale
        for factor, x in zip(self.factors, factors, strict=True):
            x = x.float() if isinstance(x, Tensor) else x
            rest = rest * x if factor.power > 0 else rest / x
        return rest

    def scaled_queries(self, queries: Tensor, *factors: Tensor | float) -> Tensor:
        """Only if `scales_queries`."""
        rest, result = self.rest_of_the_scale(*factors), self.product.result
        if isinstance(rest, Tensor) and rest.dim():
            rest = rest[(None,) * (len(result) - rest.dim())]
            absent = [dim for dim, letter in enumerate(result) if letter not in self.letters[0]]
            rest = arranged(rest.squeeze(absent), [i for i in result if i in self.letters[0]], self.letters[0])
        return queries.float() * rest

    @property
    def scales_queries(self) -> bool:
        """Whether the product has nothing but scales behind it up to its last factor, and the queries can take them."""
        if not self.factors or self.product.addends:
            return False
        result, last = self.product.result, self.steps.index(self.factors[-1].step)
        letters = (zip(result[::-1], x.value.shape[::-1], strict=False) for x in self.factors)
        fits = all(size == 1 or letter in self.letters[0] for pairs in letters for letter, size in pairs)
        return fits and all(step.shape == self.steps[0].shape for step in self.steps[:last])

    def _take(self, step: Value, scores: Value) -> bool:
        if step.op is ops.SOFTMAX or only_moves(step):
            return True
        others = [x for x in step.data if x is not scores]
        if len(others) != 1 or len(step.data) != 2 or step.shape != scores.shape or not step.is_float:
            return False
        (other,), is_first = others, step.data[0] is scores
        number = facts.literal(other) if not other.requires_grad else None
        if step.op is ops.MUL or (step.op is ops.DIV and is_first):
            power = 1 if step.op is ops.MUL else -1
            if number is None:
                self.factors.append(Factor(step, other, power))
                return not self.masks
            if 0 < number < math.inf:
                self.constant *= number**power
                self.masks = [mask._replace(number=mask.number * number**power) for mask in self.masks]
            return 0 < number < math.inf
        if step.op is ops.ADD or (step.op is ops.SUB and is_first):
            self.masks.append(Bias(step, other, 1 if step.op is ops.ADD else -1))
            return not other.is_number
        if step.op is ops.WHERE and number is not None:
            self.masks.append(Fill(step, step.selectors[0], number, flag=not is_first))
            return True
        return False

    def _is_regular(self) -> bool:
        """Whether the softmax runs over keys alone, in rows that belong to queries, and every fill hides."""
        first, softmax, product = self.steps[0], self.steps[-1], self.product
        if not isinstance(softmax.option("dim"), int) or -self.key_dim > len(product.result):
            return False
        is_reshaped = any(step.shape != first.shape for step in self.steps)
        return (
            product.result[self.key_dim] not in self.letters[0]
            and self.query_dim != 0
            and (not is_reshaped or (self.query_dim, self.key_dim) == (-2, -1))
            and all(mask.number <= HIDDEN for mask in self.masks if isinstance(mask, Fill))
            and min(first.shape) > 0
        )


def within_range(queries: Tensor, scaled: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """If a scale has taken the queries beyond fp16's range, the keys take that much of it.

    Under autocast, a query may be beyond it already. That must spoil its own row only, as in the source.
    """
    fits = queries.abs() <= torch.finfo(torch.float16).max
    largest = torch.where(fits, scaled.detach().abs().nan_to_num(0, 0), 0).amax()
    excess = (largest / 2**15).clamp(min=1).log2().ceil().exp2()
    return scaled / excess, keys.float() * excess


def only_user(value: Value) -> Value | None:
    users = value.users
    return users[0] if len(users) == 1 and not value.is_written and users[0].grad_scope == value.grad_scope else None


def only_moves(step: Value) -> bool:
    """A rounding, a copy, or a reshape of the dimensions before the last two."""
    if not paths.keeps_order(step) or step.has(Trait.DETACHES):
        return False
    return step.shape[-2:] == step.operand.shape[-2:] and step.device == step.operand.device
