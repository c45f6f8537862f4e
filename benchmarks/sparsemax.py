"""The sparsemax backward, repaired inside Liger's Triton kernel and in a plain torch graph."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from liger_kernel.ops.sparsemax import LigerSparsemaxFunction  # type: ignore[import-untyped]
from torch import Tensor

from benchmarks.timing import Check, Row, copy_time, gpu_time, show
from fixed_inductor import fixed_inductor

SHAPES = ((8192, 4096), (1024, 32768))
SHIPPED = "stock Inductor, as shipped"
MENDED = "stock Inductor, source mended"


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


@dataclass(frozen=True)
class Backward:
    time: float
    #: The time of a copy of as many bytes: the saved tensors, the output's gradient and the input's.
    floor: float
    accuracy: Check


def measure(fn: Callable[[Tensor], Tensor], backend: Any, shape: tuple[int, int]) -> Backward:
    torch.compiler.reset()
    torch.manual_seed(0)
    x = (0.1 * torch.randn(shape, device="cuda")).bfloat16().requires_grad_()
    upstream = (torch.randn(shape, device="cuda") + 4).bfloat16()
    y: Any = torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(x)

    def backward() -> Tensor:
        return torch.autograd.grad(y, x, upstream, retain_graph=True)[0]

    support = y > 0
    mean = (upstream.double() * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True)
    is_right = torch.allclose(backward().double(), (upstream.double() - mean) * support, rtol=2**-8, atol=2e-6)
    moved = sum(tensor.nbytes for tensor in (*y.grad_fn.saved_tensors, upstream, x))
    accuracy = Check("within one rounding of float64", "yes" if is_right else "no", is_right)
    return Backward(gpu_time(backward), copy_time(moved), accuracy)


def liger(shape: tuple[int, int]) -> Row:
    ours = measure(lambda x: LigerSparsemaxFunction.apply(x, -1), fixed_inductor, shape)
    shipped = measure(lambda x: LigerSparsemaxFunction.apply(x, -1), "inductor", shape)
    ratio = ours.time / shipped.time
    cost = Check("at most 1.02x the unrepaired kernel's time", f"{ratio:.3f}x", ratio <= 1.02)
    work = f"Liger sparsemax backward, bf16, {shape[0]} x {shape[1]}"
    return Row(work, "us", ours.time, {SHIPPED: shipped.time}, ours.floor, [ours.accuracy, cost])


def aten(shape: tuple[int, int]) -> Row:
    ours = measure(lambda x: Sparsemax.apply(x, False), fixed_inductor, shape)
    mended = measure(lambda x: Sparsemax.apply(x, True), "inductor", shape)
    checks = [ours.accuracy]
    if shape == SHAPES[0]:
        # The target counts the output, its gradient and the result, which is what a sparsemax kernel moves. Inductor
        # saves only a mask of the output, so the share of the bytes that it does move is lower, and is given too.
        share = copy_time(3 * math.prod(shape) * torch.bfloat16.itemsize) / ours.time
        measured = f"{share:.1%}; {ours.floor / ours.time:.1%} for the bytes moved, as only a mask is saved"
        checks.append(Check("at least 90% of copy bandwidth, for three bf16 tensors", measured, share >= 0.9))
    work = f"ATen sparsemax backward, bf16, {shape[0]} x {shape[1]}"
    return Row(work, "us", ours.time, {MENDED: mended.time}, ours.floor, checks)


def run() -> list[Row]:
    # A backward that is run more than once cannot reuse the memory of its saved tensors.
    with warnings.catch_warnings(), torch._functorch.config.patch(donated_buffer=False):
        warnings.simplefilter("ignore")
        return [benchmark(shape) for benchmark in (liger, aten) for shape in SHAPES]


if __name__ == "__main__":
    show(run())
