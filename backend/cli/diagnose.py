"""`fixed-inductor diagnose`: a script as it is, watched throughout, and shadowed in float64 for some of its steps."""

import argparse
import re
import sys
import time
from dataclasses import dataclass

from fixed_inductor.cli.config import Config
from fixed_inductor.cli.script import ScriptCommand
from fixed_inductor.cli.summary import Outcome
from fixed_inductor.measure.sanitizer.events import Event
from fixed_inductor.measure.sanitizer.session import diagnose_steps
from fixed_inductor.passes.review import Finding
from fixed_inductor.report import printable

_QUIET_SECONDS = 30


class Diagnose(ScriptCommand):
    name = "diagnose"
    about = "run a script beside a float64 shadow, and name the lines where the two part"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        about = "the steps to shadow, such as 1-3,500 or all or none (default: 1-3); the others are only watched"
        parser.add_argument("--steps", type=_Steps.parse, default="1-3", help=about)
        super().add_arguments(parser)

    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        log = _Log()
        with diagnose_steps(options.steps, config.backend.policy, log.step, log.event) as report:
            status = self.run_script(options)
        return Outcome(
            [Finding(x.kind, False, x.filename, x.lineno, _message(x), layers=x.count) for x in report.events],
            report.not_analysed,
            report.ops,
            unit="op",
            if_nothing="the script ran no op in its main thread, so nothing was checked",
            exit_status=status,
            events=report.events,
        )


def _message(event: Event) -> str:
    """As a finding's, with the notes where that has its outcome."""
    return "\n".join([event.problem, " ".join(map(printable, event.notes))])


@dataclass(frozen=True)
class _Steps:
    ranges: list[range]

    @classmethod
    def parse(cls, text: str) -> "_Steps":
        if text in ("all", "none"):
            return cls([range(sys.maxsize)] if text == "all" else [])
        ranges = []
        for part in text.split(","):
            found = re.fullmatch(r"\s*([1-9][0-9]*)(?:-([0-9]+))?\s*", part)
            if not found or not (steps := range(int(found[1]), int(found[2] or found[1]) + 1)):
                raise argparse.ArgumentTypeError(f"{part!r} is no step or range of steps, such as 1 or 5-8")
            ranges.append(steps)
        return cls(ranges)

    def __contains__(self, step: object) -> bool:
        return any(step in steps for steps in self.ranges)


class _Log:
    """Progress on stderr: each shadowed step, a watched one now and then, and each event when it is certain."""

    def __init__(self) -> None:
        self._step, self._was_shadowed, self._time = 0, True, time.monotonic()

    def step(self, number: int, is_shadowed: bool) -> None:
        if is_shadowed or self._was_shadowed or time.monotonic() - self._time > _QUIET_SECONDS:
            self._say(f"{'shadowing' if is_shadowed else 'watching'} step {number}")
        self._step, self._was_shadowed = number, is_shadowed

    def event(self, event: Event) -> None:
        self._say(f"step {self._step}: {event.filename}:{event.lineno}: [{event.kind}] {event.problem}")

    def _say(self, text: str) -> None:
        self._time = time.monotonic()
        print(f"fixed-inductor: {printable(text)}", file=sys.stderr, flush=True)
