"""The capture stage: shows rules what happens while Dynamo is still building the graph.

A repair that changes a dtype cannot wait, because Dynamo bakes each `x.dtype` into later code as a constant. A deep
copy cannot wait, because it never reaches a graph, and neither does a backward that is a class method. Graph breaks are
listed here too: a frame that Dynamo gives up on never reaches the backend.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch.fx import Node

from fixed_inductor.passes.adapters import capture_hooks, guards, precompile
from fixed_inductor.passes.adapters.capture_hooks import Kept, Listener
from fixed_inductor.passes.adapters.captured_graphs import CapturedGraphs
from fixed_inductor.passes.driver import Driver
from fixed_inductor.passes.regions import skipped_cast
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.patterns.events import BorrowedCast, DeepCopy, Event, SkippedCast, TracedCopy
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import CannotRepair, Value

# Keys in a node's `meta`. The trace may yet be abandoned, so what it found is collected only from a finished graph.
_REVIEW, _COPY, _DTYPE = "fixed_inductor_review", "fixed_inductor_copy", "fixed_inductor_dtype"

_HOOKS = {BorrowedCast: capture_hooks.CAST_HOOKS, DeepCopy: capture_hooks.COPY_HOOKS}


class CaptureStage(Listener):
    """`publish` is called with each review as soon as it is complete, and may raise to stop the compilation."""

    def __init__(self, policy: Policy, publish: Callable[[Review], None]) -> None:
        super().__init__()
        self.policy, self.publish = policy, publish
        capture_hooks.install()
        precompile.install()

    def skips_cast(self, cast: Node, owner: Node | None, graphs: CapturedGraphs, kept: Kept | None) -> bool:
        if not self.policy.subscribers(BorrowedCast):
            return False
        value, review = graphs.value(cast), Review(self.policy)

        def skip() -> None:
            if kept is Kept.FAILS:
                raise CannotRepair("later code fails on floating-point values")
            value.flow.discard(cast)

        event = BorrowedCast(value, graphs.value(owner) if owner else None, graphs.across, kept is Kept.INTENDED, skip)
        is_skipped = Driver(review).announce(event)
        guards.install(review.samples)
        cast.meta[_REVIEW] = review
        return is_skipped

    def stands_for_cast(self, node: Node, cast: Node) -> None:
        node.meta[_REVIEW], node.meta[_DTYPE] = cast.meta.pop(_REVIEW), cast.meta["example_value"].dtype

    @property
    def watches_copies(self) -> bool:
        return bool(self.policy.subscribers(DeepCopy))

    def keeps_copy(self, clones: list[Node], graphs: CapturedGraphs) -> bool:
        review = Review(self.policy)
        if not Driver(review).announce(DeepCopy(graphs.value(clones[0]), trace=lambda: None)):
            self.publish(review)  # The graph breaks here.
            return False
        for clone in clones:  # The verdict on the finished graph takes the place of this one.
            clone.meta[_COPY] = clones[0].name
        return True

    def breaks(self, at: Location, reason: str) -> None:
        review = Review(self.policy)
        review.skipped("graph break", at, reason)
        self.publish(review)

    def is_bypassed(self, reason: str) -> None:
        review = Review(self.policy)
        review.skipped("missing hook", Location(), reason)
        self.publish(review)

    def note_absence(self, review: Review) -> None:
        """Records what this stage did not do for the graph being compiled."""
        features = {subscribers(self.policy, kind): hooks for kind, hooks in _HOOKS.items()}
        features["the list of graph breaks"] = capture_hooks.BREAK_HOOKS
        if precompile.is_on():
            features["the defence against Dynamo's precompile cache"] = precompile.HOOKS
        for feature, hooks in features.items():
            if feature and (moved := [hook.path for hook in hooks if not hook.is_in_place]):
                reason = f"{feature} is off: torch {torch.__version__} has moved {moved[0]}"
                review.skipped("missing hook", Location(), reason)
        if not capture_hooks.is_tracing_for(self) and (names := subscribers(self.policy, *_HOOKS)):
            reason = "torch.compile was not given this backend itself, so nothing ran during capture"
            review.skipped("missing hook", Location(), f"{names} are off: {reason}")


def subscribers(policy: Policy, *kinds: type[Event]) -> str:
    return " and ".join(rule.name for rule in policy.rules if any(kind in rule.subscribes for kind in kinds))


def collect(flow: Flow, review: Review) -> tuple[list[TracedCopy], list[SkippedCast]]:
    """Takes what the stage left on the nodes of a finished graph, and returns the events that follow from it."""
    copies: dict[object, list[Value]] = defaultdict(list)
    skipped = []
    for node in flow.graph.nodes:
        if (earlier := node.meta.pop(_REVIEW, None)) is not None:
            review.matches += earlier.matches
            review.gaps += earlier.gaps
            skipped += [SkippedCast(flow.value(node))] if earlier.changes else []
            if (dtype := node.meta.pop(_DTYPE, None)) and review.policy.examine:
                keys = ((x.rule, x.filename, x.lineno) for x in earlier.findings)
                review.probes += [skipped_cast(key, node, dtype) for key in keys]
        if _COPY in node.meta:
            copies[node.meta.pop(_COPY)].append(flow.value(node))
    return [TracedCopy(clones[0], clones) for clones in copies.values()], skipped
