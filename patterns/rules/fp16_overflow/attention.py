"""Recognises attention whose weights nothing else reads, and says whether one fused call can do the same."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fixed_inductor.patterns import Trait, Value, facts, ops, paths
from fixed_inductor.patterns.rules.fp16_overflow.contraction import Contraction
from fixed_inductor.patterns.rules.fp16_overflow.scores import HIDDEN, Bias, Fill, Scores, only_moves, only_user

#: Beside a bias of this size, even float64 loses every score.
ABSORBING = 2.0**53
_ALIGNMENT = 8  # CUDA's kernels for masked attention take no other width of a head.


@dataclass(frozen=True)
class Attention:
    scores: Scores
    dropout: float
    #: The product of the weights and the values, with the letters of each.
    output: Contraction
    values: Value
    weight_letters: str
    value_letters: str

    @classmethod
    def of(cls, product: Value) -> Attention | None:
        """The attention that starts with `product`, if it can be fused."""
        if (scores := Scores.of(product)) is None:
            return None
        weights, rates = scores.steps[-1], []
        while (user := only_user(weights)) and (only_moves(user) or user.op is ops.DROPOUT):
            if user.shape != weights.shape and (scores.query_dim, scores.key_dim) != (-2, -1):
                return None
            rates += [] if only_moves(user) else [user.option("p", 0.5)]
            weights = user
        output = None if user is None else Contraction.of(user)
        if output is None or output.value.op is not ops.MATMUL or len(rates) > 1 or len(set(output.factors)) != 2:
            return None
        if not isinstance(rate := rates[0] if rates else 0.0, float) or rate == 1:
            return None
        side = output.factors.index(weights)
        letters = (output.a, output.b)
        attention = cls(scores, rate, output, output.factors[1 - side], letters[side], letters[1 - side])
        return attention if attention._is_regular() and attention._is_safe() and attention._has_kernel() else None

    @classmethod
    def ending_in(cls, output: Value) -> Attention | None:
        for weights in output.operands if output.op is ops.MATMUL else ():
            softmax = paths.origin(weights, lambda step: paths.keeps_order(step) or step.op is ops.DROPOUT)
            for value in paths.upstream(softmax) if softmax.op is ops.SOFTMAX else ():
                if value.has(Trait.CONTRACTS) and (found := cls.of(value)) and found.output.value is output:
                    return found
        return None

    @property
    def feature_letter(self) -> str:
        (letter,) = set(self.value_letters) - set(self.weight_letters)
        return letter

    @property
    def biases(self) -> list[Value]:
        return [mask.value for mask in self.scores.masks if isinstance(mask, Bias)]

    @property
    def is_causal(self) -> bool:
        """Whether its one mask is a triangle that the graph makes, which hides the later keys."""
        masks = self.scores.masks
        if len(masks) != 1 or not isinstance(fill := masks[0], Fill):
            return False
        is_whole = fill.value.shape[-2:] == fill.step.shape[-2:] and self.scores.key_dim == -1
        return is_whole and self.scores.query_dim == -2 and _flag_of_later_keys(fill.value) is fill.flag

    @property
    def is_textbook(self) -> bool:
        """Whether it is of the kind that stock Inductor fuses too: two matmuls, a constant scale, and biases."""
        scores = self.scores
        is_plain = not scores.factors and len(self.biases) == len(scores.masks)
        return is_plain and scores.steps[0].spelling == self.output.value.spelling == "matmul"

    @property
    def may_absorb_scores(self) -> bool:
        """Whether a bias may be as large as fp32's minimum."""
        return any(_reaches(bias, ABSORBING) for bias in self.biases)

    def _is_regular(self) -> bool:
        scores, weights, values = self.scores, self.weight_letters, self.value_letters
        if self.output.summed != [weights[scores.key_dim]] or weights[scores.query_dim] in values:
            return False
        if len(set(values) - set(weights)) != 1:
            return False
        batch = [i for i in weights if i not in self.output.summed]
        shape = dict(zip(weights, self.output.factors[self.output.b == weights].shape, strict=True))
        return (
            all(self.output.value.shape[self.output.result.index(i)] == shape[i] for i in batch)
            and self.values.shape[values.index(self.output.summed[0])] == shape[self.output.summed[0]]
            and len({part.step.shape for part in (*scores.factors, *scores.masks) if part.value.numel > 1}) <= 1
            and all(_size(factor.value, scores.key_dim) == 1 for factor in scores.factors)
        )

    def _is_safe(self) -> bool:
        scores, output = self.scores, self.output.value
        read = [*scores.queries_and_keys, self.values, *(part.value for part in (*scores.factors, *scores.masks))]
        has_finite_fill = any(isinstance(mask, Fill) and math.isfinite(mask.number) for mask in scores.masks)
        return (
            scores.steps[0].dtype == output.dtype
            and not any(step.obstacle for step in (*scores.steps, output))
            and all(x.is_intact_at(output) and not (x.is_written and output.requires_grad) for x in read)
            and not any(facts.sample(_is_far_from_usual, factor.value) for factor in scores.factors)
            and not any(is_traceable_wrapper_subclass(x.example) for x in read)
            # A row that is hidden whole gives 0, where the program may look for a NaN.
            and not (scores.masks and any(map(_looks_for_nan, paths.readers(output))))
            # In a row that both kinds of mask hide, only some of the scores would count.
            and not (has_finite_fill and any(_reaches(bias, -HIDDEN) for bias in self.biases))
        )

    def _has_kernel(self) -> bool:
        """Otherwise torch would store the scores in fp32. A bias that is a second product is stored anyway."""
        scores, device = self.scores, self.output.value.example.device.type
        width = scores.queries_and_keys[0].shape[scores.letters[0].index(scores.product.summed[0])]
        widths = {width, self.values.shape[self.value_letters.index(self.feature_letter)]}
        sources = (x for bias in self.biases for x in paths.upstream(bias))
        if any(x.has(Trait.CONTRACTS) and x.numel >= scores.steps[0].numel for x in sources):
            return False
        if device == "cpu":
            return len(widths) == 1 and not self.dropout and not any(bias.requires_grad for bias in self.biases)
        return device == "cuda" and all(width % _ALIGNMENT == 0 for width in widths)


def _size(value: Value, dim: int) -> int:
    return value.shape[dim] if -dim <= len(value.shape) else 1


def _is_far_from_usual(factor: Tensor) -> bool:
    """The queries take such a scale, so their gradient leaves fp16's range sooner if it is extreme."""
    size = factor.double().abs()
    return not ((size >= 2**-8) & (size <= 2**8)).all()


def _looks_for_nan(use: tuple[Value, list[Value]]) -> bool:
    return use[0].has(Trait.CATCHES_NAN | Trait.COMPARES)


def _reaches(bias: Value, size: float) -> bool:
    """Whether a mask of that size may be in it: as a constant, or in an input that is no parameter."""

    def is_scaled_flag(step: Value) -> bool:
        return step.op is ops.MUL and any(abs(facts.literal(x) or 0) >= -HIDDEN for x in step.operands)

    for value in paths.upstream(bias, lambda step: paths.within_layer(step) and not is_scaled_flag(step)):
        is_given = value.op is ops.MUTATED or (value.op is ops.INPUT and not (value.input and value.input.is_parameter))
        if is_given and value.is_float and torch.finfo(value.example.dtype).max >= size:
            return True
        numbers = [abs(facts.literal(x) or 0) for x in value.operands if not value.has(Trait.COMPARES)]
        if any(size <= number and (number < math.inf or size < ABSORBING) for number in numbers):
            return True
    return False


def _flag_of_later_keys(mask: Value) -> bool | None:
    """What a triangle of ones holds above its diagonal, if it holds the opposite elsewhere."""

    def keeps_flags(step: Value) -> bool:
        is_plain = step.op is ops.CAST or step.has(Trait.KEEPS_ORDER | Trait.BROADCASTS)
        return is_plain and step.shape[-2:] == step.operand.shape[-2:]

    mask = paths.origin(mask, keeps_flags)
    if (mask.op is ops.INVERT and mask.dtype == torch.bool) or (
        mask.op is ops.EQ and facts.literal(mask.operands[1]) == 0
    ):
        return None if (flag := _flag_of_later_keys(mask.operand)) is None else not flag
    if mask.op not in (ops.TRIU, ops.TRIL) or facts.literal(mask.operand) != 1:
        return None
    return mask.op is ops.TRIU if mask.option("diagonal", 0) == (mask.op is ops.TRIU) else None
