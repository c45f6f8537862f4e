"""What the rules may do in one compilation, and the record of what they found."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from fixed_inductor.passes.regions import Probe
from fixed_inductor.patterns.events import Event
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.rule import Rule
from fixed_inductor.patterns.verdicts import Defect

GapKind = Literal[
    "graph break", "eager module", "opaque op", "unreadable kernel", "rule failure", "missing hook", "out of reach"
]

_PICKLE_FORMAT = 3


@dataclass(frozen=True)
class Evidence:
    """The code of a finding, measured on the user's data against float64. The worst layer speaks for the line."""

    #: Whether the defect shows on these inputs.
    manifest: bool
    #: Relative L2 errors, which are infinite for a wrong NaN or infinity. The second is None if there is no repair.
    error_before: float
    error_after: float | None
    #: The factor by which the endangered value may grow, or shrink, before it fails. Not every rule has one.
    headroom: float | None


@dataclass(frozen=True)
class Finding:
    """A defect on one line of source."""

    rule: str
    fixed: bool
    filename: str
    lineno: int
    #: `problem`, `outcome` and `advice`, one to a line.
    message: str
    #: The nodes before and after the repair, or the kernel's source, as a unified diff.
    diff: str = field(default="", compare=False, repr=False)
    #: Sentences that say what is wrong, what was done about it, and how to mend the source.
    problem: str = field(default="", compare=False, repr=False)
    outcome: str = field(default="", compare=False, repr=False)
    advice: str = field(default="", compare=False, repr=False)
    #: How many layers of one graph ran the line.
    layers: int = field(default=1, compare=False, repr=False)
    #: Only `scan` and `verify` measure it, and only where there is data.
    evidence: Evidence | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.problem:  # It was made from a message alone.
            parts = self.message.split("\n", 2)
            vars(self).update(zip(("problem", "outcome", "advice"), parts, strict=False))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 has no number, and only the fields up to `diff`. Format 2 has no evidence."""
        if (found := state.pop("format", 1)) > _PICKLE_FORMAT:
            raise ValueError(f"this finding was pickled in format {found}, by a later release of fixed-inductor")
        vars(self).update(vars(Finding(**state)))


@dataclass(frozen=True)
class Gap:
    """Code that the rules did not analyse, and why."""

    kind: GapKind
    filename: str
    lineno: int
    reason: str


@dataclass(frozen=True)
class Policy:
    """The rules that are switched on, and the names of those among them that may change the program."""

    rules: tuple[Rule, ...]
    fixing: frozenset[str]
    #: Repairs are made, so that the code behind them is analysed too, but the user's program will not run with them.
    is_trial: bool = False
    #: If set, graphs call it with the region of each finding, and the tensors that the region reads.
    examine: Callable[..., None] | None = None

    def subscribers(self, kind: type[Event]) -> list[Rule]:
        return [rule for rule in self.rules if kind in rule.subscribes]


@dataclass
class Review:
    """Collects what the stages learn of one graph."""

    policy: Policy
    #: Each match of a defect, with the layer that ran it. A line may have many.
    matches: list[tuple[Finding, Hashable]] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    #: The diff of each change that was kept.
    changes: list[str] = field(default_factory=list)
    #: What rules asked about the data of inputs, and the answers.
    samples: dict[Any, Any] = field(default_factory=dict)
    #: The regions that are yet to be planted in the graph, for `Policy.examine`.
    probes: list[Probe] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        """One for each rule and line."""
        lines: dict[Hashable, tuple[Finding, set[Hashable]]] = {}
        for index, (finding, layer) in enumerate(self.matches):
            key = (finding.rule, finding.filename, finding.lineno, finding.fixed)
            lines.setdefault(key, (finding, set()))[1].add(index if layer is None else layer)
        return [dataclasses.replace(first, layers=max(first.layers, len(layers))) for first, layers in lines.values()]

    def found(self, rule: Rule, defect: Defect, *, done: str | None, doubt: str | None, diff: str) -> None:
        """Records a defect. `done` says how it was repaired; without that, `doubt` may say why it was not."""
        fixed = done is not None and not self.policy.is_trial
        if done is not None:
            setting = f'action="fix" and opt_in=[{rule.name!r}]' if rule.opt_in else 'action="fix"'
            outcome = f"Repaired: {done}." if fixed else f"Not repaired. With {setting}, {done}."
        elif doubt is not None:
            outcome = f"Not repaired: {doubt}."
        elif rule.opt_in and rule.name not in self.policy.fixing:
            outcome = f"Not repaired: this rule only reports unless opt_in names {rule.name!r}."
        else:
            outcome = "Not repaired: the backend is set to change nothing."
        at, layer, problem = defect.at.frames[0], defect.at.layer, defect.problem
        parts = f"{problem[:1].upper()}{problem[1:]}.", outcome, f"To mend the source: {defect.advice or rule.advice}."
        self.matches.append((Finding(rule.name, fixed, at.filename, at.lineno, "\n".join(parts), diff, *parts), layer))

    def skipped(self, kind: GapKind, at: Location, reason: str) -> None:
        if (gap := Gap(kind, at.filename, at.lineno, reason)) not in self.gaps:
            self.gaps.append(gap)
