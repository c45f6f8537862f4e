"""Error, time and memory."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_MAX_RUNS, _ENOUGH_SECONDS = 10, 1.0


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """|got - want| / |want| in the L2 norm of all the pairs together, or |got| if `want` is all zero.

    Elements where `want` is not finite are left out. The error is infinite if `got` is not finite anywhere else.
    """
    error = size = 0.0
    for got, want in pairs:
        if got.shape != want.shape:
            return math.inf
        kept = want.isfinite()
        error = math.hypot(error, (got - want)[kept].norm().item())
        size = math.hypot(size, want[kept].norm().item())
    return math.inf if math.isnan(error) else error / (size or 1.0)


def count_non_finite(got: Tensor, want: Tensor | None) -> int:
    """NaNs, and infinities other than those that `want` has too, as a mask does."""
    wrong = ~got.isfinite()
    return int((wrong if want is None or want.shape != got.shape else wrong & (got != want)).sum())


def median_seconds(timed: Callable[[], float]) -> float:
    """`timed` runs once, and returns how long that took."""
    times = [timed()]
    while len(times) < _MAX_RUNS and sum(times) < _ENOUGH_SECONDS:
        times.append(timed())
    return statistics.median(times)


def peak_bytes(run: Callable[[], object]) -> int | None:
    """The most tensor memory that `run` adds on the host or on the GPUs, or None if a profiler is running already."""
    if torch.autograd._profiler_enabled():
        return None
    # The legacy profiler reports each allocation too, and unlike Kineto writes nothing to the terminal.
    memory = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(memory)
    try:
        run()
    finally:
        threads: list[list[Any]] = torch.autograd._disable_profiler_legacy()
    events = sorted((e for thread in threads for e in thread if e.kind() == "memory_alloc"), key=lambda e: e.start_us())
    host, gpus = [e.cpu_memory_usage() for e in events], [e.cuda_memory_usage() for e in events]
    return max(max(itertools.accumulate(changes, initial=0)) for changes in (host, gpus))
