"""`scan`: the findings of every rule, with no code generation."""

import contextlib
import dataclasses
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule

from fixed_inductor.base import DEFAULTS, DefectWarning, Settings
from fixed_inductor.measure.evidence import Examiner
from fixed_inductor.measure.trial import Trial
from fixed_inductor.passes.adapters.isolation import compiled_apart, one_at_a_time
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.recorder import Recorder
from fixed_inductor.report import format_gap, format_report


class ScanResult(list[Finding]):
    """A list of findings. An empty one means clean only if `not_analysed` is empty too. `print` gives a report."""

    def __init__(self, findings: Iterable[Finding] = (), not_analysed: Iterable[Gap] = ()) -> None:
        super().__init__(findings)
        self.not_analysed = list(not_analysed)

    def __repr__(self) -> str:
        findings = super().__repr__()
        return f"ScanResult({findings}, not_analysed={self.not_analysed})" if self.not_analysed else findings

    def __str__(self) -> str:
        return "\n\n".join(format_report(self, self.not_analysed))


def scan(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ScanResult:
    """Calls `model(*args, **kwargs)` once, and returns the defects in the code that the call reaches.

    A hand-written backward is analysed if gradients are enabled and an input of it requires one. The model, its inputs
    and the random state are left as they were. If some code could not be analysed, there is one `DefectWarning`.
    """
    return scan_with(DEFAULTS, model, args, kwargs)


def scan_with(
    settings: Settings, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ScanResult:
    scanner = Scanner(settings)
    with (
        one_at_a_time(),
        Trial(model, args, kwargs).inputs() as (args, kwargs),
        compiled_apart(model, scanner) as run,
        _launches_skipped(scanner.examiner),
    ):
        run(*args, **kwargs)
    result = ScanResult(scanner.findings, scanner.not_analysed)
    if gaps := result.not_analysed:
        message = f"The scan is incomplete: its not_analysed lists {len(gaps)}. The first:\n{format_gap(gaps[0])}"
        warnings.warn(message, DefectWarning, stacklevel=3)
    return result


def _launches_skipped(examiner: Examiner) -> contextlib.AbstractContextManager[None]:
    """What follows a kernel that did not run reads uninitialised memory, which is no evidence."""
    if importlib.util.find_spec("triton") is None:
        return contextlib.nullcontext()
    from fixed_inductor.passes.adapters.dry_launches import launches_without_a_gpu

    return launches_without_a_gpu(lambda *args, **kwargs: examiner.stop())


class Scanner(Recorder):
    """Tries every repair, so that the code behind a defect is analysed too."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(dataclasses.replace(settings, action="error", opt_in=frozenset(settings.rule_names)))
        self.examiner = Examiner()
        self._pipeline.policy = dataclasses.replace(self._pipeline.policy, examine=self.examiner)

    @property
    def findings(self) -> list[Finding]:
        return self.examiner.with_evidence(super().findings)

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return self._pipeline.analyse(gm, example_inputs)
