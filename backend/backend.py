"""The backend that users hold."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch.fx import GraphModule

from fixed_inductor.base import Action, BaseBackend, Settings
from fixed_inductor.base import DefectError as DefectError
from fixed_inductor.base import DefectWarning as DefectWarning
from fixed_inductor.measure.comparison import Verification
from fixed_inductor.measure.scanning import ScanResult, scan_with
from fixed_inductor.measure.verification import verify_with
from fixed_inductor.passes.adapters.redirect import Redirection
from fixed_inductor.passes.review import Finding, Gap, Review
from fixed_inductor.patterns import Rule
from fixed_inductor.report import format_finding, format_gap


class Observer(Protocol):
    """Is told what every `FixedInductor` in the process does, under `observed_by`."""

    def reviewed(self, review: Review) -> None: ...

    def received(self, gm: GraphModule) -> None: ...


_observers: list[Observer] = []


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class FixedInductor(BaseBackend):
    """A `torch.compile` backend: stock Inductor, after the rules have repaired the graph.

    Args:
        action: "fix" repairs and warns, "report" only warns, and "error" raises `DefectError`.
        ignore: The names of rules to switch off.
        opt_in: The names of report-only rules that may also repair.
        extra_rules: Rules of your own, which run after the built-in ones.
    """

    def __init__(
        self,
        action: Action = "fix",
        ignore: Iterable[str] = (),
        opt_in: Iterable[str] = (),
        *,
        extra_rules: Iterable[Rule] = (),
    ) -> None:
        super().__init__(Settings.checked(action, ignore, opt_in, extra_rules))

    def install(self) -> contextlib.AbstractContextManager["FixedInductor"]:
        """From now on, `torch.compile` takes "inductor", its default, to mean this backend, in every thread.

        In a `with` statement, that holds until the block ends. What was wrapped before or meanwhile keeps its backend.
        """
        return Redirection(self)

    def scan(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ScanResult:
        """`scan` with this backend's rules. The findings go to the result, and not to the backend."""
        return scan_with(self.settings, model, args, kwargs)

    def verify(self, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
        """`verify` with this backend's rules. It measures their repairs, whatever the action is."""
        return verify_with(self.settings, model, args, kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles the settings, so that a compiled model can be sent to another process. Findings stay here."""
        return "fixed_inductor" if self is fixed_inductor else (_restore, tuple(vars(self.settings).values()))

    def __repr__(self) -> str:
        return f"<FixedInductor action={self.settings.action!r}, {len(self._findings)} findings>"

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        for observer in _observers:
            observer.received(gm)
        return super()._compile(gm, example_inputs, **settings)

    def _accept(self, review: Review) -> None:
        for observer in _observers:
            observer.reviewed(review)
        news = self._keep(review.findings, review.gaps)
        reasons: list[Finding | Gap] = [*review.findings, *(gap for gap in review.gaps if gap.kind == "rule failure")]
        if self.settings.action == "error" and reasons:
            raise DefectError("\n\n".join(map(_format, reasons)))
        for item in filter(_is_alarming, news):
            # Python prints the line of source itself.
            warnings.warn_explicit(_format(item, source=False), DefectWarning, item.filename, item.lineno)


def _restore(action: Action, ignore: Iterable[str], opt_in: Iterable[str], rules: Iterable[Rule]) -> FixedInductor:
    return FixedInductor(action, ignore, opt_in, extra_rules=rules)


def _is_alarming(item: Finding | Gap) -> bool:
    """Graph breaks and custom ops are normal, and are only listed."""
    return isinstance(item, Finding) or item.kind in ("rule failure", "missing hook")


def _format(item: Finding | Gap, source: bool = True) -> str:
    return format_finding(item, source=source) if isinstance(item, Finding) else format_gap(item, source=source)


#: The backend with the default settings, which `backend="fixed_inductor"` names too.
fixed_inductor = FixedInductor()
