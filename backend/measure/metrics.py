"""Error, time and memory."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from fixed_inductor.measure.deviation import chunks

_MAX_RUNS, _ENOUGH_SECONDS = 10, 1.0


def error_and_size(got: Tensor, want: Tensor) -> tuple[float, float]:
    """The L2 norms of `got - want` and of `want`.

    Elements where `want` is not finite are left out. The error is infinite if `got` is not finite anywhere else.
    """
    if got.shape != want.shape:
        return math.inf, 0.0
    error = size = 0.0
    for a, b in chunks(got, want):
        is_unknown = ~b.isfinite()
        error = math.hypot(error, (a - b).masked_fill_(is_unknown, 0).norm().item())
        size = math.hypot(size, b.masked_fill(is_unknown, 0).norm().item())
    return math.inf if math.isnan(error) else error, size


def relative_error(norms: Collection[tuple[float, float]]) -> float:
    """Of several tensors together, from `error_and_size` of each. Against all zeros, it is the absolute error."""
    errors, sizes = zip(*norms, strict=True)
    return math.hypot(*errors) / (math.hypot(*sizes) or 1.0)


def count_non_finite(got: Tensor, want: Tensor | None) -> int:
    """NaNs, and infinities other than those that `want` has too, as a mask does."""
    if want is None or want.shape != got.shape:
        want = torch.zeros(()).expand(got.shape)
    return sum(int((~a.isfinite() & (a != b)).sum()) for a, b in chunks(got, want))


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
