"""A measured figure beside its peers, and how it is shown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SHIPPED = "stock Inductor, same source"
MENDED = "stock Inductor, source mended"
EAGER = "eager mode"
EARLIER = "the same, four steps earlier"
COPY = "a copy of the result"


@dataclass(frozen=True)
class Row:
    """One piece of work, measured for this backend and for its peers. `floor` is the best the hardware allows."""

    work: str
    unit: str
    ours: float
    peers: dict[str, float]
    floor: float | None = None

    @property
    def ratios(self) -> dict[str, float]:
        """Below 1, this backend takes less."""
        return {name: self.ours / figure for name, figure in self.peers.items()}


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: Sequence[Row]) -> str:
    lines = ["| work | fixed-inductor | peers | ratio | floor |", "|---|---|---|---|---|"]
    for row in rows:
        peers = "<br>".join(f"{figure(value)} {name}" for name, value in row.peers.items())
        ratios = "<br>".join(f"{ratio:.2f}" for ratio in row.ratios.values())
        floor = "" if row.floor is None else f"{figure(row.floor)} ({row.floor / row.ours:.0%})"
        lines.append(f"| {row.work} ({row.unit}) | **{figure(row.ours)}** | {peers} | {ratios} | {floor} |")
    return "\n".join(lines)


def grid(rows: Sequence[Row]) -> str:
    """For rows with one peer. The last part of a row's work names its column."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        (line, _, column), (peer,) = row.work.rpartition(", "), row.peers.values()
        cells.setdefault(line, {})[column] = f"{figure(row.ours)} / {figure(peer)} = **{row.ours / peer:.2f}**"
    columns = list(next(iter(cells.values())))
    lines = [["work", *columns], ["---"] * (len(columns) + 1), *([name, *own.values()] for name, own in cells.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def show(rows: Iterable[Row]) -> None:
    for row in rows:
        floor = {} if row.floor is None else {"floor": row.floor}
        figures = {"fixed-inductor": row.ours, **row.peers, **floor}
        lines = (f"  {name:<40}{value:>12.2f} {row.unit}" for name, value in figures.items())
        print(row.work, *lines, sep="\n", flush=True)
