"""A sparsemax backward that rounds a mean to bf16 before subtracting it: rule `premature-downcast`."""

from typing import Any

import torch
from torch import Tensor

from fixed_inductor import verify


class Sparsemax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        totals = x.float().sort(descending=True).values.cumsum(-1)
        threshold = ((totals - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)).amax(-1, keepdim=True)
        ctx.save_for_backward(x > threshold)
        return (x - threshold).relu().to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        [support] = ctx.saved_tensors
        mean = (grad * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True)
        return (grad - mean) * support


def loss(x: Tensor, costs: Tensor) -> Tensor:
    return (Sparsemax.apply(x).float() * costs).sum()


def main() -> None:
    torch.manual_seed(0)
    x = (torch.randn(64, 256) / 16).bfloat16().requires_grad_()
    costs = (1 + torch.randn(64, 256) / 128).bfloat16()  # The gradient is their distance from their mean.
    print(verify(loss, x, costs).report(diff=True))


if __name__ == "__main__":
    main()
