"""The FP8 repairs against the code that they replace."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.rows import COPY, MENDED, SHIPPED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock
from benchmarks.timing import Work
from fixed_inductor.lowering.blockwise import quantize_blockwise

E4M3 = torch.float8_e4m3fn
LIMIT = torch.finfo(E4M3).max
HIDDEN = 4096
QKV_FEATURES = (4096, 1024, 1024)
QKV_DEVIATIONS = (0.02, 0.05, 0.008)
TOKENS = 16384


def fused_qkv(rows: int, split: bool) -> Comparison:
    def defective(x: Tensor, x_scale: Tensor, weights: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
        out = torch._scaled_mm(x, torch.cat(weights).T, x_scale, torch.stack(scales).max(), out_dtype=torch.bfloat16)
        return list(out.split(QKV_FEATURES, 1)) if split else [out]

    x, x_scale = _per_tensor(torch.randn(rows, HIDDEN, device=DEVICE))
    weights, scales = _qkv_weights(HIDDEN)
    inputs = x, x_scale, weights, scales
    ours = repaired("stacked-fp8-scale", defective, *inputs)
    exact = (x.double() * x_scale) @ torch.cat([w.double() * s for w, s in zip(weights, scales, strict=True)]).T
    assert (torch.cat(ours(), 1) - exact).norm() <= 0.002 * exact.norm()
    work = f"fused QKV product, {rows} rows, {'split again' if split else 'left whole'}"
    return Comparison(work, ours, {SHIPPED: stock(defective, *inputs)})


def stack_and_requantize(width: int) -> Comparison:
    def defective(weights: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
        return torch.cat(weights), torch.stack(scales).max()

    def mended(weights: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
        largest = torch.stack(scales).max()
        # No ratio is above 1, so there is no need of a clamp, which would only slow this peer down.
        parts = [(weight.float() * (scale / largest)).to(E4M3) for weight, scale in zip(weights, scales, strict=True)]
        return torch.cat(parts), largest

    weights, scales = _qkv_weights(width)
    ours = repaired("stacked-fp8-scale", defective, weights, scales)
    _assert_same_codes(ours()[0], mended(weights, scales)[0])
    traffic = 2 * sum(weight.nbytes for weight in weights) if width == HIDDEN else None
    work = f"stack and requantize FP8, (4096+1024+1024) x {width}"
    peers = {MENDED: stock(mended, weights, scales), COPY: torch.cat(weights).clone}
    return Comparison(work, ours, peers, traffic)


def columnwise(format: str, rows: int) -> Comparison:
    def defective(x: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_blockwise(x, format, E4M3, rowwise=True, columnwise=True)[2:]

    x = torch.randn(rows, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
    ours = repaired("unused-fp8-layout", defective, x)
    peers: dict[str, Work] = {SHIPPED: stock(defective, x), "stock Inductor, plain formula": stock(_plain, x, format)}
    if format == "1x128" and rows == TOKENS:
        from torchao.prototype.blockwise_fp8_training import kernels  # One job needs it, and it is slow to import.

        peers["torchao"] = partial(kernels.triton_fp8_blockwise_act_quant_transposed_lhs, x)
        _assert_same_codes(ours()[0], peers["torchao"]()[0])
    traffic = x.nbytes + sum(output.nbytes for output in ours()) if rows == TOKENS else None
    work = f"column-wise {format} from bf16, {rows} x {HIDDEN}"
    return Comparison(work, ours, peers, traffic, with_memory=rows == TOKENS)


def _plain(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The column-wise layout alone."""
    blocks = x.T.float().unflatten(1, (-1, 128 if format == "1x128" else 32))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-12) / LIMIT
    scales = scales if format == "1x128" else scales.log2().ceil().exp2()
    return (blocks / scales).to(E4M3).flatten(1).contiguous(), scales.squeeze(2)


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax() / LIMIT
    return (x / scale).to(E4M3), scale


def _qkv_weights(width: int) -> tuple[list[Tensor], list[Tensor]]:
    parts = [
        _per_tensor(deviation * torch.randn(features, width, device=DEVICE))
        for features, deviation in zip(QKV_FEATURES, QKV_DEVIATIONS, strict=True)
    ]
    return [codes for codes, _ in parts], [scale for _, scale in parts]


def _assert_same_codes(ours: Tensor, theirs: Tensor) -> None:
    torch.testing.assert_close(ours.view(torch.uint8), theirs.view(torch.uint8))


JOBS = [
    *(partial(fused_qkv, rows, split) for rows in (16, 4096) for split in (True, False)),
    *(partial(stack_and_requantize, width) for width in (HIDDEN, 64)),
    *(partial(columnwise, format, rows) for format in ("1x128", "mxfp8") for rows in (TOKENS, 128)),
]

if __name__ == "__main__":
    run(JOBS)
