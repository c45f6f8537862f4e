"""Each numerical repair alone, against stock Inductor on the source mended by hand."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rows import MENDED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock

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


def _matrix(dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(SHAPE, device=DEVICE, dtype=dtype)]


def _heads() -> list[Tensor]:
    return list(torch.randn(2, 32, 1024, 64, device=DEVICE, dtype=H))


def _codes() -> list[Tensor]:
    codes = torch.randint(256, SHAPE, device=DEVICE, dtype=torch.uint8)
    return [codes, codes[:, :1].contiguous(), torch.rand(SHAPE[0], 1, device=DEVICE, dtype=BF)]


def _with_scale() -> list[Tensor]:
    return [*_matrix(BF), torch.rand(1, device=DEVICE)]


def _with_masks() -> list[Tensor]:
    return [*_matrix(BF), torch.rand(SHAPE, device=DEVICE) < 0.5, torch.rand(SHAPE[1], device=DEVICE) < 0.16]


def alone(rule: str, work: str, program: Callable[..., object], make: Callable[[], list[Tensor]]) -> Comparison:
    inputs = make()
    ours, peer = repaired(rule, program, False, *inputs), stock(program, True, *inputs)
    return Comparison(f"alone, {rule}, {work}", ours, {MENDED: peer})


JOBS = [
    partial(alone, "zero-amax-scale", "row-wise FP8", zero_amax_scale, partial(_matrix, BF)),
    partial(alone, "fp16-overflow", "RMS norm", fp16_square, partial(_matrix, H)),
    partial(alone, "fp16-overflow", "attention scores", fp16_matmul, _heads),
    partial(alone, "vanishing-epsilon", "normalize", vanishing_epsilon, partial(_matrix, H)),
    partial(alone, "narrow-positions", "cosine table", narrow_positions, partial(_matrix, BF)),
    partial(alone, "log-of-exp", "sigmoid", log_of_sigmoid, partial(_matrix, BF)),
    partial(alone, "log-of-exp", "softmax", log_of_softmax, partial(_matrix, BF)),
    partial(alone, "zero-point-wrap", "dequantize", zero_point_wrap, _codes),
    partial(alone, "unsaturated-cast", "static scale", unsaturated_cast, _with_scale),
    partial(alone, "mask-overflow", "two masks", mask_overflow, _with_masks),
]

if __name__ == "__main__":
    run(JOBS)
