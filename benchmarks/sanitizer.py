"""What `diagnose` adds to an eager training step of GPT-2. It needs the whole card, so it runs alone."""

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.rows import EAGER, EARLIER, Row, show
from fixed_inductor.base import DEFAULTS
from fixed_inductor.measure.sanitizer.session import diagnose_steps

BATCH, LENGTH, STEPS = 16, 1024, 6
_MIB = 1 << 20


def _training_step() -> Callable[[], None]:
    from transformers import GPT2Config, GPT2LMHeadModel  # It is slow to import.

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
        ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _measure(step: Callable[[], None], context: contextlib.AbstractContextManager[object]) -> tuple[float, list[float]]:
    """The median milliseconds of a step, and each step's peak memory. The first step is left out."""
    times, peaks = [], []
    with context:
        for _ in range(STEPS):
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
            peaks.append(torch.cuda.max_memory_allocated() / _MIB)
    return statistics.median(times[1:]), peaks[1:]


def run() -> list[Row]:
    step, rows = _training_step(), []
    eager_time, eager_peaks = _measure(step, contextlib.nullcontext())
    for name, shadowed in {"watching": range(0), "shadowing": range(STEPS + 1)}.items():
        own_time, peaks = _measure(step, diagnose_steps(shadowed, DEFAULTS.policy))
        work = f"{name} a GPT-2 training step, {BATCH} x {LENGTH}"
        rows.append(Row(work, "ms", own_time, {EAGER: eager_time}))
        rows.append(Row(f"{work}, peak memory", "MiB", peaks[-1], {EAGER: eager_peaks[-1], EARLIER: peaks[0]}))
    return rows


if __name__ == "__main__":
    show(run())
