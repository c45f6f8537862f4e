"""`fixed-inductor run`: a script, with this backend in Inductor's place."""

import argparse

from torch.fx import GraphModule

from fixed_inductor.backend import FixedInductor, observers
from fixed_inductor.cli.config import Config
from fixed_inductor.cli.script import ScriptCommand
from fixed_inductor.cli.summary import Outcome
from fixed_inductor.passes.adapters.redirect import inductor_replaced_by
from fixed_inductor.passes.review import Review
from fixed_inductor.recorder import Recorder


class Run(ScriptCommand):
    name = "run"
    about = "run a script with this backend wherever it asks for Inductor"

    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        settings, tally = config.backend, _Tally(config.backend)
        observers.append(tally)
        try:
            with inductor_replaced_by(FixedInductor(settings.action, settings.ignore, settings.opt_in)):
                status = self.run_script(options)
        finally:
            observers.remove(tally)
        nothing = "the script compiled nothing with Inductor in this process, so nothing was checked"
        return Outcome(tally.findings, tally.not_analysed, tally.graphs, if_nothing=nothing, exit_status=status)


class _Tally(Recorder):
    """Adds up the work of every backend in the process, also of those that the script names or makes."""

    def reviewed(self, review: Review) -> None:
        self._keep([finding for finding in review.findings if finding.rule not in self.settings.ignore], review.gaps)

    def received(self, gm: GraphModule) -> None:
        self.graphs += 1
