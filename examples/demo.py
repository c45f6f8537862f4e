"""For each rule, a small defective program under eager mode, stock Inductor and this backend. Needs no GPU.

`python examples/demo.py RULE ...` runs only the rules named.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, tensor

from fixed_inductor import DefectWarning, Finding, FixedInductor, verify
from fixed_inductor.lowering.quantized_tensor import quantize

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@dataclass
class WrongValue:
    """A program that computes something other than `right`."""

    program: Callable[..., Tensor]
    inputs: list[Any]
    right: Tensor

    def run(self) -> tuple[list[str], list[Finding]]:
        backend = FixedInductor(opt_in=["narrow-positions", "rounded-ranking"])
        variants = self.program, torch.compile(self.program), torch.compile(self.program, backend=backend)
        return [*(self._judge(variant(*self.inputs)) for variant in variants), numbers(self.right)], backend.findings

    def _judge(self, result: Tensor) -> str:
        is_right = torch.allclose(result.double(), self.right.double(), rtol=0.01, atol=0)
        return numbers(result) if is_right else f"{numbers(result):<32} wrong"


@dataclass
class WastedMemory:
    """A program whose values are right, and which needs no memory but that of its result."""

    program: Callable[..., Any]
    inputs: list[Any]

    def run(self) -> tuple[list[str], list[Finding]]:
        result, output = verify(self.program, *self.inputs), self.program(*self.inputs)
        size = sum(x.nbytes for x in (output if isinstance(output, tuple) else [output]))
        peaks = [row.raised or f"{row.peak_bytes:>10,} bytes at the peak" for row in result.rows]
        return [*peaks, f"{size:>10,} bytes in the result"], result.findings


def numbers(values: Tensor) -> str:
    return f"[{', '.join(f'{value:.4g}' for value in values.flatten().tolist()[:3])}]"


def embedding_recast() -> WrongValue:
    def embed(ids: Tensor, table: Tensor) -> Tensor:
        return F.embedding(ids, table).to(ids.dtype)

    table = tensor([[0.25, 0.5, 0.75]])
    return WrongValue(embed, [tensor([0]), table], table)


def premature_downcast() -> WrongValue:
    def centre(x: Tensor) -> Tensor:
        return x - x.sum(0) / len(x)

    x = tensor([[1, 1.0078125, 1], [1.0078125, 1, 1.0078125]], dtype=BF16).repeat(32, 1)
    return WrongValue(centre, [x], x.double() - x.double().mean(0))


def stacked_fp8_scale() -> WrongValue:
    def fuse(codes: list[Tensor], scales: list[Tensor]) -> Tensor:
        return torch.cat(codes).float() * torch.stack(scales).max()

    weights = tensor([[1.0], [4.0], [0.5]])
    scales = [weight.max() / 448 for weight in weights]
    codes = [(weight / scale).to(FP8) for weight, scale in zip(weights, scales, strict=True)]
    return WrongValue(fuse, [codes, scales], weights.flatten())


def quant_state_copy() -> WastedMemory:
    return WastedMemory(nf4_embedding(16384, 256), [tensor([7])])


def whole_table_dequant() -> WastedMemory:
    return WastedMemory(nf4_embedding(16384, 96), [tensor([7])])  # The width is no multiple of the block size.


def nf4_embedding(rows: int, width: int) -> torch.nn.Module:
    import bitsandbytes as bnb

    return bnb.nn.EmbeddingNF4(rows, width).to("cpu")


def unused_fp8_layout() -> WastedMemory:
    def rows_only(x: Tensor) -> Any:
        return quantize(x, "1x128", rowwise=True, columnwise=True).rowwise

    return WastedMemory(rows_only, [torch.randn(512, 512)])


def fp16_overflow() -> WrongValue:
    def standardize(x: Tensor) -> Tensor:
        return x / (x.pow(2).sum(0) / len(x) + 1e-5).sqrt()

    x = tensor([[300, -400, 500]], dtype=FP16).repeat(64, 1)
    return WrongValue(standardize, [x], standardize(x.double()))


def vanishing_epsilon() -> WrongValue:
    def rescale(x: Tensor) -> Tensor:
        return (x - x.min()) / (x.max() - x.min() + 1e-8)

    x = torch.full((3,), 2, dtype=FP16)
    return WrongValue(rescale, [x], rescale(x.double()))


def narrow_positions() -> WrongValue:
    def sines(timesteps: Tensor, frequencies: Tensor) -> Tensor:
        return (timesteps.to(frequencies.dtype)[:, None] @ frequencies[None]).sin()

    timesteps, frequencies = tensor([999]), tensor([1, 0.5, 0.25], dtype=BF16)
    return WrongValue(sines, [timesteps, frequencies], sines(timesteps, frequencies.double()))


def log_of_exp() -> WrongValue:
    def preference_loss(margin: Tensor) -> Tensor:
        return -torch.log(torch.sigmoid(margin))

    margin = tensor([-120.0, -3.0, 2.0])
    return WrongValue(preference_loss, [margin], preference_loss(margin.double()))


def mask_overflow() -> WrongValue:
    def attention(scores: Tensor, is_future: Tensor, is_padding: Tensor) -> Tensor:
        lowest, zeros = torch.finfo(scores.dtype).min, torch.zeros_like(scores)
        return (scores + zeros.masked_fill(is_future, lowest) + zeros.masked_fill(is_padding, lowest)).softmax(-1)

    masks = [torch.ones(2, dtype=torch.bool) for _ in range(2)]
    return WrongValue(attention, [torch.zeros(2, dtype=BF16), *masks], torch.zeros(2).softmax(-1))


def zero_amax_scale() -> WrongValue:
    def round_trip(x: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(FP8).float() * scale

    x = tensor([[0.0, 0.0], [1.0, 2.0]])
    return WrongValue(round_trip, [x], x)


def unsaturated_cast() -> WrongValue:
    def to_fp8(x: Tensor, static_scale: Tensor) -> Tensor:
        return (x / static_scale).to(torch.float8_e5m2)

    x, scale, top = tensor([1.0, 1e5, -1e5]), tensor(0.5), torch.finfo(torch.float8_e5m2).max
    return WrongValue(to_fp8, [x, scale], (x / scale).clamp(-top, top))


def zero_point_wrap() -> WrongValue:
    def dequantize(codes: Tensor, zero_point: Tensor, scale: Tensor) -> Tensor:
        return (codes - zero_point).float() * scale

    codes, zero_point, scale = tensor([3, 8, 12], dtype=torch.uint8), tensor([8], dtype=torch.uint8), tensor(0.5)
    return WrongValue(dequantize, [codes, zero_point, scale], dequantize(codes.double(), zero_point.double(), scale))


def masked_infinity() -> WrongValue:
    def divergence(gap: Tensor, is_live: Tensor) -> Tensor:
        return (gap.exp() - gap - 1) * is_live

    gap, is_live = tensor([1.0, 2.0, 100.0]), tensor([1.0, 1.0, 0.0])
    return WrongValue(divergence, [gap, is_live], divergence(gap.double(), is_live))


def narrow_accumulator() -> WrongValue:
    def segment_sums(x: Tensor, segments: Tensor) -> Tensor:
        return x.new_zeros(2).index_add(0, segments, x)

    x, segments = torch.ones(1024, dtype=BF16), torch.arange(1024) % 2
    return WrongValue(segment_sums, [x, segments], segment_sums(x.double(), segments))


def unshifted_softmax() -> WrongValue:
    def weights(scores: Tensor) -> Tensor:
        return scores.exp() / scores.exp().sum()

    scores = tensor([100.0, 99.0, 98.0])
    return WrongValue(weights, [scores], weights(scores.double()))


def narrow_integers() -> WrongValue:
    def pixels_within(spans: Tensor) -> Tensor:
        columns = torch.arange(4096, dtype=spans.dtype)
        return ((columns >= spans[:, :1]) & (columns <= spans[:, 1:])).sum(-1)

    spans = tensor([[1024, 1040], [3072, 3088]], dtype=BF16)
    return WrongValue(pixels_within, [spans], pixels_within(spans.double()))


def cancelled_squares() -> WrongValue:
    def variance(x: Tensor) -> Tensor:
        return x.square().mean(-1) - x.mean(-1).square()

    x = tensor([[10000.0, 10001.0, 10002.0, 10003.0]])
    return WrongValue(variance, [x], variance(x.double()))


def scale_mismatch() -> WrongValue:
    def round_trip(x: Tensor) -> Tensor:
        scale = x.abs().max().clamp(min=1e-6) / 448
        return (x / scale).to(FP8).float() * scale.log2().ceil().exp2()

    x = tensor([0.5, 1.0, 2.0])
    return WrongValue(round_trip, [x], x)


def rounded_ranking() -> WrongValue:
    def route(logits: Tensor) -> Tensor:
        return logits.softmax(-1).to(BF16).topk(2).indices

    logits = tensor([0.0, 4e-4, 1e-4, 2e-4, 5e-4, 3e-4])
    return WrongValue(route, [logits], logits.topk(2).indices)


CASES: dict[str, Callable[[], WrongValue | WastedMemory]] = {
    "embedding-recast": embedding_recast,
    "premature-downcast": premature_downcast,
    "stacked-fp8-scale": stacked_fp8_scale,
    "fp16-overflow": fp16_overflow,
    "vanishing-epsilon": vanishing_epsilon,
    "narrow-positions": narrow_positions,
    "log-of-exp": log_of_exp,
    "mask-overflow": mask_overflow,
    "zero-amax-scale": zero_amax_scale,
    "unsaturated-cast": unsaturated_cast,
    "zero-point-wrap": zero_point_wrap,
    "masked-infinity": masked_infinity,
    "narrow-accumulator": narrow_accumulator,
    "unshifted-softmax": unshifted_softmax,
    "narrow-integers": narrow_integers,
    "cancelled-squares": cancelled_squares,
    "scale-mismatch": scale_mismatch,
    "rounded-ranking": rounded_ranking,
    "quant-state-copy": quant_state_copy,
    "whole-table-dequant": whole_table_dequant,
    "unused-fp8-layout": unused_fp8_layout,
}


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"unknown rule {unknown[0]!r}; the rules are {', '.join(CASES)}")
    warnings.simplefilter("ignore", DefectWarning)  # Each heading below gives its finding.
    for name in names or CASES:
        torch.manual_seed(0)
        results, findings = CASES[name]().run()
        problem = next((f.message.splitlines()[0] for f in findings if f.rule == name), "The rule found nothing.")
        print(f"{name}: {problem}")
        for label, result in zip(("eager", "stock Inductor", "fixed-inductor", "right"), results, strict=True):
            print(f"  {label:<16}{result}")
        print(flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
