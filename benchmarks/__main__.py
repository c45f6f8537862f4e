"""Runs every benchmark on a GPU, writes the tables and the chart of docs/benchmarks.md, and checks the limits."""

import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import (
    attention,
    compile_time,
    embeddings,
    fp8,
    kernels,
    limits,
    lora,
    repairs,
    runner,
    sanitizer,
    sparsemax,
    training,
)
from benchmarks.rows import COPY, Row, figure, grid, show, table
from benchmarks.timing import copy_bandwidth

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
#: The slowest to compile come first.
SECTIONS = {
    "Attention": attention,
    "Repairs in a training step": training,
    "Libraries' kernels": kernels,
    "Embeddings": embeddings,
    "Sparsemax backward": sparsemax,
    "FP8": fp8,
    "Repairs alone": repairs,
    "LoRA lookup at each size": lora,
}


def _chart(rows: Sequence[Row], title: str) -> Figure:
    """The kernels that have a bandwidth floor, each beside its fastest peer."""
    rows = [row for row in rows if row.floor is not None]
    chart = Figure(figsize=(10, 1.2 + 0.65 * len(rows)), layout="constrained")
    axes, places = chart.subplots(), range(len(rows))
    peers = [min((x for x in row.peers.items() if x[0] != COPY), key=lambda peer: peer[1]) for row in rows]
    ours = axes.barh([y - 0.2 for y in places], [row.ours for row in rows], 0.38, label="fixed-inductor")
    theirs = axes.barh([y + 0.2 for y in places], [time for _, time in peers], 0.38, color="silver", label="best peer")
    axes.bar_label(ours, [figure(row.ours) for row in rows], padding=3, fontsize=8)
    axes.bar_label(theirs, [f"{figure(time)} {name}" for name, time in peers], padding=3, fontsize=8)
    floors = [row.floor or 0 for row in rows]
    axes.vlines(floors, [y - 0.42 for y in places], [y + 0.42 for y in places], "black", label="bandwidth floor")
    axes.set_yticks(places, [row.work.replace(", ", "\n", 1) for row in rows], fontsize=8)
    axes.set(xlabel="GPU time (µs)", title=title, ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.5)
    chart.legend(loc="outside lower center", ncols=3, frameon=False)
    return chart


def write(block: str, text: str) -> None:
    """Replaces one generated block of the page."""
    before, start, rest = PAGE.read_text().partition(f"<!-- {block} -->\n")
    PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")


def on_the_card() -> list[Row]:
    results = iter(runner.run([job for module in SECTIONS.values() for job in module.JOBS]))
    sections = {title: [row for _ in module.JOBS for row in next(results)] for title, module in SECTIONS.items()}
    show(sections.setdefault("diagnose", sanitizer.run()))
    card = torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    parts = [f"One {card}, {versions}. A large copy ran at {copy_bandwidth() / 1e12:.2f} TB/s."]
    for title, own in sections.items():
        parts.append(f"### {title}\n\n{(grid if SECTIONS.get(title) is lora else table)(own)}")
    write("card", "\n\n".join(parts))
    rows = [row for own in sections.values() for row in own]
    _chart(rows, card).savefig(PAGE.with_suffix(".png"), dpi=110)
    return rows


def on_the_host() -> list[Row]:
    show(rows := compile_time.run())
    device = "the GPU" if torch.cuda.is_available() else "the CPU"
    write(
        "host", f"Compiling for {device}, on {os.cpu_count()} cores, with torch {torch.__version__}.\n\n{table(rows)}"
    )
    return rows


def main() -> None:
    if misses := list(limits.misses([*on_the_card(), *on_the_host()])):
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
