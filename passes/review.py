"""What the rules may do in one compilation, and the record of what they found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from fixed_inductor.patterns.core.location import Location
from fixed_inductor.patterns.core.rule import Rule

R = TypeVar("R", bound=Rule)
GapKind = Literal["graph break", "opaque op", "unreadable kernel", "rule failure", "missing hook", "out of reach"]


@dataclass(frozen=True)
class Finding:
    """A defect on one line of source."""

    rule: str
    fixed: bool
    filename: str
    lineno: int
    message: str
    #: The nodes before and after the repair, or the kernel's source, as a unified diff.
    diff: str = field(default="", compare=False, repr=False)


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

    def find(self, kind: type[R]) -> R | None:
        return next((rule for rule in self.rules if isinstance(rule, kind)), None)


@dataclass
class Review:
    """Collects the findings and gaps of one graph, from every stage."""

    policy: Policy
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def is_silenced(self, rule: Rule, lines: Iterable[Location]) -> bool:
        return any(rule.name in line.ignored_rules for line in lines)

    def may_fix(self, rule: Rule) -> bool:
        return rule.name in self.policy.fixing

    def found(
        self, rule: Rule, at: Location, problem: str, *, done: str | None, doubt: str | None = None, diff: str = ""
    ) -> None:
        """Records a defect. `done` says how it was repaired; without that, `doubt` may say why it was not."""
        fixed = done is not None and not self.policy.is_trial
        if done is not None:
            setting = f'action="fix" and opt_in=[{rule.name!r}]' if rule.opt_in else 'action="fix"'
            outcome = f"Repaired: {done}." if fixed else f"Not repaired. With {setting}, {done}."
        elif doubt is not None:
            outcome = f"Not repaired: {doubt}."
        elif rule.opt_in and not self.may_fix(rule):
            outcome = f"Not repaired: this rule only reports unless opt_in names {rule.name!r}."
        else:
            outcome = "Not repaired: the backend is set to change nothing."
        message = f"{problem[0].upper()}{problem[1:]}.\n{outcome}\nTo mend the source: {rule.advice}."
        self.findings.append(Finding(rule.name, fixed, at.filename, at.lineno, message, diff))

    def skipped(self, kind: GapKind, at: Location, reason: str) -> None:
        self.gaps.append(Gap(kind, at.filename, at.lineno, reason))

    def failed(self, rule: Rule, at: Location, error: Exception) -> None:
        self.skipped("rule failure", at, f"rule {rule.name!r} raised {type(error).__name__}: {error}")
