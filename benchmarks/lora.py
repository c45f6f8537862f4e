"""The LoRA lookup at each size, against stock Inductor on the mended source."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rows import MENDED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock

WIDTH = 4096
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def mended(ids: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    out = F.embedding(ids, weight)
    out += (F.embedding(ids, a.T) @ b.T) * 2.0
    return out


def defective(ids: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mended(ids, weight, a, b).to(ids.dtype)


@cache
def tables(rows: int, rank: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The adapter is stored as PEFT stores it."""
    a, b = (0.1 * torch.randn(shape, device=DEVICE, dtype=dtype) for shape in ((rank, rows), (WIDTH, rank)))
    return _weight(rows, dtype), a, b


@cache
def _weight(rows: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, WIDTH, device=DEVICE, dtype=dtype)


def cell(dtype: str, rank: int, count: int) -> Comparison:
    inputs = torch.randint(32000, (count,), device=DEVICE), *tables(32000, rank, DTYPES[dtype])
    ours, peer = repaired("embedding-recast", defective, *inputs), stock(mended, *inputs)
    torch.testing.assert_close(ours(), peer(), rtol=2e-2, atol=2e-2)
    return Comparison(f"LoRA grid, {dtype}, rank {rank}, {count} id{'s' * (count > 1)}", ours, {MENDED: peer})


JOBS = [
    partial(cell, dtype, rank, count)
    for dtype in DTYPES
    for rank in (8, 16, 64, 256, 512)
    for count in (1, 16, 256, 2048, 8192)
]

if __name__ == "__main__":
    run(JOBS)
