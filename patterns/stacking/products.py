"""The repair for stacked codes that feed a scaled matmul: each part keeps its scale."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.patterns.core.edit import insert, repeat, substitute
from fixed_inductor.patterns.core.value import Number, Value, hint
from fixed_inductor.patterns.stacking.factors import numel
from fixed_inductor.patterns.stacking.repairs import Use, requantize

_TRANSPOSES = ("t", "T", "mT", "numpy_T", "transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis")
_RESHAPES = ("contiguous", "clone", "detach", "alias", "data", "view", "reshape", "flatten", "_unsafe_view", "squeeze")
_ALIGNMENT = 16  # cuBLAS takes no other sizes for the contracted dimension and for columns.


def multiply_parts(use: Use) -> None:
    """Separate products or one scale for each row, and requantization where the hardware takes neither."""
    product = _Product.of(use)
    if product is None:
        requantize(use)
    elif product.can_scale_rows and not (product.can_part and product.is_faster_apart):
        product.scale_rows()
    elif product.can_part:
        product.multiply_apart()
    else:
        requantize(use)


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
            if step.spelling in _TRANSPOSES and len(step.shape) == 2:
                is_transposed ^= _strides(step) != _strides(step.operand)
            elif step.op in ("view", "gather") and not (
                step.spelling in _RESHAPES and step.shape[-1:] == step.operand.shape[-1:]
            ):
                return None
        if use.stack.dim not in (0, last) or use.reader.example.device != use.stack.value.example.device:
            return None
        axis = (use.stack.dim == last) ^ is_transposed
        return cls(use, use.reader, use.reader.operands.index(use.path[-1]), int(axis), is_transposed)

    @property
    def sizes(self) -> list[int]:
        return [numel(part) // max(self.use.path[-1].shape[1 - self.axis], 1) for part in self.use.stack.parts]

    @property
    def has_one_scale_each(self) -> bool:
        return all(numel(scale) == 1 for scale in self.value.operands[2:4])

    @property
    def can_part(self) -> bool:
        is_aligned = self.axis == self.side == 0 or all(size % _ALIGNMENT == 0 for size in self.sizes)
        return self.has_one_scale_each and (is_aligned or not self.value.example.is_cuda)

    @property
    def can_scale_rows(self) -> bool:
        value = self.value
        if self.axis != self.side:
            return False
        if not self.has_one_scale_each:
            return [scale.shape for scale in value.operands[2:4]] == [(value.shape[0], 1), (1, value.shape[1])]
        dtypes = {x.dtype for x in (value, value.operands[1], *value.operands[4:])}
        is_plain = value.spelling == "_scaled_mm" and dtypes == {torch.bfloat16, torch.float8_e4m3fn}
        return is_plain and _has_row_kernel(value.example.device)

    @property
    def is_faster_apart(self) -> bool:
        """Separate products copy their results together, unless those are split again. One product copies the parts."""
        result_bytes = self.value.shape[1 - self.side] * self.value.example.element_size()
        return bool(self._pieces()) or result_bytes < self.value.operand.shape[1]

    def scale_rows(self) -> None:
        value, side = self.value, self.side

        def ours(parts: list[Tensor], steps: list[Tensor], scale: Tensor) -> Tensor:
            pairs = zip(self._matrices(parts), self._corrected(steps), strict=True)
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
        results = [self._multiply_one(index) for index in range(len(self.sizes))]
        if self.axis != self.side:  # Partial sums, which are added in fp32 and rounded once.
            substitute(value, insert(value, lambda *terms: sum(terms[1:], terms[0]), *results, *value.operands[4:]))
        elif pieces := self._pieces():
            for piece, index in pieces.items():
                substitute(piece, results[index])
        else:
            substitute(value, insert(value, lambda *parts: torch.cat(parts, self.side), *results))

    def _multiply_one(self, index: int) -> Value:
        value, side, compute = self.value, self.side, self.use.compute

        def own_scale(parts: list[Tensor], steps: list[Tensor], scale: Tensor) -> Tensor:
            number = self._corrected(steps)[index]
            return number.view(scale.shape) if self._is_direct else number * scale

        def share(parts: list[Tensor], tensor: Tensor, dim: int) -> Tensor:
            sizes = [q.size(self.axis) for q in self._matrices(parts)]
            return tensor.narrow(dim, sum(sizes[:index]), sizes[index])

        operands = {
            side: compute(lambda parts, _: _laid_out(self._matrices(parts)[index], side)),
            2 + side: compute(own_scale, value.operands[2 + side]),
        }
        has_bias = len(value.operands) > 4
        if self.axis != side:
            other = value.operands[1 - side]
            operands[1 - side] = compute(lambda parts, _, x: _laid_out(share(parts, x, side), 1 - side), other)
            return repeat(value, operands | ({4: Number(None)} if has_bias else {}), out_dtype=torch.float32)
        if has_bias and side == 1:
            operands[4] = compute(lambda parts, _, bias: share(parts, bias, -1), value.operands[4])
        return repeat(value, operands)

    @property
    def _is_direct(self) -> bool:
        """Whether the codes' scale operand is the shared scale itself. If not, it is corrected by a ratio."""
        form = self.use.form(self.value.operands[2 + self.side])
        return form is not None and form.factor == 1

    def _corrected(self, steps: list[Tensor]) -> list[Tensor]:
        return steps if self._is_direct else self.use.ratios(steps)

    def _matrices(self, parts: list[Tensor]) -> list[Tensor]:
        matrices = [q if q.dim() == 2 else q.reshape(-1, q.size(-1)) for q in parts]
        return [q.t() for q in matrices] if self.is_transposed else matrices

    def _pieces(self) -> dict[Value, int]:
        """The views of the product that are each one part's share of it, if the program reads nothing else."""
        value, side, sizes = self.value, self.side, self.sizes
        if not isinstance(value.example.size(side), int) or value.flow.is_written(value.node):
            return {}
        starts = itertools.accumulate(sizes, initial=0)
        places = [(start * _strides(value)[side], size) for start, size in zip(starts, sizes, strict=False)]
        pieces = {}
        for user in value.users:
            for piece in user.users if isinstance(user.example, list | tuple) else [user]:
                is_slice = piece.op == "view" and piece.spelling in ("getitem", "slice", "narrow")
                if not is_slice or _strides(piece) != _strides(value) or not _is_whole(piece, value, 1 - side):
                    return {}
                if (place := (hint(piece.example.storage_offset()), piece.shape[side])) not in places:
                    return {}
                pieces[piece] = places.index(place)
        return pieces


def _has_row_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _is_whole(piece: Value, value: Value, dim: int) -> bool:
    """Whether a slice spans all of a dimension, whatever its size is in a later call."""
    return str(piece.example.size(dim)) == str(value.example.size(dim))


def _laid_out(matrix: Tensor, side: int) -> Tensor:
    """The first operand must be row-major, and the second column-major."""
    return matrix.t().contiguous().t() if side else matrix.contiguous()


def _strides(value: Value) -> list[int]:
    return [hint(stride) for stride in value.example.stride()]
