"""The repair for stacked codes that feed a scaled matmul: each part keeps its scale.

`side` is the matmul's operand that holds the codes, 0 or 1. Operand `2 + side` is its scale, and dimension `side` of
both that operand and the result is the one that is not contracted.
"""

import itertools
import math

import torch
from torch import Tensor

from fixed_inductor.patterns.core.edit import insert, repeat, substitute
from fixed_inductor.patterns.core.value import Number, Value, hint
from fixed_inductor.patterns.stacking.repairs import Use, requantize

_TRANSPOSES = ("t", "T", "mT", "numpy_T", "transpose", "permute", "swapaxes", "swapdims", "movedim")
_IDENTITIES = ("contiguous", "clone", "detach", "alias", "data", "view", "reshape")
_ALIGNMENT = 16  # cuBLAS takes no other sizes for the contracted dimension and for columns.


def multiply_parts(use: Use) -> None:
    product, axis = use.reader, _axis(use)
    side = product.operands.index(use.steps[-1])
    if axis is None or math.prod(product.operands[3 - side].shape) != 1 or product.option("scale_result") is not None:
        return requantize(use)
    sizes = [part.shape[use.stack.dim] for part in use.stack.parts]
    can_part = not product.example.is_cuda or axis == side == 0 or all(size % _ALIGNMENT == 0 for size in sizes)
    if axis == side and _takes_row_scales(product) and not (can_part and _is_faster_apart(product, side, sizes)):
        return _scale_rows(use, side)
    return _multiply_apart(use, side, axis, sizes) if can_part else requantize(use)


def _axis(use: Use) -> int | None:
    """The dimension of the matmul's operand that the parts lie along, if only transposes come in between."""
    if use.stack.value.op != "cat" or len(use.stack.value.shape) != 2:
        return None
    axis = use.stack.dim
    for step in use.steps[1:]:
        if step.spelling in _TRANSPOSES:
            axis = axis if _strides(step) == _strides(step.operand) else 1 - axis
        elif step.op == "view" and not (step.spelling in _IDENTITIES and step.shape == step.operand.shape):
            return None
    return axis


def _strides(value: Value) -> list[int]:
    return [hint(stride) for stride in value.example.stride()]


def _takes_row_scales(product: Value) -> bool:
    is_plain = product.spelling == "_scaled_mm" and product.operands[1].dtype == torch.float8_e4m3fn
    has_support = product.example.is_cuda and torch.cuda.get_device_capability(product.example.device) >= (9, 0)
    return is_plain and has_support and {x.dtype for x in (product, *product.operands[4:])} == {torch.bfloat16}


def _is_faster_apart(product: Value, side: int, sizes: list[int]) -> bool:
    """Separate products copy their results together, unless those are split again. One product copies its operands."""
    result_bytes = product.shape[1 - side] * product.example.element_size()
    return bool(_pieces(product, side, sizes)) or result_bytes < product.operand.shape[1]


def _pieces(product: Value, side: int, sizes: list[int]) -> dict[Value, int]:
    """The views of the product that are each one part's share of it, if the program reads nothing else."""
    starts = [start * _strides(product)[side] for start in itertools.accumulate(sizes, initial=0)][:-1]
    pieces = {}
    for user in product.users:
        for piece in user.users if isinstance(user.example, list | tuple) else [user]:
            is_slice = piece.op == "view" and len(piece.shape) == 2 and _strides(piece) == _strides(product)
            start = hint(piece.example.storage_offset()) if is_slice else None
            index = starts.index(start) if start in starts else None
            if index is None or (piece.shape[side], piece.shape[1 - side]) != (sizes[index], product.shape[1 - side]):
                return {}
            pieces[piece] = index
    is_static = isinstance(product.example.size(side), int)
    return pieces if is_static and not product.flow.is_written(product.node) else {}


def _scale_rows(use: Use, side: int) -> None:
    product = use.reader

    def ours(parts: list[Tensor], scales: list[Tensor]) -> Tensor:
        rows = torch.cat([s.expand(q.size(use.stack.dim)) for q, s in zip(parts, scales, strict=True)])
        return rows.unsqueeze(1 - side)

    def theirs(matrix: Tensor, scale: Tensor) -> Tensor:
        return scale.reshape(()).expand(matrix.size(1 - side)).contiguous().unsqueeze(side)

    other_scales = insert(product, theirs, product.operands[1 - side], product.operands[3 - side])
    substitute(product, repeat(product, {2 + side: use.compute(product, ours), 3 - side: other_scales}))


def _multiply_apart(use: Use, side: int, axis: int, sizes: list[int]) -> None:
    product = use.reader
    results = [_multiply_one(use, side, axis, index) for index in range(len(sizes))]
    if axis != side:  # Partial sums, which are added in fp32 and rounded once.
        substitute(product, insert(product, lambda *terms: sum(terms[1:], terms[0]), *results, *product.operands[4:]))
    elif pieces := _pieces(product, side, sizes):
        for piece, index in pieces.items():
            substitute(piece, results[index])
    else:
        substitute(product, insert(product, lambda *parts: torch.cat(parts, side), *results))


def _multiply_one(use: Use, side: int, axis: int, index: int) -> Value:
    product, dim = use.reader, use.stack.dim
    scale_shape = product.operands[2 + side].shape

    def laid_out(matrix: Tensor, side: int) -> Tensor:
        return matrix.t().contiguous().t() if side else matrix.contiguous()

    def share(tensor: Tensor, along: int, parts: tuple[Tensor, ...]) -> Tensor:
        return tensor.narrow(along, sum(part.size(dim) for part in parts[:index]), parts[index].size(dim))

    operands = {
        side: use.compute(product, lambda q, _: laid_out(q[index] if axis == dim else q[index].t(), side)),
        2 + side: use.compute(product, lambda _, scales: scales[index].view(scale_shape)),
    }
    has_bias = len(product.operands) > 4
    if axis != side:
        other = product.operands[1 - side]
        operands[1 - side] = insert(
            product, lambda x, *q: laid_out(share(x, side, q), 1 - side), other, *use.stack.parts
        )
        return repeat(product, operands | ({4: Number(None)} if has_bias else {}), out_dtype=torch.float32)
    if has_bias and side == 1:
        operands[4] = insert(product, lambda bias, *q: share(bias, -1, q), product.operands[4], *use.stack.parts)
    return repeat(product, operands)
