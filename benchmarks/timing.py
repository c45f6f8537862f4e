"""How every benchmark measures. Times are in microseconds, sizes in bytes."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], Any]

_WARMUP_CALLS = 3
_FLUSH_BYTES = 256 << 20  # several times any current L2 cache
_COPY_BYTES = 1 << 30


def gpu_time(fn: Work, calls: int = 30) -> float:
    """Mean time that one call keeps the GPU busy, summed from the profiler, with L2 flushed before each call."""
    warm_up(fn)
    # The flush is told apart by its kernel's name, so it is an operation that no benchmark has a use for.
    flush = torch.zeros(_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda").bitwise_not_
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(calls):
            flush()
            fn()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    measured = [event for event in events if not ("bitwise_not" in event.name and "long" in event.name)]
    if not measured or not 0 < len(events) - len(measured) <= calls:
        raise RuntimeError("the profile holds no GPU work that can be told from the cache flush")
    return sum(event.device_time for event in measured) / calls


def wall_times(works: Sequence[Work], turns: int = 20, calls: int = 100) -> list[float]:
    """For each, the median time from the start of one call until the GPU has finished it.

    They take turns, so that a slow spell of the host falls on all alike.
    """
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(turns):
        for fn, own in zip(works, samples, strict=True):
            warm_up(fn)
            for _ in range(calls):
                start = time.perf_counter()
                fn()
                torch.cuda.synchronize()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e6 for own in samples]


def peak_memory(fn: Work) -> int:
    """The most GPU memory that one call holds at once, its result included."""
    warm_up(fn)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn()
    return torch.cuda.max_memory_allocated() - before


@cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second, by a large copy."""
    source = torch.zeros(_COPY_BYTES, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * _COPY_BYTES / gpu_time(lambda: target.copy_(source)) * 1e6


def copy_time(traffic: float) -> float:
    """How long it takes to move that many bytes, at the rate of a large copy."""
    return traffic / copy_bandwidth() * 1e6


def warm_up(fn: Work) -> None:
    for _ in range(_WARMUP_CALLS):
        fn()
    torch.cuda.synchronize()
