"""FP8 weights for Q, K and V, joined under their largest scale and not rescaled: rule `stacked-fp8-scale`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fixed_inductor import fixed_inductor


class Quantized(NamedTuple):
    codes: Tensor
    scale: Tensor


def quantize(weight: Tensor) -> Quantized:
    scale = weight.abs().max() / 448
    return Quantized((weight / scale).to(torch.float8_e4m3fn), scale)


def fused_qkv(x: Tensor, q: Quantized, k: Quantized, v: Quantized) -> Tensor:
    codes = torch.cat([q.codes, k.codes, v.codes])
    scale = torch.stack([q.scale, k.scale, v.scale]).max()
    return x @ (codes.float() * scale).T


def main() -> None:
    torch.manual_seed(0)
    x, weights = torch.randn(8, 64), [size * torch.randn(64, 64) for size in (1.0, 4.0, 0.5)]
    right = x @ torch.cat(weights).T
    for name, fn in ("eager", fused_qkv), ("fixed-inductor", torch.compile(fused_qkv, backend=fixed_inductor)):
        error = (fn(x, *map(quantize, weights)) - right).norm() / right.norm()
        print(f"{name}: {error:.1%} off the unquantized product")


if __name__ == "__main__":
    main()
