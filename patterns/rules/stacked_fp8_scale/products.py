"""The repair for stacked codes that feed a scaled matmul: each part keeps its scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.lowering.cards import scales_rows
from fixed_inductor.lowering.scaled_mm import scaled_mm_columns
from fixed_inductor.patterns import (
    Trait,
    Value,
    insert,
    repeat,
    substitute,
)
from fixed_inductor.patterns.rules.stacked_fp8_scale.repairs import Use

_ALIGNMENT = 16  # cuBLAS takes no other sizes for the contracted dimension and for columns.


def can_multiply_parts(use: Use) -> bool:
    product = _Product.of(use)
    return product is not None and (product.can_part or product.can_scale_rows)


def multiply_parts(use: Use) -> None:
    """Takes the fastest form that the operands allow."""
    product = _Product.of(use)
    assert product is not None
    if product.can_part and product.axis == product.side == 1:
        product.multiply_into_columns()
    elif product.can_scale_rows:
        product.scale_rows()
    else:
        product.multiply_apart()


@dataclass(frozen=True)
class _Product:
    use: Use
    value: Value
    #: The operand that holds the codes, 0 or 1. Operand `2 + side` is its scale, and dimension `side` of both that
    #: operand and the result is the one that is not contracted.
    side: int
    #: The dimension of that operand along which the parts lie.
    axis: int
    is_transposed: bool

    @classmethod
    def of(cls, use: Use) -> "_Product | None":
        """None unless the operand is the stack as a matrix, or its transpose."""
        last, is_transposed = len(use.stack.value.shape) - 1, False
        for step in use.path[1:]:
            if step.has(Trait.PERMUTES) and len(step.shape) == 2:
                is_transposed ^= step.strides != step.operand.strides
            elif step.has(Trait.MOVES) and not (
                step.has(Trait.KEEPS_ORDER) and step.shape[-1:] == step.operand.shape[-1:]
            ):
                return None
        if use.stack.dim not in (0, last) or use.reader.device != use.stack.value.device:
            return None
        if use.reader.option("scale_result") is not None or use.reader.option("contraction_dim"):
            return None
        axis = (use.stack.dim == last) ^ is_transposed
        return cls(use, use.reader, use.reader.operands.index(use.path[-1]), int(axis), is_transposed)

    @property
    def has_one_scale_each(self) -> bool:
        return all(scale.numel == 1 for scale in self.value.operands[2:4])

    @property
    def can_part(self) -> bool:
        width = self.use.path[-1].shape[1 - self.axis] * _ALIGNMENT
        is_aligned = self.axis == self.side == 0 or all(part.numel % width == 0 for part in self.use.stack.parts)
        return self.has_one_scale_each and (is_aligned or not self.value.example.is_cuda)

    @property
    def can_scale_rows(self) -> bool:
        value = self.value
        if self.axis != self.side:
            return False
        if not self.has_one_scale_each:
            return [scale.shape for scale in value.operands[2:4]] == [(value.shape[0], 1), (1, value.shape[1])]
        # cuBLAS reads a bias of any shape, and CUTLASS only a dense vector.
        has_plain_bias = all((bias.dtype, bias.strides) == (value.dtype, (1,)) for bias in value.operands[4:])
        has_kernel = scales_rows(value.example.device, value.operands[1].example.dtype, value.example.dtype)
        return value.spelling == "_scaled_mm" and has_plain_bias and has_kernel

    def multiply_into_columns(self) -> None:
        value = self.value
        x, _, x_scale, scale, *bias = value.operands
        is_fast = bool(value.option("use_fast_accum"))

        def product(
            parts: list[Tensor],
            steps: list[Tensor],
            x: Tensor,
            x_scale: Tensor,
            scale: Tensor,
            bias: Tensor | None = None,
        ) -> Tensor:
            weights = [_laid_out(q, 1) for q in self._matrices(parts)]
            return scaled_mm_columns(x, weights, x_scale, self._scales(steps, scale), bias, value.dtype, is_fast)

        substitute(value, self.use.compute(product, x, x_scale, scale, *bias))

    def scale_rows(self) -> None:
        value, side = self.value, self.side

        def ours(parts: list[Tensor], steps: list[Tensor], scale: Tensor) -> Tensor:
            pairs = zip(self._matrices(parts), steps if self._is_direct else self.use.ratios(steps), strict=True)
            rows = torch.cat([number.expand(q.size(side)) for q, number in pairs]).unsqueeze(1 - side)
            return rows if self._is_direct else rows * scale

        def theirs(matrix: Tensor, scale: Tensor) -> Tensor:
            return scale.reshape(-1).expand(matrix.size(1 - side)).contiguous().unsqueeze(side)

        scales = {
            2 + side: self.use.compute(ours, value.operands[2 + side]),
            3 - side: insert(value, theirs, value.operands[1 - side], value.operands[3 - side]),
        }
        substitute(value, repeat(value, scales))

    def multiply_apart(self) -> None:
        value = self.value
        results = [self._multiply_one(index) for index in range(len(self.use.stack.parts))]
        if self.axis == self.side:
            substitute(value, insert(value, lambda *rows: torch.cat(rows), *results))
        else:  # Partial sums, which are added in fp32 and rounded once.
            substitute(value, insert(value, lambda *terms: sum(terms[1:], terms[0]), *results, *value.operands[4:]))

    def _multiply_one(self, index: int) -> Value:
        value, side, compute = self.value, self.side, self.use.compute
        operands = {
            side: compute(lambda parts, _: _laid_out(self._matrices(parts)[index], side)),
            2 + side: compute(lambda _, steps, scale: self._scales(steps, scale)[index], value.operands[2 + side]),
        }
        if self.axis == side:
            return repeat(value, operands)

        def share(parts: list[Tensor], steps: list[Tensor], other: Tensor) -> Tensor:
            sizes = [q.size(self.axis) for q in self._matrices(parts)]
            return _laid_out(other.narrow(side, sum(sizes[:index]), sizes[index]), 1 - side)

        operands[1 - side] = compute(share, value.operands[1 - side])
        no_bias = {4: value.read(None)} if value.operands[4:] else {}
        return repeat(value, operands | no_bias, out_dtype=torch.float32)

    @property
    def _is_direct(self) -> bool:
        """Whether the codes' scale operand is the shared scale itself. If not, it is corrected by a ratio."""
        form = self.use.form(self.value.operands[2 + self.side])
        return form is not None and form.factor == 1

    def _scales(self, steps: list[Tensor], scale: Tensor) -> list[Tensor]:
        """What the scale operand should have been for each part."""
        if self._is_direct:
            return [step.view(scale.shape) for step in steps]
        return [scale * ratio for ratio in self.use.ratios(steps)]

    def _matrices(self, parts: list[Tensor]) -> list[Tensor]:
        matrices = [q if q.dim() == 2 else q.reshape(-1, q.size(-1)) for q in parts]
        return [q.t() for q in matrices] if self.is_transposed else matrices


def _laid_out(matrix: Tensor, side: int) -> Tensor:
    """The first operand must be row-major, and the second column-major."""
    return matrix.t().contiguous().t() if side else matrix.contiguous()
