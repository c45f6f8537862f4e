"""What the backend adds to compilation, on healthy code. This one runs without a GPU too."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from benchmarks.rows import SHIPPED, Row, show

LAYERS, WIDTH, HEADS = 12, 256, 4
REPEATS = 3
NODES = (5_000, 50_000)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def first_step(backend: str) -> float:
    """Seconds from `torch.compile`, which imports the backend, to the end of the first backward."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).to(device, torch.bfloat16)
    x = torch.randn(2, 64, WIDTH, device=device, dtype=torch.bfloat16)
    start = time.perf_counter()
    loss = torch.compile(model, backend=backend, fullgraph=True)(x).sum()
    loss.backward()
    loss.item()
    return time.perf_counter() - start


def _cold_then_warm(backend: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, "-m", __spec__.name, backend]
        return [float(subprocess.check_output(command, env=os.environ | settings).split()[-1]) for _ in range(2)]


def _compile_rows() -> list[Row]:
    # The two backends run at the same time, so that both meet the same load on the machine.
    with ThreadPoolExecutor(min(2 * REPEATS, (os.cpu_count() or 2) // 2 * 2 or 1)) as pool:
        times = list(pool.map(_cold_then_warm, ["fixed_inductor", "inductor"] * REPEATS))
    rows = []
    for index, work in enumerate(("cold compile", "warm compile, new process")):
        ours, stock = (statistics.median(pair[index] for pair in times[start::2]) for start in (0, 1))
        rows.append(Row(f"{work}, {LAYERS}-layer transformer", "s", ours, {SHIPPED: stock}))
    return rows


def _long_graph(nodes: int) -> GraphModule:
    """One block's graph from Dynamo, chained with itself, which is much quicker than tracing so many."""
    graphs: list[GraphModule] = []

    def keep(gm: GraphModule, example_inputs: list[Tensor]) -> GraphModule:
        graphs.append(gm)
        return gm

    def block(x: Tensor) -> Tensor:
        wide = x.float()
        centred = wide - wide.mean(-1, keepdim=True)
        normed = (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)
        return x + (normed @ normed.T * 0.125).softmax(-1) @ x

    torch.compile(block, backend=keep, fullgraph=True)(torch.ones(8, 8, dtype=torch.bfloat16))
    source, chain = graphs[0].graph, torch.fx.Graph()
    (x,) = source.find_nodes(op="placeholder")
    last = chain.node_copy(x)
    while len(chain.nodes) < nodes:
        (last,) = chain.graph_copy(source, {x: last})  # type: ignore[misc]
    chain.output((last,))
    return GraphModule({}, chain)


def _matching_time(gm: GraphModule, passes: int) -> float:
    """Mean seconds that the rules take over `gm`."""
    from fixed_inductor import FixedInductor

    backend = FixedInductor()
    gc.collect()
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The backend warns that it did not see this graph's capture.
        for _ in range(passes):
            backend._pipeline.analyse(gm, [])
    seconds = (time.perf_counter() - start) / passes
    if backend.findings or any(gap.kind == "rule failure" for gap in backend.not_analysed):
        raise RuntimeError(f"the graph is healthy, but got {backend.findings} and {backend.not_analysed}")
    return seconds


def _matching_row() -> Row:
    # The sizes take turns, and each sample covers as many nodes, so that noise meets both alike.
    graphs = {nodes: _long_graph(nodes) for nodes in NODES}
    rounds = [[_matching_time(gm, max(NODES) // nodes) for nodes, gm in graphs.items()] for _ in range(REPEATS)]
    small, large = map(min, zip(*rounds, strict=True))
    return Row(f"matching, {NODES[1]} nodes", "s", large, {f"{NODES[0]} nodes": small})


def run() -> list[Row]:
    return [*_compile_rows(), _matching_row()]


if __name__ == "__main__":
    print(first_step(sys.argv[1])) if sys.argv[1:] else show(run())
