"""What `diagnose` reports, as plain data and as text."""

import math
from dataclasses import dataclass, field
from typing import Literal

from fixed_inductor.passes.review import Gap
from fixed_inductor.report import counted, format_excerpt, format_gap, printable

Kind = Literal["nan", "infinity", "underflow", "cancellation", "amplification", "stall", "wrap", "flip"]
Line = tuple[str, int]


@dataclass(frozen=True, slots=True)
class Site:
    """An op, and where it ran. An op that autograd derived has the line and module of its forward op."""

    op: str
    filename: str
    lineno: int
    #: The name of the innermost module within the outermost, or "" outside any.
    module: str = ""
    backward: bool = False

    @property
    def line(self) -> Line:
        return self.filename, self.lineno


@dataclass(frozen=True)
class Event:
    """A line where the program parts from float64, in a way that reaches a result."""

    kind: Kind
    filename: str
    lineno: int
    op: str
    module: str
    backward: bool
    #: The relative L2 error of the op's result or, for a stall, of its update. For a flip or a wrap, the share of wrong
    #: elements. It is infinite for a NaN or an infinity.
    error: float
    #: The op whose rounding this one amplified. It is this op itself if its operands were sound.
    origin: Site
    problem: str
    #: How often the line failed, in any layer or step.
    count: int = 1
    #: The rule that repairs the line when it is compiled with this backend.
    rule: str | None = None

    @property
    def message(self) -> str:
        """The problem, the place, the origin and the remedy, one to a line."""
        return "\n".join([self.problem, *self.notes])

    @property
    def notes(self) -> list[str]:
        place = [f"in {self.module}"] * bool(self.module) + ["in the backward pass"] * self.backward
        place += [f"{self.count} times"] * (self.count > 1)
        lines = [f"It happened {', '.join(place)}."] if place else []
        if self.origin != Site(self.op, self.filename, self.lineno, self.module, self.backward):
            is_here = self.origin.line == (self.filename, self.lineno)
            where = "on this line" if is_here else f"at {self.origin.filename}:{self.origin.lineno}"
            lines.append(f"Origin: {self.origin.op} {where}.")
        if self.rule:
            lines.append(f'Compiling with backend="fixed_inductor" repairs it, by the rule {self.rule}.')
        return lines


@dataclass(frozen=True)
class Layer:
    """The forward ops of one module, apart from those of its children."""

    #: The relative L2 error of its latest finite result.
    error: float = 0.0
    #: The factor by which its largest value may grow before it overflows its dtype. Below 1, it has.
    headroom: float = math.inf


@dataclass(repr=False)
class Diagnosis:
    """Filled in when the block ends, even by an exception. Printing it gives the report."""

    #: In the order in which they first happened.
    events: list[Event] = field(default_factory=list)
    #: The ops that ran with no shadow.
    not_analysed: list[Gap] = field(default_factory=list)
    #: By module name, in the order in which they first ran.
    layers: dict[str, Layer] = field(default_factory=dict)
    #: How many ops were shadowed or watched.
    ops: int = 0

    def __repr__(self) -> str:
        return "\n\n".join([*map(format_event, self.events), *map(format_gap, self.not_analysed), self._conclusion])

    @property
    def _conclusion(self) -> str:
        if not self.ops:
            return "No op was seen, so nothing was checked."
        seen = counted(self.ops, "op") + (", apart from what was not analysed" if self.not_analysed else "")
        if not self.events:
            return f"No events in {seen}."
        first, covered = self.events[0], sum(event.rule is not None for event in self.events)
        text = f"{counted(len(self.events), 'event')} in {seen}. Start at {printable(first.filename)}:{first.lineno}."
        return text + (f" Compiling with this backend repairs {covered}." if covered else "")


def format_event(event: Event) -> str:
    problem, *notes = map(printable, [event.problem, *event.notes])
    lines = [f"[{event.kind}] {problem}", *format_excerpt(event.filename, event.lineno)]
    return "\n".join([*lines, *(f"   = {note}" for note in notes)])
