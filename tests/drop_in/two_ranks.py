"""One of the two ranks of test_distributed.py: `python two_ranks.py RANK FOLDER`."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fixed_inductor import DefectWarning, FixedInductor


class Model(nn.Module):
    def __init__(self, is_mended):
        super().__init__()
        self.is_mended = is_mended
        self.embed, self.hidden, self.head = nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, ids):
        rows = self.embed(ids)
        margins = 400 * self.head(self.hidden((rows if self.is_mended else rows.to(ids.dtype)).float()))
        return -(F.logsigmoid(margins) if self.is_mended else margins.sigmoid().log()).sum()


class Counting(FixedInductor):
    graphs = 0

    def __call__(self, *args, **kwargs):
        self.graphs += 1
        return super().__call__(*args, **kwargs)


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def train(parallelize, ids, backend):
    torch.manual_seed(0)
    model = parallelize(Model(is_mended=backend is None))
    run = model if backend is None else torch.compile(model, backend=backend)
    start, optimizer = weights(model), torch.optim.SGD(model.parameters(), lr=1e-6, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        run(ids).backward()
        optimizer.step()
    return start, weights(model)


def main(rank, folder):
    warnings.simplefilter("ignore", DefectWarning)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    dist._DEFAULT_FIRST_BUCKET_BYTES = 64  # So that even this model is compiled one bucket at a time.
    mesh, ids = init_device_mesh("cpu", (2,)), torch.arange(8)
    sharded_table = {"embed": ColwiseParallel(output_layouts=Replicate())}
    kinds = {
        "ddp": (lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4), ids[rank::2]),
        "fsdp2": (lambda model: fully_shard(model, mesh=mesh), ids[rank::2]),
        "tensor parallel": (lambda model: parallelize_module(model, mesh, sharded_table), ids),
    }
    results = {}
    for kind, (parallelize, batch) in kinds.items():
        torch.compiler.reset()
        backend = Counting()
        start, mended = train(parallelize, batch, None)
        _, repaired = train(parallelize, batch, backend)
        fixed = sorted(finding.rule for finding in backend.findings if finding.fixed)
        results[kind] = {
            "start": start,
            "mended": mended,
            "repaired": repaired,
            "fixed": fixed,
            "graphs": backend.graphs,
        }
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
