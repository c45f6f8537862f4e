"""The LoRA and 4-bit embedding repairs, through torch.compile, against stock Inductor."""

from functools import partial

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.lora import WIDTH, defective, mended, tables
from benchmarks.rows import COPY, MENDED, SHIPPED
from benchmarks.runner import DEVICE, Comparison, repaired, run, stock, training

IDS, ROWS, RANK = 8192, 128256, 16
LORA = f"LoRA lookup, {ROWS} x {WIDTH}, rank {RANK}, {IDS} ids"


def lora(trains: bool) -> Comparison:
    ids, (weight, *adapter) = torch.randint(ROWS, (IDS,), device=DEVICE), tables(ROWS, RANK, torch.bfloat16)
    inputs = ids, weight, *(x.detach().requires_grad_(trains) for x in adapter)
    ours, peer = repaired("embedding-recast", defective, *inputs), stock(mended, *inputs)
    torch.testing.assert_close(ours(), peer(), rtol=2e-2, atol=2e-2)
    if trains:
        return Comparison(
            f"{LORA}, bf16, forward and backward", training(ours, inputs), {MENDED: training(peer, inputs)}
        )
    peers = {MENDED: peer, SHIPPED: stock(defective, *inputs), COPY: ours().clone}
    return Comparison(f"{LORA}, bf16", ours, peers, _traffic(*inputs))


def lora_under_autocast() -> Comparison:
    inputs = torch.randint(ROWS, (IDS,), device=DEVICE), *tables(ROWS, RANK, torch.float32)
    autocast = torch.autocast(DEVICE, torch.bfloat16)
    with autocast:
        ours, peer = autocast(repaired("embedding-recast", defective, *inputs)), autocast(stock(mended, *inputs))
    torch.testing.assert_close(ours(), peer(), rtol=2e-2, atol=2e-2)
    return Comparison(f"{LORA}, fp32 under autocast", ours, {MENDED: peer}, _traffic(*inputs))


def _traffic(ids: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> int:
    """A row that is looked up twice need be read only once."""
    return (ids.unique().numel() * (WIDTH + RANK) + ids.numel() * WIDTH) * weight.itemsize + b.nbytes + ids.nbytes


def shallow_copy_lookup(weight: bnb.nn.Params4bit, ids: Tensor) -> Tensor:
    """bitsandbytes' lookup with its source mended: the new state shares the old one's tensors."""
    state = weight.quant_state
    rows = state.shape[0]
    packed = F.embedding(ids, weight.data.view(rows, -1))
    absmax = F.embedding(ids, state.absmax.view(rows, -1)).flatten()
    shape = torch.Size((*ids.shape, WIDTH))
    state = bnb.functional.QuantState(absmax, shape, state.code, state.blocksize, state.quant_type, state.dtype)
    return bnb.functional.dequantize_4bit(packed.view(-1, 1), state)


def nf4(count: int) -> Comparison:
    rows = 65536
    module = bnb.nn.EmbeddingNF4(rows, WIDTH, dtype=torch.float16, device=DEVICE).to(DEVICE)
    ids = torch.randint(rows, (count,), device=DEVICE)
    ours = repaired("quant-state-copy", module, ids)
    torch.testing.assert_close(ours(), module(ids), rtol=0, atol=0)
    peers = {
        MENDED: stock(lambda ids: shallow_copy_lookup(module.weight, ids), ids),
        SHIPPED: stock(module, ids),
    }
    traffic = WIDTH * (ids.unique().numel() * (0.5 + 4 / module.weight.blocksize) + 2 * count)  # Codes, scales, output.
    work, is_one = f"NF4 lookup, fp16, {rows} x {WIDTH}, {count} id{'s' * (count > 1)}", count == 1
    return Comparison(work, ours, peers, traffic if count == IDS else None, with_memory=is_one, with_wall_time=is_one)


JOBS = [partial(lora, False), partial(lora, True), lora_under_autocast, *(partial(nf4, n) for n in (IDS, 256, 1))]

if __name__ == "__main__":
    run(JOBS)
