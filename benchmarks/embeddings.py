"""The LoRA and 4-bit embedding repairs, through torch.compile, against stock Inductor."""

import warnings
from collections.abc import Callable
from functools import partial

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import Check, Row, copy_time, gpu_time, peak_memory, show, wall_times
from fixed_inductor import fixed_inductor

IDS = 8192
WIDTH = 4096
SHIPPED = "stock Inductor, as shipped"
MENDED = "stock Inductor, source mended"
SHALLOW = "stock Inductor, shallow copy"
OTHER_ADAPTERS = [
    *(("bf16", torch.bfloat16, rank) for rank in (8, 64, 128, 256)),
    *(("fp32", torch.float32, rank) for rank in (16, 64)),
]

Lookup = Callable[[Tensor], Tensor]


class LoraEmbedding(nn.Module):
    """A frozen table with a trainable adapter. `forward` has the defect and `mended` does not."""

    def __init__(self, rows: int, rank: int, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        randn = partial(torch.randn, device="cuda", dtype=dtype)
        self.base = nn.Embedding.from_pretrained(randn(rows, WIDTH))
        self.a = nn.Parameter(0.1 * randn(rank, rows))
        self.b = nn.Parameter(0.1 * randn(WIDTH, rank))

    def forward(self, ids: Tensor) -> Tensor:
        previous_dtype = ids.dtype
        out = self.base(ids)
        out += (F.embedding(ids, self.a.T) @ self.b.T) * 2.0
        return out.to(previous_dtype)

    def mended(self, ids: Tensor) -> Tensor:
        out = self.base(ids)
        out += (F.embedding(ids, self.a.T) @ self.b.T) * 2.0
        return out


def shallow_copy_lookup(weight: bnb.nn.Params4bit, ids: Tensor) -> Tensor:
    """bitsandbytes' lookup with its source mended: the new state shares the old one's tensors."""
    state = weight.quant_state
    rows = state.shape[0]
    packed = F.embedding(ids, weight.data.view(rows, -1))
    absmax = F.embedding(ids, state.absmax.view(rows, -1)).flatten()
    shape = torch.Size((*ids.shape, WIDTH))
    state = bnb.functional.QuantState(absmax, shape, state.code, state.blocksize, state.quant_type, state.dtype)
    return bnb.functional.dequantize_4bit(packed.view(-1, 1), state)


def speedup(at_least: float, ours: float, peer: float, name: str) -> Check:
    return Check(f"at least {at_least:g}x {name}", f"{peer / ours:.2f}x", peer / ours >= at_least)


def lora_rows() -> list[Row]:
    rows, rank = 128256, 16
    module, ids = LoraEmbedding(rows, rank), torch.randint(rows, (IDS,), device="cuda")
    ours, shipped = torch.compile(module, backend=fixed_inductor), torch.compile(module)
    mended = torch.compile(module.mended)
    with torch.no_grad():
        out = ours(ids)
        torch.testing.assert_close(out, mended(ids), rtol=2e-2, atol=2e-2)
        forward = gpu_time(partial(ours, ids))
        peers = {SHIPPED: gpu_time(partial(shipped, ids)), MENDED: gpu_time(partial(mended, ids))}

    def step(lookup: Lookup) -> object:
        return torch.autograd.grad(lookup(ids), (module.a, module.b), out)

    training, peer = gpu_time(partial(step, ours)), gpu_time(partial(step, mended))
    work, floor = f"LoRA lookup, bf16, {rows} x {WIDTH}, rank {rank}, {IDS} ids", copy_time(2 * out.nbytes)
    return [
        Row(work, "us", forward, peers, floor, [speedup(1.8, forward, peers[MENDED], MENDED)]),
        Row(
            f"{work}, forward and backward", "us", training, {MENDED: peer}, None, [speedup(1, training, peer, MENDED)]
        ),
    ]


def other_adapter(name: str, dtype: torch.dtype, rank: int) -> Row:
    """An adapter that has no target, to show where the one kernel stops paying."""
    torch.compiler.reset()
    rows = 32000
    module, ids = LoraEmbedding(rows, rank, dtype), torch.randint(rows, (IDS,), device="cuda")
    ours, mended = torch.compile(module, backend=fixed_inductor), torch.compile(module.mended)
    with torch.no_grad():
        out = ours(ids)
        torch.testing.assert_close(out, mended(ids), rtol=2e-2, atol=2e-2)
        time, peer = gpu_time(partial(ours, ids)), gpu_time(partial(mended, ids))
    work = f"LoRA lookup, {name}, {rows} x {WIDTH}, rank {rank}, {IDS} ids"
    return Row(work, "us", time, {MENDED: peer})


def nf4_rows() -> list[Row]:
    rows = 65536
    module = bnb.nn.EmbeddingNF4(rows, WIDTH, dtype=torch.float16, device="cuda").to("cuda")
    ours = torch.compile(module, backend=fixed_inductor, dynamic=False)
    peers: dict[str, Lookup] = {
        SHIPPED: torch.compile(module, dynamic=False),
        SHALLOW: torch.compile(lambda ids: shallow_copy_lookup(module.weight, ids), dynamic=False, fullgraph=True),
    }
    many, one = (torch.randint(rows, (count,), device="cuda") for count in (IDS, 1))
    for ids in many, one:
        torch.testing.assert_close(ours(ids), module(ids), rtol=0, atol=0)

    def measure(how: Callable[[Callable[[], Tensor]], float], ids: Tensor) -> tuple[float, dict[str, float]]:
        return how(partial(ours, ids)), {name: how(partial(peer, ids)) for name, peer in peers.items()}

    busy, peers_busy = measure(gpu_time, many)
    wall, *walls = wall_times([partial(lookup, one) for lookup in (ours, *peers.values())])
    peers_wall = dict(zip(peers, walls, strict=True))
    peak, peers_peak = measure(lambda fn: peak_memory(fn) / 1024, one)

    bytes_moved = IDS * WIDTH * (0.5 + 4 / module.weight.blocksize + 2)  # codes, scales and output
    floor, output = copy_time(bytes_moved), ours(one).nbytes / 1024
    bandwidth = Check("at least 85% of copy bandwidth", f"{floor / busy:.0%}", floor / busy >= 0.85)
    memory = Check("within 64 KiB of the output", f"{peak - output:g} KiB over", peak - output <= 64)
    work = f"NF4 lookup, fp16, {rows} x {WIDTH}"
    return [
        Row(
            f"{work}, {IDS} ids",
            "us",
            busy,
            peers_busy,
            floor,
            [speedup(2.1, busy, peers_busy[SHALLOW], SHALLOW), bandwidth],
        ),
        Row(f"{work}, 1 id, wall time", "us", wall, peers_wall, None, [speedup(3, wall, peers_wall[SHIPPED], SHIPPED)]),
        Row(f"{work}, 1 id, peak memory", "KiB", peak, peers_peak, output, [memory]),
    ]


def run() -> list[Row]:
    torch.manual_seed(0)
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the defects here are deliberate
        return [*lora_rows(), *(other_adapter(*adapter) for adapter in OTHER_ADAPTERS), *nf4_rows()]


if __name__ == "__main__":
    show(run())
