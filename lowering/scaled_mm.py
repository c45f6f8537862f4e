"""A scaled matmul against weights that stay apart, each with its own scale."""

import torch
from torch import Tensor


@torch.library.custom_op("fixed_inductor::scaled_mm_columns", mutates_args=())
def scaled_mm_columns(
    x: Tensor,
    weights: list[Tensor],
    x_scale: Tensor,
    scales: list[Tensor],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
) -> Tensor:
    """`torch._scaled_mm(x, torch.cat(weights, 1), ...)`, with one scale for each of the column-major weights.

    Each product is written straight into its columns of the result, so neither weights nor results are copied.
    Inductor would copy the results together, which is why this is an op of its own.
    """
    sizes = [weight.size(1) for weight in weights]
    out = x.new_empty((x.size(0), sum(sizes)), dtype=out_dtype)
    biases = [None] * len(sizes) if bias is None else bias.flatten().split(sizes)
    for weight, scale, part_bias, columns in zip(weights, scales, biases, out.split(sizes, 1), strict=True):
        arguments = (x, weight, x_scale, scale, part_bias, None, out_dtype, use_fast_accum)
        if x.is_cuda:
            torch._scaled_mm(*arguments, out=columns)
        else:  # The CPU kernel takes its result to be contiguous.
            columns.copy_(torch._scaled_mm(*arguments))
    return out


@scaled_mm_columns.register_fake
def _(
    x: Tensor,
    weights: list[Tensor],
    x_scale: Tensor,
    scales: list[Tensor],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
) -> Tensor:
    return x.new_empty((x.size(0), sum(weight.size(1) for weight in weights)), dtype=out_dtype)
