"""Turns the failures that reach a result into events, one for each root cause."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from fixed_inductor.measure.sanitizer.events import Event, Kind, Line, Site

_clock = itertools.count()


@dataclass(eq=False)
class Cause:
    """An op that failed. The program may yet absorb that, as a softmax does a mask's -inf."""

    kind: Kind
    site: Site
    origin: Site
    error: float
    problem: str
    #: The result was too large for its dtype, and nothing else was wrong.
    is_overflow: bool = False
    #: It explains what follows from it, but is no defect itself.
    is_excused: bool = False
    #: It has reached a result.
    is_confirmed: bool = False
    #: The loss of accuracy that led to this NaN or infinity, and is reported as its origin.
    follows: "Cause | None" = None
    time: int = field(default_factory=_clock.__next__)

    @property
    def is_non_finite(self) -> bool:
        return self.kind in ("nan", "infinity")

    @property
    def is_pending(self) -> bool:
        return not (self.is_confirmed or self.is_excused)


@dataclass
class _Entry:
    cause: Cause
    count: int = 0


class Ledger:
    """Its size is bounded by the lines of the program, however long that runs."""

    def __init__(self, on_event: Callable[[Event], None] | None = None) -> None:
        self._on_event = on_event
        self._lines: dict[Line, _Entry] = {}
        #: Overflows in a backward pass, which a loss scaler may still claim.
        self._held: dict[Line, _Entry] = {}

    def confirm(self, cause: Cause) -> None:
        if not cause.is_pending:
            return
        cause.is_confirmed = True
        if cause.is_overflow and cause.site.backward:
            self._held.setdefault(cause.site.line, _Entry(cause)).count += 1
        else:
            self._enter(cause, 1)

    def excuse_held(self) -> None:
        self._held.clear()

    def release_held(self) -> None:
        while self._held:
            entry = self._held.pop(next(iter(self._held)))
            self._enter(entry.cause, entry.count)

    def events(self, rule_for: Callable[[Cause], str | None]) -> list[Event]:
        entries = sorted(self._lines.values(), key=lambda entry: entry.cause.time)
        return [_event(entry, rule_for(entry.cause)) for entry in entries if not self._is_told(entry.cause)]

    def _enter(self, cause: Cause, count: int) -> None:
        entry = self._lines.setdefault(cause.site.line, _Entry(cause))
        is_new = not entry.count or cause.is_non_finite > entry.cause.is_non_finite
        if is_new or (cause.is_non_finite == entry.cause.is_non_finite and cause.time < entry.cause.time):
            entry.cause = cause
        entry.count += count
        if is_new and self._on_event and not self._is_told(cause):
            self._on_event(_event(entry, None))

    def _is_told(self, cause: Cause) -> bool:
        """Whether another line's event has the same root: it followed from this one, or amplified the same rounding."""
        others = [entry.cause for entry in self._lines.values() if entry.cause.site.line != cause.site.line]
        if not cause.is_non_finite and any(x.follows and x.follows.site.line == cause.site.line for x in others):
            return True
        earlier = (x for x in others if x.time < cause.time and x.origin.line == cause.origin.line)
        return any(x.kind == cause.kind or (x.is_non_finite and cause.is_non_finite) for x in earlier)


def _event(entry: _Entry, rule: str | None) -> Event:
    cause, site = entry.cause, entry.cause.site
    place = site.filename, site.lineno, site.op, site.module, site.backward
    return Event(cause.kind, *place, cause.error, cause.origin, cause.problem, entry.count, rule)
