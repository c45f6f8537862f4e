"""The sparsemax backward, repaired inside Liger's Triton kernel and in a plain torch graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.rows import MENDED, SHIPPED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock
from benchmarks.timing import Work


class Sparsemax(torch.autograd.Function):
    """Along the last dimension. Unless `mended`, the backward takes its mean in the gradient's dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mended: bool) -> Tensor:
        ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
        threshold = ((x.float().sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
        y = (x - threshold).clamp(min=0).to(x.dtype)
        ctx.mended = mended
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        support = ctx.saved_tensors[0] > 0
        masked = torch.where(support, upstream.float() if ctx.mended else upstream, 0)
        mean = masked.sum(-1, keepdim=True) / support.sum(-1, keepdim=True)
        return torch.where(support, masked - mean, 0).to(upstream.dtype), None


def liger(shape: tuple[int, int]) -> Comparison:
    from liger_kernel.ops.sparsemax import LigerSparsemaxFunction  # Few jobs need it, and it is slow to import.

    def sparsemax(x: Tensor) -> Tensor:
        return LigerSparsemaxFunction.apply(x, -1)

    return _backward("Liger", shape, sparsemax, SHIPPED, sparsemax)


def aten(shape: tuple[int, int]) -> Comparison:
    return _backward("ATen", shape, lambda x: Sparsemax.apply(x, False), MENDED, lambda x: Sparsemax.apply(x, True))


# A backward that is run more than once cannot reuse the memory of its saved tensors.
@torch._functorch.config.patch(donated_buffer=False)
def _backward(
    name: str, shape: tuple[int, int], defective: Callable[..., Any], peer_name: str, peer: Callable[..., Any]
) -> Comparison:
    x = (0.1 * torch.randn(shape, device=DEVICE)).bfloat16().requires_grad_()
    upstream = (torch.randn(shape, device=DEVICE) + 4).bfloat16()

    def backward(y: Tensor) -> Work:
        work = partial(torch.autograd.grad, y, x, upstream, retain_graph=True)
        work()
        return work

    y = repaired("premature-downcast", defective, x)()
    ours, support = backward(y), y > 0
    mean = (upstream.double() * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True)
    torch.testing.assert_close(ours()[0].double(), (upstream.double() - mean) * support, rtol=2**-8, atol=2e-6)
    traffic = sum(tensor.nbytes for tensor in (*y.grad_fn.saved_tensors, upstream, x))
    work = f"{name} sparsemax backward, bf16, {shape[0]} x {shape[1]}"
    return Comparison(work, ours, {peer_name: backward(stock(peer, x)())}, traffic)


JOBS = [partial(job, shape) for job in (liger, aten) for shape in ((8192, 4096), (1024, 32768))]

if __name__ == "__main__":
    run(JOBS)
