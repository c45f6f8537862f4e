"""What the capture stage sees, and no finished graph shows. A rule lists the kinds that it `subscribes` to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fixed_inductor.patterns.value import Value


@dataclass(frozen=True)
class Event:
    value: Value


@dataclass(frozen=True)
class BorrowedCast(Event):
    """A cast of floats to the dtype that some integer tensor was seen to have. `value` is the cast."""

    #: That tensor, or None if it lies before a graph break.
    owner: Value | None
    #: Where a value comes from, if it is the result of a subgraph or an input of one.
    across: Callable[[Value], list[Value]]
    #: Whether an earlier attempt to trace this frame saw later code use the result as integers.
    is_used_as_integers: bool
    #: The repair: later code gets the floats, and sees their dtype.
    skip: Callable[[], None]


@dataclass(frozen=True)
class SkippedCast(Event):
    """In the finished graph, `value` stands where a `BorrowedCast` was skipped."""


@dataclass(frozen=True)
class DeepCopy(Event):
    """A `copy.deepcopy` of a state with tensors, which Dynamo would not trace. `value` is the copy of one of them."""

    #: The repair: the copy is traced, as one clone for each tensor.
    trace: Callable[[], None]


@dataclass(frozen=True)
class TracedCopy(Event):
    """In the finished graph, the clones that a traced `DeepCopy` made. `value` is the first."""

    clones: Sequence[Value]
