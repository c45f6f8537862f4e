"""Runs every benchmark on a GPU, and writes the table and the chart of docs/benchmarks.md."""

import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks import compile_time, embeddings, fp8, repairs, sparsemax
from benchmarks.timing import Row, copy_bandwidth, show

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {
    "Embeddings": embeddings,
    "Sparsemax backward": sparsemax,
    "FP8": fp8,
    "Numerical repairs": repairs,
    "Compile time": compile_time,
}


def table(rows: Sequence[Row]) -> str:
    lines = ["| work | fixed-inductor | peers | floor | targets |", "|---|---|---|---|---|"]
    for row in rows:
        peers = "<br>".join(f"{_figure(value)} {name}" for name, value in row.peers.items())
        checks = "<br>".join(f"{'met' if c.met else '**missed**'}: {c.target} ({c.measured})" for c in row.checks)
        floor = "" if row.floor is None else _figure(row.floor)
        lines.append(f"| {row.work} ({row.unit}) | **{_figure(row.ours)}** | {peers} | {floor} | {checks} |")
    return "\n".join(lines)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def chart(rows: Sequence[Row], title: str) -> Figure:
    """The kernels that have a bandwidth floor, each beside its fastest peer."""
    rows = [row for row in rows if row.unit == "us" and row.floor is not None]
    figure = Figure(figsize=(10, 1.2 + 0.65 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    peers = [min(row.peers.items(), key=lambda peer: peer[1]) for row in rows]
    ours = axes.barh([y - 0.2 for y in places], [row.ours for row in rows], 0.38, label="fixed-inductor")
    theirs = axes.barh([y + 0.2 for y in places], [time for _, time in peers], 0.38, color="silver", label="best peer")
    axes.bar_label(ours, [_figure(row.ours) for row in rows], padding=3, fontsize=8)
    axes.bar_label(theirs, [f"{_figure(time)} {name}" for name, time in peers], padding=3, fontsize=8)
    floors = [row.floor or 0 for row in rows]
    axes.vlines(floors, [y - 0.42 for y in places], [y + 0.42 for y in places], "black", label="bandwidth floor")
    axes.set_yticks(places, [row.work.replace(", ", "\n", 1) for row in rows], fontsize=8)
    axes.set(xlabel="GPU time (µs)", title=title, ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.4)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def write(results: dict[str, list[Row]]) -> None:
    card = torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
    parts = [f"One {card}, {versions}. A large copy ran at {copy_bandwidth() / 1e12:.2f} TB/s."]
    parts += [f"### {title}\n\n{table(rows)}" for title, rows in results.items()]
    page, figures = DOCS / "benchmarks.md", "\n\n".join(parts)
    markers = r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)"
    page.write_text(re.sub(markers, lambda _: f"{figures}\n", page.read_text()))
    chart([row for rows in results.values() for row in rows], card).savefig(DOCS / "benchmarks.png", dpi=110)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA device. `python -m benchmarks.compile_time` runs without one.")
    results = {}
    for title, module in SECTIONS.items():
        results[title] = module.run()
        show(results[title])
    write(results)


if __name__ == "__main__":
    main()
