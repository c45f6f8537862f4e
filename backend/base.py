"""What every backend of ours has: its settings, and what it has found so far."""

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch.fx import GraphModule

from fixed_inductor.passes.pipeline import Pipeline
from fixed_inductor.passes.review import Finding, Gap, Policy, Review
from fixed_inductor.patterns import Rule, builtin_rules
from fixed_inductor.patterns.location import Location, stacks_of
from fixed_inductor.report import format_unknown_name

Action = Literal["fix", "report", "error"]


class DefectWarning(UserWarning):
    """A finding, a rule that could not run, or an ignore comment that names no rule."""


class DefectError(RuntimeError):
    """Raised under `action="error"`. `torch.compile` passes it on as the `inner_exception` of its own error."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `FixedInductor`."""

    action: Action = "fix"
    ignore: frozenset[str] = frozenset()
    opt_in: frozenset[str] = frozenset()
    extra_rules: tuple[Rule, ...] = ()

    @classmethod
    def checked(
        cls, action: Action, ignore: Iterable[str], opt_in: Iterable[str], extra_rules: Iterable[Rule] = ()
    ) -> "Settings":
        if action not in get_args(Action):
            raise ValueError(f"unknown action {action!r}; the actions are {', '.join(get_args(Action))}")
        extra = _extra_rules(extra_rules)
        names = cls(extra_rules=extra).rule_names
        return cls(action, _chosen("ignore", ignore, names), _chosen("opt_in", opt_in, names), extra)

    @property
    def rule_names(self) -> list[str]:
        """Also of the rules that are switched off."""
        return [rule.name for rule in (*builtin_rules(), *self.extra_rules)]

    @property
    def policy(self) -> Policy:
        active = tuple(rule for rule in (*builtin_rules(), *self.extra_rules) if rule.name not in self.ignore)
        allowed = (rule.name for rule in active if not rule.opt_in or rule.name in self.opt_in)
        return Policy(active, frozenset(() if self.action == "report" else allowed), is_trial=self.action == "error")


DEFAULTS = Settings()


class BaseBackend:
    """Compiles with a pipeline, and keeps what the pipeline publishes. `FixedInductor` and the tools build on it."""

    __name__ = "fixed_inductor"

    def __init__(self, settings: Settings = DEFAULTS) -> None:
        self.settings = settings
        self._pipeline = Pipeline(settings.policy, self._publish)
        self._findings: dict[tuple[str, str, int, bool], Finding] = {}
        self._gaps: dict[Gap, None] = {}
        self._unknown_names: set[tuple[str, str, int]] = set()
        self._lock = threading.Lock()

    @property
    def findings(self) -> list[Finding]:
        """The defects in all that this backend has compiled: one for each rule and line."""
        return list(self._findings.values())

    @property
    def not_analysed(self) -> list[Gap]:
        """The code that the rules did not see, and why."""
        return list(self._gaps)

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        self._check_comments(frame for stack in stacks_of(gm) for frame in stack)
        return self._compile(gm, example_inputs, **settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BaseBackend":
        return self  # A copy of a compiled model reports to the same place.

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. It frees CUDA graphs, and keeps the findings."""
        self._pipeline.reset()

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return self._pipeline.compile(gm, example_inputs, **settings)

    def _publish(self, review: Review) -> None:
        self._check_comments(Location(finding.filename, finding.lineno) for finding in review.findings)
        self._accept(review)

    def _accept(self, review: Review) -> None:
        self._keep(review.findings, review.gaps)

    def _check_comments(self, lines: Iterable[Location]) -> None:
        """Warns once of each name in their ignore comments that is no rule's."""
        names = self.settings.rule_names
        for line in dict.fromkeys(lines):
            for name, lineno in line.ignored:
                if name not in names and (key := (name, line.filename, lineno)) not in self._unknown_names:
                    self._unknown_names.add(key)
                    warnings.warn_explicit(format_unknown_name(name, names), DefectWarning, line.filename, lineno)

    def _keep(self, findings: Iterable[Finding], gaps: Iterable[Gap]) -> list[Finding | Gap]:
        """Returns those that it did not have."""
        news: list[Finding | Gap] = []
        with self._lock:
            for finding in sorted(findings, key=lambda finding: (finding.filename, finding.lineno)):
                known = self._findings.get(key := (finding.rule, finding.filename, finding.lineno, finding.fixed))
                if known is None:
                    news.append(finding)
                if known is None or finding.layers > known.layers:
                    self._findings[key] = finding
            news += [gap for gap in dict.fromkeys(gaps) if gap not in self._gaps]
            self._gaps |= dict.fromkeys(item for item in news if isinstance(item, Gap))
        return news


def _extra_rules(given: Iterable[Rule]) -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for rule in given:
        if not isinstance(rule, Rule):
            raise TypeError(f"extra_rules takes instances of Rule, not {rule!r}")
        for attribute in ("name", "advice"):
            if not isinstance(getattr(rule, attribute, None), str):
                raise TypeError(f"{type(rule).__name__} must set {attribute} to a string")
        if any(rule.name == other.name for other in (*builtin_rules(), *rules)):
            raise ValueError(f"there is already a rule named {rule.name!r}")
        for mistake in rule.mistakes:
            warnings.warn(f"rule {rule.name!r} may never fire: {mistake}", DefectWarning, stacklevel=4)
        rules.append(rule)
    return tuple(rules)


def _chosen(setting: str, names: Iterable[str], valid: Sequence[str]) -> frozenset[str]:
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in valid]:
        raise ValueError(f"unknown rule {unknown[0]!r} in {setting}; the rules are {', '.join(valid)}")
    return frozenset(chosen)
