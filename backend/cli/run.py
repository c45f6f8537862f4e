"""`fixed-inductor run`: a script, with this backend in Inductor's place."""

import argparse

from torch.fx import GraphModule

from fixed_inductor.backend import FixedInductor, observed_by
from fixed_inductor.cli.callers import Callers
from fixed_inductor.cli.config import Config
from fixed_inductor.cli.coverage import Coverage
from fixed_inductor.cli.script import ScriptCommand
from fixed_inductor.cli.summary import Outcome
from fixed_inductor.passes.adapters.module_calls import watched
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.location import Location, stacks_of
from fixed_inductor.recorder import Recorder

_FOR_EAGER_SCRIPTS = "For eager code, try `fixed-inductor scan` or `fixed-inductor diagnose` in place of `run`."


class Run(ScriptCommand):
    name = "run"
    about = "run a script with this backend wherever it asks for Inductor"

    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        settings, tally = config.backend, _Tally(config)
        backend = FixedInductor(settings.action, settings.ignore, settings.opt_in)
        with observed_by(tally), watched(tally.coverage, FixedInductor), backend.install():
            status = self.run_script(options)
        return Outcome(
            tally.findings,
            [*tally.coverage.gaps, *tally.not_analysed],
            tally.graphs,
            if_nothing="the script compiled nothing with Inductor in this process, so nothing was checked",
            exit_status=status,
            conclusion="" if tally.graphs else _FOR_EAGER_SCRIPTS,
            callers=tally.callers,
            module_calls=tally.coverage.calls,
        )


class _Tally(Recorder):
    """Adds up the work of every backend in the process, also of those that the script names or makes."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.backend)
        self.callers = Callers(config.root)
        self.coverage = Coverage(self.callers)

    def received(self, gm: GraphModule) -> None:
        self.graphs += 1
        self.callers.note(stacks_of(gm))
        self.coverage.received(gm)

    def reviewed(self, review: Review) -> None:
        findings = [finding for finding in review.findings if finding.rule not in self.settings.ignore]
        self.callers.note([Location(item.filename, item.lineno)] for item in self._keep(findings, review.gaps))
