"""What a rule is."""

import inspect
from collections.abc import Callable, Collection
from typing import ClassVar, Literal

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.facts import Facts, facts
from fixed_inductor.patterns.events import Event
from fixed_inductor.patterns.kernels import Kernel, KernelDefect
from fixed_inductor.patterns.pattern import Match, Pattern, Var
from fixed_inductor.patterns.value import Value
from fixed_inductor.patterns.verdicts import LeftAlone, Verdict


class Rule:
    """One kind of defect. A subclass's docstring is its documentation: a summary line, then Markdown.

    No method may change the program. A verdict holds the repair, and the driver decides whether to run it.
    """

    name: ClassVar[str]
    #: How to mend the source, as a lower-case phrase.
    advice: ClassVar[str]
    #: Whether the rule only reports until the backend's `opt_in` names it.
    opt_in: ClassVar[bool] = False
    #: What a finding's headroom is of: its own value, which may overflow, or what is divided by or put in a logarithm.
    fails_when: ClassVar[Literal["large", "small"] | None] = None

    #: The shape that `judge` is asked about, in graphs.
    pattern: ClassVar[Pattern | None] = None
    #: The shape that `judge_kernel` is asked about, in Triton kernels.
    kernel_pattern: ClassVar[Pattern | None] = None
    #: The kinds of event that `judge_event` is asked about.
    subscribes: ClassVar[Collection[type[Event]]] = ()

    def judge(self, match: Match, facts: Facts) -> Verdict:
        return None

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        return None

    def judge_event(self, event: Event, facts: Facts) -> Verdict:
        return None

    @property
    def anchors(self) -> Collection[str]:
        """The ops that `check` is called on. A rule that has no pattern sets both."""
        return vars(self).get("anchors") or (() if self.pattern is None else self.pattern.anchors)

    @anchors.setter
    def anchors(self, names: Collection[str]) -> None:
        vars(self)["anchors"] = names

    def check(self, value: Value) -> Verdict:
        """Judges one value of a graph."""
        return _first_verdict(self.pattern, self.judge, value)

    def check_kernel_value(self, value: Value) -> Verdict:
        """Judges one value of a kernel."""
        return _first_verdict(self.kernel_pattern, self.judge_kernel, value)

    def check_kernel(self, kernel: Kernel) -> list[KernelDefect]:
        """Judges a kernel as a whole, for a rule that has no `kernel_pattern`."""
        return []

    @property
    def mistakes(self) -> list[str]:
        """What is wrong with the names of ops in this rule."""
        patterns = [pattern for pattern in (self.pattern, self.kernel_pattern) if pattern is not None]
        anchors = [self.anchors] if isinstance(self.anchors, str) else self.anchors
        names = set(anchors).union(*(pattern.op_names for pattern in patterns))
        found = [mistake for name in sorted(names) if (mistake := ops.mistake_in(name))]
        found += ["anchors is a string, and not a tuple of them"] * isinstance(self.anchors, str)
        return found + ["a pattern has no op at its root" for pattern in patterns if isinstance(pattern, Var)]

    @property
    def documentation(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]


def _first_verdict(pattern: Pattern | None, judge: Callable[[Match, Facts], Verdict], value: Value) -> Verdict:
    """A pattern may match one value in several ways. A near miss counts only if none is a defect."""
    near_miss = None
    for match in pattern.matches_at(value) if pattern is not None else ():
        verdict = judge(match, facts)
        if isinstance(verdict, LeftAlone):
            near_miss = near_miss or verdict
        elif verdict is not None:
            return verdict
    return near_miss
