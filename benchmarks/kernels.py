"""Libraries' defective Triton kernels under this backend, against stock Inductor on a copy that is mended by hand."""

import importlib
import inspect
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from benchmarks.rows import MENDED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock, training

FP16, BF16 = torch.float16, torch.bfloat16


def shipped_and_mended(name: str, edits: dict[str, str]) -> tuple[ModuleType, ModuleType]:
    """A library's module, and a copy with each text replaced. Triton reads a kernel's source from its file."""
    shipped = importlib.import_module(name)
    source = inspect.getsource(shipped)
    for old, new in edits.items():
        if old not in source:
            raise RuntimeError(f"{name} does not hold {old!r}")
        source = source.replace(old, new)
    path = Path(tempfile.mkdtemp()) / f"mended_{name.rpartition('.')[2]}.py"
    path.write_text(source)
    sys.path.append(str(path.parent))
    return shipped, importlib.import_module(path.stem)


def _compare(
    rule: str, work: str, program: Callable[..., Tensor], modules: tuple[ModuleType, ModuleType], *inputs: Any
) -> Comparison:
    shipped, mended = modules
    ours, peer = repaired(rule, partial(program, shipped), *inputs), stock(partial(program, mended), *inputs)
    if any(x.requires_grad for x in inputs):
        ours, peer = training(ours, inputs), training(peer, inputs)
    torch.testing.assert_close(ours(), peer(), rtol=2**-6, atol=2**-6, check_dtype=False)
    return Comparison(f"kernel, {rule}, {work}", ours, {MENDED: peer})


def group_norm() -> Comparison:
    def program(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return library.LigerGroupNormFunction.apply(x, weight, bias, 128, 32, 1e-6)

    load = "X = tl.load(X_ptr + hidden_size_offsets, mask=mask, other=0.0)"
    modules = shipped_and_mended("liger_kernel.ops.group_norm", {load: f"{load}.to(tl.float32)"})
    x = torch.randn(128, 128, 32, 32, device=DEVICE, dtype=BF16) + 16
    work = "Liger group_norm, bf16, 128 x 128 x 32 x 32"
    return _compare("narrow-accumulator", work, program, modules, x, x.new_ones(128), x.new_zeros(128))


def poly_norm() -> Comparison:
    def program(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return library.LigerPolyNormFunction.apply(x, weight, bias, 1e-6)

    load = "X_row = tl.load(X_ptr + col_offsets, mask=mask, other=0.0)\n"
    modules = shipped_and_mended("liger_kernel.ops.poly_norm", {load: f"{load.strip()}.to(tl.float32)\n"})
    x = torch.randn(4096, 8192, device=DEVICE, dtype=FP16)
    work = "Liger poly_norm, fp16, 4096 x 8192"
    return _compare("fp16-overflow", work, program, modules, x, x.new_ones(3), x.new_zeros(()))


def attn_res() -> Comparison:
    def program(library: Any, blocks: Tensor, query: Tensor, gain: Tensor) -> Tensor:
        return library.LigerAttnResFunction.apply(blocks, query, gain, 1e-6)

    modules = shipped_and_mended("liger_kernel.ops.attn_res", {"i * n_tokens * D": "i * n_tokens.to(tl.int64) * D"})
    # An offset that wraps goes 2^31 elements back, and so stays in this buffer.
    blocks = torch.zeros(17, 65536, 4096, device=DEVICE, dtype=BF16)[8:].normal_()
    query = torch.randn(4096, device=DEVICE, dtype=BF16) / 64
    work = "Liger attn_res, bf16, 9 x 65536 x 4096"
    return _compare("offset-overflow", work, program, modules, blocks, query, torch.ones_like(query))


def embedding() -> Comparison:
    def program(library: Any, table: Tensor, ids: Tensor) -> Tensor:
        return library.LigerEmbeddingFunction.apply(table, ids)

    edits = {
        "zeros_like(embedding_table)": "zeros_like(embedding_table, dtype=torch.float32)",
        "return grad_weight, None": "return grad_weight.to(embedding_table.dtype), None",
    }
    modules = shipped_and_mended("liger_kernel.ops.experimental.embedding", edits)
    table = torch.randn(32000, 1024, device=DEVICE, dtype=BF16, requires_grad=True)
    work = "Liger embedding, bf16, 32000 x 1024, 8192 ids, forward and backward"
    return _compare("narrow-accumulator", work, program, modules, table, torch.randint(32000, (8192,), device=DEVICE))


def activation_quantizer() -> Comparison:
    def program(library: Any, x: Tensor) -> Tensor:
        return library.fp8_blockwise_act_quant(x)[0].view(torch.uint8)

    modules = shipped_and_mended(
        "torchao.kernel.blockwise_quantization", {"y = x / s\n": "y = x / tl.where(s == 0, 1.0, s)\n"}
    )
    x = torch.randn(8192, 4096, device=DEVICE, dtype=BF16).tril()
    for module in modules:
        module.fp8_blockwise_act_quant(x)  # The first call defines the kernels.
    return _compare("zero-amax-scale", "torchao fp8_blockwise_act_quant, bf16, 8192 x 4096", program, modules, x)


JOBS = [attn_res, group_norm, poly_norm, embedding, activation_quantizer]

if __name__ == "__main__":
    run(JOBS)
