"""What the stages that read FX graphs share."""

from collections.abc import Collection

from torch.fx import Graph

from fixed_inductor.passes.driver import Check, log
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.graph.calls import spelling_of
from fixed_inductor.patterns.graph.dialect import Dialect
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.location import Location

# Ours, and torch's own, which move data and compute nothing.
_TRANSPARENT = ("fixed_inductor", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "inductor", "profiler")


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


def checks(review: Review) -> list[Check]:
    return [(rule, rule.anchors, rule.check) for rule in review.policy.rules]


def note_opaque_ops(joint: Flow, review: Review) -> None:
    """Reads the joint graph: a custom op that is still there has no decomposition and no visible kernel."""
    for value in joint:
        if value.node.op != "call_function":
            continue
        # A mutating op is wrapped in a higher-order op, as one of its first arguments.
        names = (spelling_of(x) for x in (value.node.target, *value.node.args[:2]) if callable(x))
        name = next((name for name in names if "::" in name), None)
        if name is not None and name.partition("::")[0] not in _TRANSPARENT:
            review.skipped("opaque op", value.frames[0], f"{name} is a custom op, whose implementation is not traced")
