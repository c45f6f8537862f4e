"""`diagnose`, and the form of it that shadows only some steps of a whole script."""

import contextlib
from collections.abc import Callable, Container, Iterator

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fixed_inductor.base import DEFAULTS
from fixed_inductor.measure.sanitizer.events import Diagnosis, Event
from fixed_inductor.measure.sanitizer.ledger import Ledger
from fixed_inductor.measure.sanitizer.mode import Sanitizer
from fixed_inductor.passes.adapters.inductor import graphs_compiled
from fixed_inductor.passes.review import Gap, Policy


def diagnose() -> contextlib.AbstractContextManager[Diagnosis]:
    """Runs the eager code of a `with` block beside a float64 shadow, and reports the lines where the two part.

    The program's results, random state and writes stay what they would have been. The report is filled in when the
    block ends, even by an exception. Only this thread is covered.
    """
    return _reporting(Sanitizer(Ledger()), DEFAULTS.policy)


@contextlib.contextmanager
def diagnose_steps(
    shadowed: Container[int],
    policy: Policy,
    on_step: Callable[[int, bool], None] | None = None,
    on_event: Callable[[Event], None] | None = None,
) -> Iterator[Diagnosis]:
    """Shadows some steps, counted from 1, and watches the others for a NaN or an infinity.

    `on_step` gets the number of each step as it begins, and whether it is shadowed. `on_event` gets an event as soon as
    it is certain.
    """
    sanitizer = Sanitizer(Ledger(on_event))
    steps = _Steps(sanitizer, shadowed, on_step)
    with register_optimizer_step_post_hook(steps.optimizer_has_stepped), _reporting(sanitizer, policy) as report:
        yield report


class _Steps:
    """A step ends with the first optimizer's. Before that, it ends when an outermost module is called again."""

    def __init__(self, sanitizer: Sanitizer, shadowed: Container[int], on_step: Callable[[int, bool], None] | None):
        self._sanitizer, self._shadowed, self._on_step = sanitizer, shadowed, on_step
        self._called: set[int] = set()
        self._leader: int | None = None
        sanitizer.sites.on_call = self._module_is_called
        self._begin(1)

    def optimizer_has_stepped(self, optimizer: object, *arguments: object) -> None:
        if self._leader is None:
            self._leader, self._number, self._sanitizer.sites.on_call = id(optimizer), 1, None
        if id(optimizer) == self._leader:
            self._begin(self._number + 1)

    def _module_is_called(self, module: nn.Module) -> None:
        if id(module) in self._called:
            self._begin(self._number + 1)
        self._called.add(id(module))

    def _begin(self, number: int) -> None:
        self._number, is_shadowed = number, number in self._shadowed
        self._called.clear()
        if self._sanitizer.is_shadowing and not is_shadowed:
            self._sanitizer.judge.stop_shadowing()
        self._sanitizer.is_shadowing = is_shadowed
        if self._on_step:
            self._on_step(number, is_shadowed)


@contextlib.contextmanager
def _reporting(sanitizer: Sanitizer, policy: Policy) -> Iterator[Diagnosis]:
    report, judge, graphs = Diagnosis(), sanitizer.judge, graphs_compiled()
    try:
        with sanitizer.active():
            yield report
    finally:
        for shadow in judge.shadows:
            judge.leaves(shadow)
        judge.shadows.clear()
        judge.ledger.release_held()
        report.events = judge.ledger.events(lambda cause: sanitizer.tape.rule_for(cause.site, cause.origin, policy))
        report.not_analysed = list(sanitizer.gaps.values())
        if site := judge.foreign_nan:
            reason = f"{site.op} was given a NaN that no op was seen to make, as in data or a checkpoint"
            report.not_analysed.append(Gap("out of reach", site.filename, site.lineno, reason))
        if graphs_compiled() > graphs:
            reason = "the program uses torch.compile, and the kernels that this generates are out of sight"
            report.not_analysed.append(Gap("out of reach", "<unknown>", 0, reason))
        report.layers, report.ops = sanitizer.layers, sanitizer.ops
