"""Lookups in any spelling, and what their tables hold."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    Trait,
    Value,
    facts,
    ops,
    paths,
    stored,
)


class Lookup(NamedTuple):
    table: Value
    ids: Value
    #: Whether the op itself says that it embeds.
    is_embedding_op: bool

    @classmethod
    def of(cls, value: Value) -> Lookup | None:
        if value.op is ops.MATMUL and len(value.operands) > 1:
            hot = paths.origin(value.operand, lambda step: step.op in (ops.VIEW, ops.CAST))
            return cls(value.operands[1], hot.operand, True) if hot.op is ops.ONE_HOT else None
        is_lookup = value.op in (ops.GATHER, ops.EMBEDDING_BAG) and bool(value.selectors)
        return cls(value.operand, value.selectors[0], value.spelling.startswith("embedding")) if is_lookup else None

    @property
    def is_learned(self) -> bool:
        source = paths.origin(self.table).input
        return source is not None and source.is_parameter

    def may_hold_coordinates(self, is_narrow: bool) -> bool:
        """A narrow table that the graph computes may hold anything."""
        question = _is_positive_or_large if is_narrow else _is_very_large
        answer = facts.sample(question, paths.origin(self.table), guard=True)
        return is_narrow if answer is None else answer


def _is_positive_or_large(table: Tensor) -> bool:
    """The entries of an embedding are small, and have both signs unless they are below 1."""
    x = table.float()
    return x.numel() > 0 and bool(((x.min() >= 0) & (x.max() > 1)) | (x.square().mean() > 4**2))


def _is_very_large(table: Tensor) -> bool:
    return bool(table[:1024].float().square().mean() > 32**2)


@stored
def is_whole(value: Value) -> bool:
    """Whether every element is a whole number. For an input, a guard keeps the answer true."""
    if value.is_number:
        number = facts.literal(value)
        return isinstance(value.example, torch.SymInt) or (number is not None and float(number).is_integer())
    traits = value.computes.traits
    if (not value.is_float and value.op is not ops.SETITEM) or traits & Trait.MAKES_WHOLE:
        return True
    if value.input is not None:
        is_trainable = value.input.is_parameter and value.requires_grad
        question = _holds_trained_whole_numbers if is_trainable else _holds_whole_numbers
        return bool(facts.sample(question, value, guard=True))
    return bool(traits & Trait.KEEPS_WHOLE) and all(map(is_whole, value.data))


def _holds_whole_numbers(table: Tensor) -> bool:
    chunks = torch.atleast_1d(table).split(1024)  # An embedding gives itself away in its first rows.
    return not any(chunk.float().frac().any() for chunk in chunks)


def _holds_trained_whole_numbers(table: Tensor) -> bool:
    """Zeros are where training starts from."""
    return _holds_whole_numbers(table) and bool(table.any())
