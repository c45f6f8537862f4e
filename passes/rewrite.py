"""Runs the rules over one graph until none has more to do."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection

from torch.fx import Graph

from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.core.dialect import Dialect
from fixed_inductor.patterns.core.flow import CannotRepair, Flow
from fixed_inductor.patterns.core.listing import excerpt, graph_diff
from fixed_inductor.patterns.core.location import Location
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value

log = logging.getLogger("fixed_inductor")

# One repair can uncover another, upstream of it. A rule that needs more sweeps than this undoes its own work.
_MAX_SWEEPS = 8


def read(graph: Graph, dialect: Dialect, review: Review, unread: Collection[int] = ()) -> Flow | None:
    """The graph's data flow. A graph that the matcher cannot read is compiled as it is, and listed."""
    try:
        flow = Flow(graph, dialect, unread)
        log.debug("read a graph with the ops %s", {value.op for value in flow})
    except Exception as error:
        log.debug("the matcher failed", exc_info=True)
        review.skipped("rule failure", Location(), f"the matcher raised {type(error).__name__}: {error}")
        return None
    return flow


def rewrite(flow: Flow, review: Review, is_candidate: Callable[[Value], bool] = lambda value: True) -> bool:
    """Returns whether the graph changed."""
    rules: dict[str, list[Rule]] = defaultdict(list)
    for rule in review.policy.rules:
        for op in rule.anchors:
            rules[op].append(rule)

    settled: set[tuple[Rule, Value]] = set()
    changes: list[tuple[Rule, Value]] = []
    for _ in range(_MAX_SWEEPS):
        before = len(changes)
        for value in flow:
            for rule in rules.get(value.op, ()):
                if (rule, value) in settled or not is_candidate(value):
                    continue
                try:
                    verdict = rule.check(value)
                    if verdict is not None and act(rule, value, verdict, review):
                        changes.append((rule, value))
                        break
                except Exception as error:
                    log.debug("rule %s failed", rule.name, exc_info=True)
                    review.failed(rule, value.frames[0], error)
                else:
                    if verdict is None:
                        continue
                settled.add((rule, value))
        if len(changes) == before:
            return bool(changes)
    rule, value = changes[-1]
    review.failed(rule, value.frames[0], RuntimeError(f"it still matches after {_MAX_SWEEPS} sweeps"))
    return True


def act(rule: Rule, anchor: Value, verdict: Defect | Repair, review: Review) -> bool:
    """Applies and records a rule's verdict on `anchor`. Returns whether the graph changed."""
    values = [anchor, verdict.at, *verdict.involves] if isinstance(verdict, Defect) else [anchor]
    if review.is_silenced(rule, (frame for value in values for frame in value.frames)):
        return False
    remedy = verdict.remedy if isinstance(verdict, Defect) else verdict
    done, doubt, diff = None, remedy if isinstance(remedy, str) else None, ""
    if isinstance(remedy, Repair):
        try:
            diff = _apply(anchor.flow, remedy, keep=review.may_fix(rule))
            done = remedy.description if review.may_fix(rule) else None
        except CannotRepair as reason:
            doubt = str(reason)
    if isinstance(verdict, Defect):
        diff = diff or excerpt(values)
        review.found(rule, verdict.at.frames[0], verdict.problem, done=done, doubt=doubt, diff=diff)
    elif done is not None:
        log.info("%s:%d: %s: %s", anchor.frames[0].filename, anchor.frames[0].lineno, rule.name, done)
    return done is not None


def _apply(flow: Flow, repair: Repair, keep: bool) -> str:
    """Returns the repair's diff. Unless `keep` is set, the repair is then undone."""
    with flow.edit() as change:
        repair.apply()
    diff = None
    try:
        diff = graph_diff(flow, change)
    finally:
        if diff is None or not keep:
            flow.revert(change)
    return diff
