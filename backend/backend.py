"""The backend object: its settings, and what it has found so far."""

import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

from torch.fx import GraphModule

from fixed_inductor.passes.pipeline import Pipeline
from fixed_inductor.passes.review import Finding, Gap, Policy, Review
from fixed_inductor.patterns import Rule, builtin_rules
from fixed_inductor.report import format_finding, format_gap

Action = Literal["fix", "report", "error"]


class DefectWarning(UserWarning):
    """A finding, or a rule that could not run."""


class DefectError(RuntimeError):
    """Raised under `action="error"`. `torch.compile` passes it on as the `inner_exception` of its own error."""


class FixedInductor:
    """A `torch.compile` backend: stock Inductor, after the rules have repaired the graph.

    Args:
        action: "fix" repairs and warns, "report" only warns, and "error" raises `DefectError`.
        ignore: The names of rules to switch off.
        opt_in: The names of report-only rules that may also repair.
        extra_rules: Rules of your own, which run after the built-in ones.
    """

    __name__ = "fixed_inductor"

    def __init__(
        self,
        action: Action = "fix",
        ignore: Iterable[str] = (),
        opt_in: Iterable[str] = (),
        *,
        extra_rules: Iterable[Rule] = (),
    ) -> None:
        if action not in get_args(Action):
            raise ValueError(f"unknown action {action!r}; the actions are {', '.join(get_args(Action))}")
        rules = _all_rules(extra_rules)
        ignored, opted_in = _rule_names("ignore", ignore, rules), _rule_names("opt_in", opt_in, rules)
        active = tuple(rule for rule in rules if rule.name not in ignored)
        fixing = {rule.name for rule in active if action != "report" and (not rule.opt_in or rule.name in opted_in)}

        self._action = action
        self._settings = (action, ignored, opted_in, rules[len(builtin_rules()) :])
        self._pipeline = Pipeline(Policy(active, frozenset(fixing), is_trial=action == "error"), self._publish)
        self._findings: dict[tuple[str, str, int, bool], Finding] = {}
        self._gaps: dict[Gap, None] = {}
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
        return self._pipeline.compile(gm, example_inputs, **settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FixedInductor":
        return self  # A copy of a compiled model reports to the same place.

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles the settings, so that a compiled model can be sent to another process. Findings stay here."""
        return "fixed_inductor" if self is fixed_inductor else (_restore, self._settings)

    def __repr__(self) -> str:
        return f"<FixedInductor action={self._action!r}, {len(self._findings)} findings>"

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. It frees CUDA graphs, and keeps the findings."""
        self._pipeline.reset()

    def _publish(self, review: Review) -> None:
        findings = {(f.rule, f.filename, f.lineno, f.fixed): f for f in review.findings}
        findings = dict(sorted(findings.items(), key=lambda item: item[0][1:3]))
        with self._lock:
            news: list[Finding | Gap] = [finding for key, finding in findings.items() if key not in self._findings]
            news += [gap for gap in dict.fromkeys(review.gaps) if gap not in self._gaps and _is_alarming(gap)]
            for key, finding in findings.items():
                if key not in self._findings or finding.layers > self._findings[key].layers:
                    self._findings[key] = finding
            self._gaps |= dict.fromkeys(review.gaps)
        reasons: list[Finding | Gap] = [*findings.values(), *(g for g in review.gaps if g.kind == "rule failure")]
        if self._action == "error" and reasons:
            raise DefectError("\n\n".join(map(_format, reasons)))
        for item in news:
            self._announce(item)

    def _announce(self, item: Finding | Gap) -> None:
        warnings.warn_explicit(_format(item), DefectWarning, item.filename, item.lineno)


def _restore(action: Action, ignore: set[str], opt_in: set[str], extra_rules: list[Rule]) -> FixedInductor:
    return FixedInductor(action, ignore, opt_in, extra_rules=extra_rules)


def _is_alarming(gap: Gap) -> bool:
    """Graph breaks and custom ops are normal, and are only listed."""
    return gap.kind in ("rule failure", "missing hook")


def _format(item: Finding | Gap) -> str:
    return format_finding(item) if isinstance(item, Finding) else format_gap(item)


def _all_rules(extra_rules: Iterable[Rule]) -> list[Rule]:
    rules = list(builtin_rules())
    for rule in extra_rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"extra_rules takes instances of Rule, not {rule!r}")
        for attribute in ("name", "advice"):
            if not isinstance(getattr(rule, attribute, None), str):
                raise TypeError(f"{type(rule).__name__} must set {attribute} to a string")
        if any(rule.name == other.name for other in rules):
            raise ValueError(f"there is already a rule named {rule.name!r}")
        for mistake in rule.mistakes:
            warnings.warn(f"rule {rule.name!r} may never fire: {mistake}", DefectWarning, stacklevel=3)
        rules.append(rule)
    return rules


def _rule_names(setting: str, names: Iterable[str], rules: Sequence[Rule]) -> set[str]:
    chosen = [names] if isinstance(names, str) else list(names)
    valid = [rule.name for rule in rules]
    if unknown := [name for name in chosen if name not in valid]:
        raise ValueError(f"unknown rule {unknown[0]!r} in {setting}; the rules are {', '.join(valid)}")
    return set(chosen)


#: The backend with the default settings, which `backend="fixed_inductor"` names too.
fixed_inductor = FixedInductor()
