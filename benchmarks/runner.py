"""Compiles the benchmarks in parallel processes, which then take turns on a card that is otherwise idle."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import Empty
from typing import Any

import torch

from benchmarks.rows import Row, show
from benchmarks.timing import Work, copy_time, gpu_time, peak_memory, wall_times, warm_up
from fixed_inductor import DefectWarning, FixedInductor

DEVICE = "cuda"
_MIB = 1 << 20
_MOST_PROCESSES = 16


@dataclass(frozen=True)
class Comparison:
    """One piece of work, as this backend and its peers do it."""

    work: str
    ours: Work
    peers: dict[str, Work]
    #: The bytes that the work must read and write.
    traffic: float | None = None
    with_memory: bool = False
    with_wall_time: bool = False

    def measure(self) -> Iterator[Row]:
        works = [self.ours, *self.peers.values()]

        def row(work: str, unit: str, figures: Iterable[float], floor: float | None = None) -> Row:
            ours, *others = figures
            return Row(work, unit, ours, dict(zip(self.peers, others, strict=True)), floor)

        yield row(self.work, "µs", map(gpu_time, works), self.traffic and copy_time(self.traffic))
        if self.with_memory:
            yield row(f"{self.work}, peak memory", "MiB", (peak_memory(work) / _MIB for work in works))
        if self.with_wall_time:
            yield row(f"{self.work}, wall time", "µs", wall_times(works))


Job = Callable[[], Comparison]


def stock(program: Callable[..., Any], *inputs: Any) -> Work:
    """`program` on `inputs`, compiled for just these shapes."""
    return partial(torch.compile(program, dynamic=False), *inputs)


def repaired(rule: str, program: Callable[..., Any], *inputs: Any) -> Work:
    """As `stock`, under this backend. It runs once, to show that the rule makes a repair."""
    backend = FixedInductor(opt_in=["narrow-positions", "rounded-ranking"])
    work = partial(torch.compile(program, backend=backend, dynamic=False), *inputs)
    work()
    if not any(finding.rule == rule and finding.fixed for finding in backend.findings):
        raise RuntimeError(f"expected a repair by {rule}, and found {backend.findings}")
    return work


def training(forward: Work, leaves: Iterable[torch.Tensor]) -> Work:
    """`forward`, then the gradients of the leaves that require one. Each contender gets the same gradient."""
    torch.manual_seed(0)
    upstream, needed = torch.randn_like(forward()), [leaf for leaf in leaves if leaf.requires_grad]
    return lambda: torch.autograd.grad(forward(), needed, upstream, allow_unused=True)


def run(jobs: Sequence[Job]) -> list[list[Row]]:
    """The rows of each job."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA device. `python -m benchmarks.compile_time` runs without one.")
    count, context = min(len(jobs), os.cpu_count() or 1, _MOST_PROCESSES), multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        queue, barrier, card = manager.Queue(), manager.Barrier(count), manager.Lock()
        for entry in enumerate(jobs):
            queue.put(entry)
        workers = [pool.submit(_work, queue, barrier, card) for _ in range(count)]
        rows = {index: own for worker in workers for index, own in worker.result().items()}
    return [rows[index] for index in range(len(jobs))]


def _work(queue: Any, barrier: Any, card: Any) -> dict[int, list[Row]]:
    warnings.simplefilter("ignore", DefectWarning)
    torch._dynamo.config.recompile_limit = 256  # Many jobs compile one function, for other shapes.
    comparisons, rows = {}, {}
    try:
        gpu_time(torch.ones(1, device=DEVICE).neg_)  # The profiler is slow to start.
        while True:
            index, job = queue.get_nowait()
            torch.manual_seed(0)
            comparisons[index] = comparison = job()
            for work in comparison.ours, *comparison.peers.values():
                warm_up(work)
    except Empty:
        torch.cuda.empty_cache()
    finally:  # A job that fails costs the other processes nothing.
        barrier.wait()
    with card:
        for index, comparison in comparisons.items():
            show(rows.setdefault(index, list(comparison.measure())))
        torch.cuda.empty_cache()
    return rows
