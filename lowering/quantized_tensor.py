"""A blockwise FP8 tensor that holds a row-wise layout, a column-wise one or both, and that Dynamo can trace."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.lowering.block_formats import FORMATS, Layout, dequantize_matrix, empty_layout
from fixed_inductor.lowering.blockwise import quantize_blockwise, quantize_blockwise_into


@dataclass(eq=False)
class QuantizedTensor:
    """The result of `quantize`. For values of shape (*leading, K), column-wise codes have shape (K, *leading)."""

    format: str
    rowwise: Layout | None
    columnwise: Layout | None

    @property
    def shape(self) -> torch.Size:
        return self._codes().shape

    @property
    def dtype(self) -> torch.dtype:
        return self._codes().dtype

    def dequantize(self, dtype: torch.dtype = torch.float32, *, columnwise: bool | None = None) -> Tensor:
        """The values that one layout holds, in the original shape. By default that is the row-wise one if present."""
        if columnwise is None:
            columnwise = self.rowwise is None
        layout = self.columnwise if columnwise else self.rowwise
        if layout is None:
            raise ValueError(f"this tensor has no {'column' if columnwise else 'row'}-wise layout")
        codes, scales = layout
        if columnwise:
            values = dequantize_matrix(codes.unsqueeze(-1).flatten(1), scales, FORMATS[self.format]).T
        else:
            values = dequantize_matrix(codes.unsqueeze(0).flatten(0, -2), scales, FORMATS[self.format])
        # Not cast last: on torch 2.11 a compiled autograd.Function that ends in a no-op cast gets zero gradients.
        return values.to(dtype).reshape(self.shape)

    def update_(self, x: Tensor, *, rowwise: bool | None = None, columnwise: bool | None = None) -> "QuantizedTensor":
        """Quantize `x` in place into the layouts asked for, by default those that are present.

        A layout that is present keeps its buffers, a missing one is allocated, and an unwanted one is dropped so that
        it cannot be read stale. If `x` does not fit, nothing changes.
        """
        rowwise = self.rowwise is not None if rowwise is None else rowwise
        columnwise = self.columnwise is not None if columnwise is None else columnwise
        _require_a_layout(rowwise, columnwise)
        if x.shape != self.shape:
            raise ValueError(f"cannot update a tensor of shape {tuple(self.shape)} from one of shape {tuple(x.shape)}")

        block = FORMATS[self.format]
        rows = (self.rowwise or empty_layout(x, block, self.dtype, columnwise=False)) if rowwise else None
        columns = (self.columnwise or empty_layout(x, block, self.dtype, columnwise=True)) if columnwise else None
        quantize_blockwise_into(x.detach(), self.format, list(rows or ()), list(columns or ()))
        self.rowwise, self.columnwise = rows, columns
        return self

    def _codes(self) -> Tensor:
        """The codes of whichever layout is present, viewed in the original shape."""
        if self.rowwise is not None:
            return self.rowwise.codes
        if self.columnwise is not None:
            return self.columnwise.codes.movedim(0, -1)
        raise ValueError("this tensor has no layout")


def quantize(
    x: Tensor,
    format: str = "1x128",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rowwise: bool = True,
    columnwise: bool = False,
) -> QuantizedTensor:
    """Quantize `x` in the format "1x128", "128x128" or "mxfp8". No gradient flows through the result."""
    _require_a_layout(rowwise, columnwise)
    outputs = quantize_blockwise(x.detach(), format, dtype, rowwise, columnwise)
    return QuantizedTensor(
        format, Layout(*outputs[:2]) if rowwise else None, Layout(*outputs[2:]) if columnwise else None
    )


def _require_a_layout(rowwise: bool, columnwise: bool) -> None:
    if not (rowwise or columnwise):
        raise ValueError("ask for the row-wise layout, the column-wise one or both")
