"""A product of two tensors in any spelling, and the same product with nothing rounded before its scale."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fixed_inductor.lowering.gradients import scaled_bmm, wide_bmm
from fixed_inductor.patterns import Value, insert, ops


@dataclass(frozen=True)
class Contraction:
    """`alpha * einsum(f"{a},{b}->{result}", *factors) + beta * addend`, with one letter for each dimension."""

    value: Value
    a: str
    b: str
    result: str
    alpha: float = 1
    beta: float = 0

    @classmethod
    def of(cls, value: Value) -> Contraction | None:
        if value.op is ops.BADDBMM:
            alpha, beta = value.option("alpha", 1), value.option("beta", 1)
            is_constant = not isinstance(alpha, Value) and not isinstance(beta, Value)
            return cls(value, "bij", "bjk", "bik", alpha, beta) if is_constant else None
        if value.op is not ops.MATMUL or len(value.operands) != 2 or (equation := _equation(value)) is None:
            return None
        inputs, has_result, result = equation.replace(" ", "").partition("->")
        terms, ranks = inputs.split(","), [len(operand.shape) for operand in value.operands]
        spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
        counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
        batch = spare[: max(counts)]
        a, b = (term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts, strict=True))
        if not has_result:
            result = "..." + "".join(sorted(i for i in inputs if inputs.count(i) == 1 and i.isalpha()))
        result = result.replace("...", batch)
        has_no_diagonal = len(set(a)) == len(a) and len(set(b)) == len(b)
        return cls(value, a, b, result) if has_no_diagonal and set(a) ^ set(b) <= set(result) else None

    @property
    def factors(self) -> list[Value]:
        return self.value.operands[-2:]

    @property
    def addends(self) -> list[Value]:
        return self.value.operands[:1] if self.beta else []

    @property
    def summed(self) -> list[str]:
        return [i for i in self.a if i not in self.result]

    def scaled(self, scale: float) -> Value:
        """Inserts `scale` times the value. It is applied in the accumulator, forward and backward."""
        return self._insert(lambda a, b: scaled_bmm(a, b, self.alpha * scale), self.beta * scale)

    def unrounded(self) -> Value:
        """Inserts the value in fp32. The factors stay in half precision, and so does backward."""
        return self._insert(lambda a, b: _times(wide_bmm(a, b), self.alpha), self.beta)

    def _insert(self, bmm: Callable[[Tensor, Tensor], Tensor], beta: float) -> Value:
        def compute(a: Tensor, b: Tensor, *addends: Tensor) -> Tensor:
            product = self.multiply(a, b, bmm)
            return product.add(addends[0].to(product.dtype), alpha=beta) if addends else product

        return insert(self.value, compute, *self.factors, *self.addends)

    def multiply(self, a: Tensor, b: Tensor, bmm: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        batch = [i for i in self.result if i in self.a and i in self.b]
        rows = [i for i in self.result if i not in self.b]
        columns = [i for i in self.result if i not in self.a]
        sizes = dict(zip(self.b, b.shape, strict=True))
        sizes |= {i: size for i, size in zip(self.a, a.shape, strict=True) if i not in sizes or size != 1}

        def matrices(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
            order = [i for group in groups for i in group]
            x, shape = arranged(x.to(self.value.dtype), letters, order), [sizes[i] for i in order]
            x = x.expand(shape) if any(size == 1 for size in x.shape) else x
            return x.reshape([math.prod(sizes[i] for i in group) for group in groups])

        order = [*batch, *rows, *columns]
        product = bmm(matrices(a, self.a, batch, rows, self.summed), matrices(b, self.b, batch, self.summed, columns))
        return arranged(product.view([sizes[i] for i in order]), order, self.result)


def arranged(x: Tensor, letters: Sequence[str], order: Sequence[str]) -> Tensor:
    """A view of `x` with its dimensions in that order, and one of size 1 for each letter that it lacks."""
    if (own := [i for i in order if i in letters]) != list(letters):
        x = x.permute([letters.index(i) for i in own])
    for dim, letter in enumerate(order):
        x = x if letter in letters else x.unsqueeze(dim)
    return x


def _times(x: Tensor, number: float) -> Tensor:
    return x if number == 1 else x * number


def _equation(product: Value) -> str | None:
    if product.spelling == "einsum":
        return equation if isinstance(equation := product.option("equation"), str) else None
    if product.spelling not in ("matmul", "rmatmul", "mm", "bmm", "mv", "dot", "linear"):
        return None
    rows, columns = (letter * (len(x.shape) > 1) for letter, x in zip("ik", product.operands, strict=True))
    second = f"{columns}j" if product.spelling == "linear" else f"j{columns}"
    return f"...{rows}j,...{second}->...{rows}{columns}"
