"""What a rule says of a match, at any stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fixed_inductor.patterns.value import Value


@dataclass(frozen=True)
class Repair:
    """An edit, and a lower-case phrase that says what it does. It is kept only if the settings allow.

    As a verdict of its own it is an exact fusion of code that has no defect, and is only logged.
    """

    description: str
    apply: Callable[[], object]


@dataclass(frozen=True)
class Defect:
    """What a rule found. `remedy` is the repair, or a phrase that says why there is none."""

    at: Value
    problem: str
    remedy: Repair | str
    #: Other values whose source lines may carry the ignore comment.
    involves: Sequence[Value] = ()
    #: How to mend the source, where the rule's own advice does not fit.
    advice: str | None = None


@dataclass(frozen=True)
class LeftAlone:
    """A near miss: the shape is there, but one of the rule's exceptions holds. The reason is logged at DEBUG."""

    reason: str


#: None says that the match is not even close.
Verdict = Defect | Repair | LeftAlone | None
