"""The FP8 repairs against the code that they replace: python -m benchmarks.fp8"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchao.prototype.blockwise_fp8_training import kernels as torchao_kernels  # type: ignore[import-untyped]

from benchmarks.timing import Check, Row, copy_time, gpu_time, peak_memory, show
from fixed_inductor import fixed_inductor
from fixed_inductor.lowering.blockwise import quantize_blockwise

E4M3 = torch.float8_e4m3fn
LIMIT = torch.finfo(E4M3).max
HIDDEN = 4096
QKV_FEATURES = (4096, 1024, 1024)
QKV_DEVIATIONS = (0.02, 0.05, 0.008)
TOKENS = 16384
MIB = 1 << 20


def run() -> list[Row]:
    torch.manual_seed(0)
    products = [_fused_qkv(rows, split) for rows in (16, 4096) for split in (True, False)]
    return [*products, _stack_and_requantize(), *_columnwise_quantize()]


def _fused_qkv(rows: int, split: bool) -> Row:
    def defective(x: Tensor, x_scale: Tensor, weights: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
        out = torch._scaled_mm(x, torch.cat(weights).T, x_scale, torch.stack(scales).max(), out_dtype=torch.bfloat16)
        return list(out.split(QKV_FEATURES, 1)) if split else [out]

    torch.compiler.reset()  # Every row compiles the same code object, and Dynamo limits how often.
    x, x_scale = _per_tensor(torch.randn(rows, HIDDEN, device="cuda"))
    weights, scales = _qkv_weights()
    exact = (x.double() * x_scale) @ _dequantize(weights, scales).T
    ours, stock = (
        _compile(defective, backend, x, x_scale, weights, scales) for backend in (fixed_inductor, "inductor")
    )
    error, stock_error = (_error(torch.cat(work(), 1), exact) for work in (ours, stock))
    time, stock_time = gpu_time(ours), gpu_time(stock)
    return Row(
        f"fused QKV product, {rows} rows, {'split again' if split else 'left whole'}",
        "us",
        time,
        {"stock Inductor (wrong)": stock_time},
        checks=[
            Check("error at most 0.002", f"{error:.4f}, from {stock_error:.2f}", error <= 0.002),
            _ratio("at most {}x the time of the defective code", time / stock_time, operator.le, 1 if split else 1.05),
        ],
    )


def _stack_and_requantize() -> Row:
    def defective(weights: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
        return torch.cat(weights), torch.stack(scales).max()

    def mended(weights: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
        largest = torch.stack(scales).max()
        # No ratio is above 1, so there is no need of a clamp, which would only slow this peer down.
        parts = [(weight.float() * (scale / largest)).to(E4M3) for weight, scale in zip(weights, scales, strict=True)]
        return torch.cat(parts), largest

    weights, scales = _qkv_weights()
    ours, stock = _compile(defective, fixed_inductor, weights, scales), _compile(mended, "inductor", weights, scales)
    time, stock_time = gpu_time(ours), gpu_time(stock)
    return Row(
        "stack and requantize FP8, (4096+1024+1024) x 4096",
        "us",
        time,
        {
            "stock Inductor, source mended": stock_time,
            "eager, source mended": gpu_time(lambda: mended(weights, scales)),
        },
        floor=copy_time(2 * sum(weight.nbytes for weight in weights)),
        checks=[
            _same_bits("the mended source in eager mode", ours()[0], mended(weights, scales)[0]),
            _ratio("at least {}x as fast as stock Inductor on the mended source", stock_time / time, operator.ge, 1.7),
        ],
    )


def _columnwise_quantize() -> list[Row]:
    def defective(x: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_blockwise(x, "1x128", E4M3, rowwise=True, columnwise=True)[2:]

    def both_in_aten(x: Tensor) -> tuple[Tensor, ...]:
        return *_rowwise_in_aten(x), *_rowwise_in_aten(x.T.contiguous())

    x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    ours = _compile(defective, fixed_inductor, x)
    both, torchao = "stock Inductor, both layouts", "torchao, column-wise only"
    peers: dict[str, Callable[[], Any]] = {
        both: _compile(both_in_aten, "inductor", x),
        "our quantizer without the rule": _compile(defective, "inductor", x),
        torchao: lambda: torchao_kernels.triton_fp8_blockwise_act_quant_transposed_lhs(x),
    }
    time, times = gpu_time(ours), {name: gpu_time(work) for name, work in peers.items()}
    size, sizes = peak_memory(ours) / MIB, {name: peak_memory(work) / MIB for name, work in peers.items()}
    result_bytes = sum(output.nbytes for output in ours())
    time_checks = [
        _same_bits("torchao's kernel", ours()[0], peers[torchao]()[0]),
        _ratio("at most {}x the time of torchao's kernel", time / times[torchao], operator.le, 1),
        _ratio("at least {}x as fast as stock Inductor making both layouts", times[both] / time, operator.ge, 2.6),
    ]
    size_check = _ratio("at most {}x the memory of making both layouts", size / sizes[both], operator.le, 0.5)
    work = f"column-wise 128-block FP8 from bf16, {TOKENS} x {HIDDEN}"
    return [
        Row(work, "us", time, times, copy_time(x.nbytes + result_bytes), time_checks),
        Row(f"{work}, peak memory", "MiB", size, sizes, result_bytes / MIB, [size_check]),
    ]


def _rowwise_in_aten(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-12) / LIMIT
    return (blocks / scales).to(E4M3).flatten(1), scales.squeeze(2)


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax() / LIMIT
    return (x / scale).to(E4M3), scale


def _qkv_weights() -> tuple[list[Tensor], list[Tensor]]:
    parts = [
        _per_tensor(deviation * torch.randn(features, HIDDEN, device="cuda"))
        for features, deviation in zip(QKV_FEATURES, QKV_DEVIATIONS, strict=True)
    ]
    return [codes for codes, _ in parts], [scale for _, scale in parts]


def _dequantize(weights: list[Tensor], scales: list[Tensor]) -> Tensor:
    return torch.cat([weight.double() * scale for weight, scale in zip(weights, scales, strict=True)])


def _compile(fn: Callable[..., Any], backend: Callable[..., Any] | str, *args: object) -> Callable[[], Any]:
    """`fn` on `args`, compiled for just these shapes."""
    return partial(torch.compile(fn, backend=backend, fullgraph=True, dynamic=False), *args)


def _error(actual: Tensor, exact: Tensor) -> float:
    return ((actual - exact).norm() / exact.norm()).item()


def _ratio(target: str, ratio: float, compare: Callable[[float, float], bool], bound: float) -> Check:
    return Check(target.format(bound), f"{ratio:.3f}x", compare(ratio, bound))


def _same_bits(peer: str, ours: Tensor, theirs: Tensor) -> Check:
    differing = int((ours.view(torch.uint8) != theirs.view(torch.uint8)).sum())
    return Check(f"the same codes as {peer}", f"{differing} differ", differing == 0)


if __name__ == "__main__":
    show(run())
