"""Lists the ops in a graph whose insides no rule can read."""

from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.vocabulary import spelling_of

# Ours, and torch's own, which move data and compute nothing.
_TRANSPARENT = ("fixed_inductor", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "inductor", "profiler")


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
