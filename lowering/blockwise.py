"""The blockwise FP8 quantizer as operators: Triton on CUDA, ATen elsewhere, with the same bits.

The leading dimensions of `x` are flattened into the rows of one matrix, as a linear layer treats them. The column-wise
layout is the row-wise layout of that matrix's transpose.
"""

import torch
from torch import Tensor

from fixed_inductor.lowering.block_formats import FORMATS, BlockFormat, Layout, empty_layout, quantize_aten
from fixed_inductor.lowering.cards import HAS_TRITON, triton_converts
from fixed_inductor.lowering.fp8 import FP8_DTYPES
from fixed_inductor.lowering.layouts import declare_layouts

if HAS_TRITON:
    from fixed_inductor.lowering.kernels.blockwise import quantize_triton


# Not a triton_op, which would be opened before the joint graph is built, leaving no flags to clear.
@torch.library.custom_op("fixed_inductor::quantize_blockwise", mutates_args=())
def quantize_blockwise(
    x: Tensor, format: str, dtype: torch.dtype, rowwise: bool, columnwise: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Row-wise codes and scales, then column-wise codes and scales. Those of a layout that is off are empty."""
    outputs = _allocate(x, format, dtype, rowwise, columnwise)
    _write(x, FORMATS[format], Layout(*outputs[:2]) if rowwise else None, Layout(*outputs[2:]) if columnwise else None)
    return outputs


@quantize_blockwise.register_fake
def _allocate(
    x: Tensor, format: str, dtype: torch.dtype, rowwise: bool, columnwise: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_arguments(x, format, dtype)
    rows = empty_layout(x if rowwise else x.new_empty(0, 0), FORMATS[format], dtype, columnwise=False)
    columns = empty_layout(x if columnwise else x.new_empty(0, 0), FORMATS[format], dtype, columnwise=True)
    return *rows, *columns


declare_layouts(quantize_blockwise, rowwise=(0, 1), columnwise=(2, 3))


@torch.library.custom_op("fixed_inductor::quantize_blockwise_into", mutates_args=("rowwise", "columnwise"))
def quantize_blockwise_into(x: Tensor, format: str, rowwise: list[Tensor], columnwise: list[Tensor]) -> None:
    """Overwrite each layout, given as [codes, scales] or as []. Nothing is written unless all buffers fit `x`."""
    block = FORMATS[format]
    rows, columns = Layout(*rowwise) if rowwise else None, Layout(*columnwise) if columnwise else None
    for layout, transposed in ((rows, False), (columns, True)):
        if layout is not None:
            _check_arguments(x, format, layout.codes.dtype)
            _check_buffers(layout, empty_layout(x.to("meta"), block, layout.codes.dtype, columnwise=transposed), x)
    _write(x, block, rows, columns)


def _check_arguments(x: Tensor, format: str, dtype: torch.dtype) -> None:
    if format not in FORMATS:
        raise ValueError(f"unknown format {format!r}; expected one of {list(FORMATS)}")
    if dtype not in FP8_DTYPES:
        raise TypeError(f"expected an FP8 type for the codes, got {dtype}")
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"expected floating-point values of 16 bits or more, got {x.dtype}")
    if x.dim() == 0:
        raise ValueError("expected at least one dimension")


def _check_buffers(given: Layout, wanted: Layout, x: Tensor) -> None:
    for name, buffer, model in zip(Layout._fields, given, wanted, strict=True):
        if (buffer.shape, buffer.dtype, buffer.device) != (model.shape, model.dtype, x.device):
            raise ValueError(
                f"expected {name} of shape {tuple(model.shape)} and type {model.dtype} on {x.device}, "
                f"got {tuple(buffer.shape)} and {buffer.dtype} on {buffer.device}"
            )
    if not given.codes.is_contiguous():
        raise ValueError("expected contiguous codes")


def _write(x: Tensor, block: BlockFormat, rowwise: Layout | None, columnwise: Layout | None) -> None:
    if x.numel() == 0:
        return
    matrix = x.reshape(-1, x.shape[-1])
    for source, layout in ((matrix, rowwise), (matrix.T, columnwise)):
        if layout is not None:
            write = quantize_triton if triton_converts(layout.codes.dtype, x.device) else quantize_aten
            write(source, block, layout)
