"""What a checking command found, and what that comes to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fixed_inductor.cli.coverage import ModuleCalls
from fixed_inductor.measure.sanitizer.events import Event
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.patterns.location import Location
from fixed_inductor.report import counted, printable


@dataclass(frozen=True)
class Outcome:
    """All that a command supplies. The baseline, the formats and the exit status follow from it."""

    findings: Sequence[Finding]
    not_analysed: Sequence[Gap]
    #: How many units were analysed. With none, the check fails.
    count: int
    #: What was counted. Its plural is the count's key in JSON.
    unit: str = "graph"
    #: The headline if the count is 0.
    if_nothing: str = "nothing was checked"
    #: The script's own.
    exit_status: int = 0
    #: For a line in a library, the user's own line that led there.
    callers: Mapping[Location, Location] = field(default_factory=dict)
    #: Under `--diff`, it goes to stdout in place of each finding's diff. JSON has it as `patch`.
    patch: str | None = None
    module_calls: ModuleCalls | None = None
    #: The last line of the text.
    conclusion: str = ""
    #: Only `diagnose` has them. Its findings are the same events, with the kind as the rule.
    events: Sequence[Event] | None = None


@dataclass(frozen=True)
class Summary:
    """An outcome, set against the baseline."""

    outcome: Outcome
    #: The findings that the baseline does not list, and those that it does.
    findings: Sequence[Finding]
    accepted: Sequence[Finding]
    #: Sentences that follow the headline.
    notes: Sequence[str]
    #: None unless the process is one of several.
    rank: str | None
    #: What GitHub takes paths to be relative to.
    root: Path

    def passes(self, *, strict: bool) -> bool:
        gaps = [gap for gap in self.outcome.not_analysed if strict or gap.kind == "rule failure"]
        return self.outcome.count > 0 and not self.findings and not gaps

    @property
    def remarks(self) -> list[str]:
        """How much was analysed, and then the notes."""
        if (calls := self.outcome.module_calls) is None:
            return [*self.notes]
        total = calls.analysed + calls.eager
        share = f"{calls.analysed} of {counted(total, 'module call')} ({100 * calls.analysed // total}%)"
        return [f"Analysed {share}{'; the others ran eagerly' if calls.eager else ''}.", *self.notes]

    @property
    def verdict(self) -> str:
        if self.findings:
            return "findings"
        if not self.outcome.count:
            return "nothing compiled" if self.outcome.unit == "graph" else "nothing checked"
        if self.outcome.not_analysed or self.outcome.exit_status:
            return "incomplete"
        return "accepted" if self.accepted else "clean"

    @property
    def headline(self) -> str:
        outcome, new = self.outcome, "new " if self.accepted else ""
        units, repaired = counted(outcome.count, outcome.unit), sum(finding.fixed for finding in self.findings)
        noun, repairs = ("finding", f", {repaired} repaired") if outcome.events is None else ("event", "")
        text = {
            "findings": f"{counted(len(self.findings), new + noun)} in {units}{repairs}",
            "incomplete": f"no {new}{noun}s in the {units} analysed",
            "accepted": f"no new {noun}s in {units}",
            "clean": f"clean, no {noun}s in {units}",
        }.get(self.verdict, outcome.if_nothing)
        if self.accepted:
            text += f"; {len(self.accepted)} in the baseline"
        if outcome.count and outcome.not_analysed:
            text += f"; {counted(len(outcome.not_analysed), 'place')} not analysed"
        if outcome.exit_status:
            text += f"; the script ended with status {outcome.exit_status}"
        return f"fixed-inductor{'' if self.rank is None else f' (rank {printable(self.rank)})'}: {text}."
