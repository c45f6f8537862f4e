"""Each numerical rule inside a block's forward and backward pass, against stock Inductor on the same source."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rows import SHIPPED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock, training

BATCH, LENGTH, WIDTH, HEADS = 8, 1024, 1024, 16
FP16, BF16, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn


class Block(nn.Module):
    """The weights of a transformer's layer. Each method is a part of one, with a defect."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.qkv, self.gain = nn.Linear(WIDTH, 3 * WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.codes = nn.Buffer(torch.randint(256, (4 * WIDTH, WIDTH), dtype=torch.uint8))
        self.zeros = nn.Buffer(torch.randint(100, 156, (4 * WIDTH, 1), dtype=torch.uint8))
        self.steps = nn.Buffer(torch.full((4 * WIDTH, 1), 2e-4))
        self.labels = nn.Buffer(torch.randint(4 * WIDTH, (BATCH, LENGTH, 1)))
        self.is_padding = nn.Buffer(torch.rand(BATCH, 1, 1, LENGTH) < 0.1)
        self.is_foreign = nn.Buffer(torch.rand(BATCH, 1, 1, LENGTH) < 0.3)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()

    def layer_norm(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return x + self.mlp(self.gain * centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt())

    def rms_norm(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.gain * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()))

    def cosine_classifier(self, x: Tensor) -> Tensor:
        return (16 * F.linear(F.normalize(x, dim=-1), F.normalize(self.up.weight))).log_softmax(-1)

    def language_head(self, x: Tensor) -> Tensor:
        return -self.up(x).softmax(-1).log().gather(-1, self.labels).mean()

    def reward_head(self, x: Tensor) -> Tensor:
        chosen, rejected = (self.mlp(x) @ self.gain).chunk(2)
        return -(chosen - rejected).sigmoid().log().mean()

    def dynamic_quantization(self, x: Tensor) -> Tensor:
        scale = x.detach().abs().amax(-1, keepdim=True) / 127
        return self.mlp(x + ((x / scale).round() * scale - x).detach())

    def static_quantization(self, x: Tensor) -> Tensor:
        return self.mlp((x / self.steps[0]).to(E4M3).to(x.dtype) * self.steps[0])

    def quantized_weights(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(F.linear(x, (self.codes - self.zeros).to(x.dtype) * self.steps)))

    def rotary_attention(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        frequencies = 10000 ** -torch.linspace(0, 1, q.size(-1) // 2, device=x.device)
        angles = torch.outer(torch.arange(LENGTH, device=x.device).to(x.dtype), frequencies.to(x.dtype)).repeat(1, 2)
        q, k = (y * angles.cos() + y.roll(y.size(-1) // 2, -1) * angles.sin() for y in (q, k))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def masked_attention(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        padding, foreign = (
            hides.to(x.dtype) * torch.finfo(x.dtype).min for hides in (self.is_padding, self.is_foreign)
        )
        return (q @ k.transpose(-2, -1) / 8.0 + (padding + foreign)).softmax(-1) @ v

    def kl_penalty(self, x: Tensor) -> Tensor:
        gap = -8 - self.up(x).float().log_softmax(-1).gather(-1, self.labels).squeeze(-1)
        return ((gap.exp() - gap - 1) * ~self.is_padding.view(BATCH, LENGTH)).mean()

    def attention_pooling(self, x: Tensor) -> Tensor:
        hidden = self.mlp(x)
        weights = (hidden @ self.gain).exp() * ~self.is_padding.view(BATCH, LENGTH)
        return (hidden * (weights / (weights.sum(-1, keepdim=True) + 1e-8))[..., None]).sum(1)

    def segment_pooling(self, x: Tensor) -> Tensor:
        return x.new_zeros(64, WIDTH).index_add(0, self.labels.flatten() % 64, self.mlp(x).flatten(0, 1))

    def span_mask(self, x: Tensor) -> Tensor:
        ends = x[:, :1, 0].detach().sigmoid() * LENGTH
        return self.mlp(x) * (torch.arange(LENGTH, device=x.device, dtype=x.dtype) < ends)[..., None]

    def one_pass_norm(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return x + self.mlp(self.gain * (x - mean) * (variance + 1e-5).rsqrt())

    def power_of_two_scales(self, x: Tensor) -> Tensor:
        scale = x.detach().float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        rounded = (x.detach() / scale).to(E4M3).float() * scale.log2().ceil().exp2()
        return self.mlp(x + (rounded.to(x.dtype) - x).detach())

    def router(self, x: Tensor) -> Tensor:
        weights, experts = F.linear(x, self.qkv.weight[:64]).softmax(-1, dtype=torch.float32).to(x.dtype).topk(2)
        return self.mlp(x) * (weights * self.gain.detach()[experts]).sum(-1, keepdim=True)


def step(rule: str, part: Callable[[Block, Tensor], Tensor], dtype: torch.dtype = BF16) -> Comparison:
    with torch.device(DEVICE):
        block, x = Block().to(dtype), torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype, requires_grad=True)
    works = [repaired(rule, part, block, x), stock(part, block, x)]
    ours, peer = (training(work, [x, *block.parameters()]) for work in works)
    return Comparison(f"training, {rule}, {part.__name__.replace('_', ' ')}", ours, {SHIPPED: peer}, with_memory=True)


JOBS = [
    partial(step, "premature-downcast", Block.layer_norm),
    partial(step, "fp16-overflow", Block.rms_norm, FP16),
    partial(step, "vanishing-epsilon", Block.cosine_classifier, FP16),
    partial(step, "log-of-exp", Block.language_head),
    partial(step, "log-of-exp", Block.reward_head),
    partial(step, "zero-amax-scale", Block.dynamic_quantization),
    partial(step, "unsaturated-cast", Block.static_quantization),
    partial(step, "zero-point-wrap", Block.quantized_weights),
    partial(step, "narrow-positions", Block.rotary_attention),
    partial(step, "mask-overflow", Block.masked_attention),
    partial(step, "masked-infinity", Block.kl_penalty),
    partial(step, "unshifted-softmax", Block.attention_pooling),
    partial(step, "narrow-accumulator", Block.segment_pooling),
    partial(step, "narrow-integers", Block.span_mask),
    partial(step, "cancelled-squares", Block.one_pass_norm),
    partial(step, "scale-mismatch", Block.power_of_two_scales),
    partial(step, "rounded-ranking", Block.router),
]

if __name__ == "__main__":
    run(JOBS)
