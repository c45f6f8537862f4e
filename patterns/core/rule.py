"""What a rule is."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.kernels import Kernel, KernelDefect


@dataclass(frozen=True)
class Repair:
    """An edit, and a lower-case phrase that says what it does. It runs only if the settings allow."""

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


class Rule:
    """One kind of defect. A subclass's docstring is its documentation: a summary line, then Markdown."""

    name: ClassVar[str]
    #: How to mend the source, as a lower-case phrase.
    advice: ClassVar[str]
    #: The ops that `check` is called on.
    anchors: ClassVar[Collection[str]] = ()
    #: Whether the rule only reports until the backend's `opt_in` names it.
    opt_in: ClassVar[bool] = False

    def check(self, value: Value) -> Defect | Repair | None:
        """Judges one value, and changes nothing. A bare `Repair` is an exact fusion, which is only logged."""
        return None

    def check_kernel(self, kernel: Kernel) -> list[KernelDefect]:
        """Judges the source of a user's Triton kernel."""
        return []

    @property
    def documentation(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]
