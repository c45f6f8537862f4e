"""The one place where rules are run: it silences, permits, applies, undoes and records, for every stage."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from fixed_inductor.passes import regions
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.analysis.facts import facts
from fixed_inductor.patterns.events import Event
from fixed_inductor.patterns.listing import excerpt
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.rule import Rule
from fixed_inductor.patterns.value import CannotRepair, Program, Value
from fixed_inductor.patterns.verdicts import Defect, LeftAlone, Repair, Verdict

log = logging.getLogger("fixed_inductor")

#: A rule, the ops that it is asked about, and the way to ask it.
Check = tuple[Rule, Collection[str], Callable[[Value], Verdict]]

# One repair can uncover another, upstream of it. A rule that needs more sweeps than this is undoing its own work.
_MAX_SWEEPS = 8


class Driver:
    """Whatever a rule does wrong is recorded as a gap, and leaves the program as it was."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self._kept: list[Any] = []

    def run(self, program: Program, checks: Iterable[Check]) -> bool:
        """Sweeps over the program until no rule has more to do. Returns whether it changed."""
        review, checks = self._review, list(checks)
        kept, matches, changes = len(self._kept), len(review.matches), len(review.changes)
        while restless := self._settle(program, checks):
            while len(self._kept) > kept:
                program.revert(self._kept.pop())
            del review.matches[matches:], review.changes[changes:]
            rule, at = restless
            self.failed(
                rule, at, RuntimeError(f"it still matches after {_MAX_SWEEPS} sweeps, so its repairs are undone")
            )
            checks = [check for check in checks if check[0] is not rule]
        return len(self._kept) > kept

    def announce(self, event: Event) -> bool:
        """Shows an event to the rules that subscribe to it, until one acts. Returns whether one did."""
        rules = self._review.policy.subscribers(type(event))
        return any(self.act(rule, event.value, partial(rule.judge_event, event, facts)) for rule in rules)

    def act(self, rule: Rule, anchor: Value, judge: Callable[[], Verdict]) -> bool:
        """Gets a rule's verdict on `anchor`, and applies and records it. Returns whether the program changed."""
        return bool(self._act(rule, anchor, judge))

    def failed(self, rule: Rule, at: Location, error: Exception) -> None:
        log.debug("rule %s failed", rule.name, exc_info=error)
        self._review.skipped("rule failure", at, f"rule {rule.name!r} raised {type(error).__name__}: {error}")

    def _settle(self, program: Program, checks: list[Check]) -> tuple[Rule, Location] | None:
        """Returns a rule that was still changing the program in the last sweep, if there is one."""
        by_op: dict[str, list[Check]] = defaultdict(list)
        for check in checks:
            for op in check[1]:
                by_op[op].append(check)
        settled: set[tuple[Rule, Value]] = set()
        for _ in range(_MAX_SWEEPS):
            restless = None
            for value in program:
                for rule, _, ask in by_op.get(value.op, ()):
                    if settled and (rule, value) in settled:
                        continue
                    has_changed = self._act(rule, value, partial(ask, value))
                    if has_changed and program.shows_edits:
                        restless = rule, value.frames[0]
                        break
                    if has_changed is not None:
                        settled.add((rule, value))
            if restless is None:
                break
        return restless

    def _act(self, rule: Rule, anchor: Value, judge: Callable[[], Verdict]) -> bool | None:
        """None if the rule found nothing, and so may be asked again."""
        try:
            verdict = judge()
            if isinstance(verdict, LeftAlone) and log.isEnabledFor(logging.DEBUG):
                log.debug("%s: %s: left alone: %s", anchor.frames[0], rule.name, verdict.reason)
            return None if verdict is None or isinstance(verdict, LeftAlone) else self._carry_out(rule, anchor, verdict)
        except Exception as error:
            self.failed(rule, anchor.frames[0], error)
            return False
        finally:
            if anchor.flow.samples is not self._review.samples:
                self._review.samples.update(anchor.flow.samples)
                anchor.flow.samples = self._review.samples

    def _carry_out(self, rule: Rule, anchor: Value, verdict: Defect | Repair) -> bool:
        values = [anchor, verdict.at, *verdict.involves] if isinstance(verdict, Defect) else [anchor]
        if any(rule.name in frame.ignored_rules for frame in {frame for value in values for frame in value.frames}):
            log.debug("%s: %s: left alone: the line is silenced", anchor.frames[0], rule.name)
            return False
        remedy = verdict.remedy if isinstance(verdict, Defect) else verdict
        done, doubt, diff = None, remedy if isinstance(remedy, str) else None, ""
        change = None
        if isinstance(remedy, Repair):
            may_fix = rule.name in self._review.policy.fixing
            try:
                diff = self._apply(anchor.flow, remedy, keep=may_fix)
                change = self._kept[-1] if may_fix else None
                done = remedy.description if may_fix else None
            except CannotRepair as reason:
                doubt = str(reason)
        if isinstance(verdict, Defect) and self._review.policy.examine:
            self._review.probes += filter(None, [regions.cut(rule, verdict.at, values, change)])
        if isinstance(verdict, Defect):
            self._review.found(rule, verdict, done=done, doubt=doubt, diff=diff or excerpt(values))
        elif done is not None:
            log.info("%s: %s: %s", anchor.frames[0], rule.name, done)
        return done is not None

    def _apply(self, program: Program, repair: Repair, keep: bool) -> str:
        """Returns the repair's diff. Unless `keep` is set, the repair is then undone."""
        with program.edit() as change:
            repair.apply()
        diff = None
        try:
            diff = program.diff(change)
        finally:
            if diff is None or not keep:
                program.revert(change)
        if keep:
            self._kept.append(change)
            self._review.changes.append(diff)
        return diff
