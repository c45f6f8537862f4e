"""Each numerical repair alone, against stock Inductor on the source mended by hand."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rows import MENDED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock, training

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


def masked_infinity(mended: bool, logps: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    gap = torch.where(mask, reference - logps, 0) if mended else reference - logps
    return ((gap.exp() - gap - 1) * mask).sum(-1)


def unshifted_softmax(mended: bool, x: Tensor) -> Tensor:
    return x.softmax(-1) if mended else (weights := x.exp()) / weights.sum(-1, keepdim=True)


def narrow_accumulator(mended: bool, x: Tensor, groups: Tensor) -> Tensor:
    terms = x.float() if mended else x
    return terms.new_zeros(64, x.size(1)).index_add(0, groups, terms).to(x.dtype)


def narrow_integers(mended: bool, boxes: Tensor) -> Tensor:
    columns = torch.arange(SHAPE[1], device=boxes.device, dtype=torch.float32 if mended else boxes.dtype)
    return (columns >= boxes[:, :1]) & (columns < boxes[:, 1:])


def cancelled_variance(mended: bool, x: Tensor) -> Tensor:
    return x.var(-1, correction=0) if mended else x.square().mean(-1) - x.mean(-1).square()


def cancelled_distance(mended: bool, a: Tensor, b: Tensor) -> Tensor:
    squares = a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T
    return (squares.clamp(min=1e-12) if mended else squares).sqrt()


def scale_mismatch(mended: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    rounded = scale.log2().ceil().exp2()
    return (x / (rounded if mended else scale)).to(E4M3), rounded


def rounded_ranking(mended: bool, logits: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(-1, dtype=torch.float32)
    weights, experts = (scores if mended else scores.to(logits.dtype)).topk(8)
    return weights.to(logits.dtype), experts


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


def _log_probabilities() -> list[Tensor]:
    logps, reference = -torch.rand(2, *SHAPE, device=DEVICE)
    return [logps.requires_grad_(), reference, torch.rand(SHAPE, device=DEVICE) < 0.8]


def _with_groups() -> list[Tensor]:
    return [*_matrix(BF), torch.randint(64, SHAPE[:1], device=DEVICE)]


def _boxes() -> list[Tensor]:
    return [(SHAPE[1] * torch.rand(SHAPE[0], 2, device=DEVICE)).sort().values.to(BF)]


def _points() -> list[Tensor]:
    return [torch.randn(count, 64, device=DEVICE, requires_grad=True) for count in SHAPE]


def _router_logits() -> list[Tensor]:
    return [torch.randn(65536, 128, device=DEVICE, dtype=BF)]


def alone(rule: str, work: str, program: Callable[..., object], make: Callable[[], list[Tensor]]) -> Comparison:
    inputs = make()
    ours, peer = repaired(rule, program, False, *inputs), stock(program, True, *inputs)
    if any(x.requires_grad for x in inputs):
        work, ours, peer = f"{work}, forward and backward", training(ours, inputs), training(peer, inputs)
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
    partial(alone, "masked-infinity", "KL penalty", masked_infinity, _log_probabilities),
    partial(alone, "unshifted-softmax", "rows", unshifted_softmax, partial(_matrix, BF)),
    partial(alone, "narrow-accumulator", "index_add", narrow_accumulator, _with_groups),
    partial(alone, "narrow-integers", "crop mask", narrow_integers, _boxes),
    partial(alone, "cancelled-squares", "variance", cancelled_variance, partial(_matrix, BF)),
    partial(alone, "cancelled-squares", "distances", cancelled_distance, _points),
    partial(alone, "scale-mismatch", "power-of-two scale", scale_mismatch, partial(_matrix, BF)),
    partial(alone, "rounded-ranking", "router", rounded_ranking, _router_logits),
]

if __name__ == "__main__":
    run(JOBS)
