"""The cost of the eight numerical repairs: each defective program, repaired, against its source mended by hand."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Check, Row, gpu_time, show
from fixed_inductor import FixedInductor

H, BF, E4M3, E5M2 = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
SHAPE = (8192, 4096)


def zero_amax_scale(mended: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / (torch.where(scale == 0, 1.0, scale) if mended else scale)).to(E4M3), scale


def fp16_square(mended: bool, x: Tensor) -> Tensor:
    wide = x.float() if mended else x
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def fp16_matmul(mended: bool, q: Tensor, k: Tensor) -> Tensor:
    return ((q / 8) @ k.mT if mended else q @ k.mT / 8).softmax(-1)


def vanishing_epsilon(mended: bool, x: Tensor) -> Tensor:
    return F.normalize(x.float() if mended else x, dim=-1).to(x.dtype)


def narrow_positions(mended: bool, x: Tensor) -> Tensor:
    dtype = torch.float32 if mended else x.dtype
    frequencies = 10000 ** -(torch.arange(x.size(1), device=x.device) / x.size(1))
    return x + torch.outer(torch.arange(x.size(0), device=x.device).to(dtype), frequencies.to(dtype)).cos().to(x.dtype)


def log_of_sigmoid(mended: bool, x: Tensor) -> Tensor:
    return F.logsigmoid(x) if mended else x.sigmoid().log()


def log_of_softmax(mended: bool, x: Tensor) -> Tensor:
    return x.log_softmax(-1) if mended else x.softmax(-1).log()


def zero_point_wrap(mended: bool, codes: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    return (codes.int() - zero.int() if mended else codes - zero).to(scale.dtype) * scale


def unsaturated_cast(mended: bool, x: Tensor, scale: Tensor) -> Tensor:
    return ((x / scale).clamp(-57344, 57344) if mended else x / scale).to(E5M2)


def mask_overflow(mended: bool, scores: Tensor, future: Tensor, padding: Tensor) -> Tensor:
    a, b = (torch.zeros_like(m, dtype=scores.dtype).masked_fill(m, torch.finfo(BF).min) for m in (future, padding))
    return (scores + (torch.minimum(a, b) if mended else a + b)).softmax(-1)


def _row(rule: str, work: str, program: Callable[..., object], *inputs: Tensor) -> Row:
    torch.compiler.reset()
    backend = FixedInductor(opt_in=["narrow-positions"])
    ours = gpu_time(partial(torch.compile(program, backend=backend, fullgraph=True), False, *inputs))
    stock = gpu_time(partial(torch.compile(program, fullgraph=True), True, *inputs))
    if [(finding.rule, finding.fixed) for finding in backend.findings] != [(rule, True)]:
        raise RuntimeError(f"expected one repair by {rule}, got {backend.findings}")
    check = Check("at most 1.05x the mended source's time", f"{ours / stock:.3f}x", ours / stock <= 1.05)
    return Row(f"{rule}, {work}", "us", ours, {"stock Inductor, source mended": stock}, checks=[check])


def run() -> list[Row]:
    torch.manual_seed(0)
    x, heads = torch.randn(SHAPE, device="cuda"), torch.randn(2, 32, 1024, 64, device="cuda", dtype=H)
    codes, column = (x * 40 + 128).clamp(0, 255).to(torch.uint8), x[:, :1].abs().contiguous()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            _row("zero-amax-scale", "row-wise FP8", zero_amax_scale, x.to(BF)),
            _row("fp16-overflow", "RMS norm", fp16_square, x.to(H)),
            _row("fp16-overflow", "attention scores", fp16_matmul, *heads),
            _row("vanishing-epsilon", "normalize", vanishing_epsilon, x.to(H)),
            _row("narrow-positions", "cosine table", narrow_positions, x.to(BF)),
            _row("log-of-exp", "sigmoid", log_of_sigmoid, x.to(BF)),
            _row("log-of-exp", "softmax", log_of_softmax, x.to(BF)),
            _row("zero-point-wrap", "dequantize", zero_point_wrap, codes, codes[:, :1].contiguous(), column.to(BF)),
            _row("unsaturated-cast", "static scale", unsaturated_cast, x.to(BF), column[0]),
            _row("mask-overflow", "two masks", mask_overflow, x.to(BF), x > 0, x[0] > 1),
        ]


if __name__ == "__main__":
    show(run())
