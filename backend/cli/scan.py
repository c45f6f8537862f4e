"""`fixed-inductor scan`: a script as it is, with a scan before the first call of each model and optimizer."""

import argparse
import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fixed_inductor.base import DefectWarning, Settings
from fixed_inductor.cli.config import Config
from fixed_inductor.cli.script import ScriptCommand
from fixed_inductor.cli.summary import Outcome
from fixed_inductor.measure.evidence import manifest_first, worse
from fixed_inductor.measure.scanning import scan_with
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.recorder import NOTHING_COMPILED
from fixed_inductor.report import describe_error, format_conclusion, printable


class Scan(ScriptCommand):
    name = "scan"
    about = "run a script as it is, and run the rules on the first call of each of its models and optimizers"

    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        calls = _FirstCalls(config.backend)
        with calls.intercepted():
            status = self.run_script(options)
        findings = manifest_first(calls.findings.values())
        return Outcome(
            findings,
            list(calls.gaps),
            calls.count,
            unit="call",
            if_nothing="no module or optimizer was scanned in the script's main thread, so nothing was checked",
            exit_status=status,
            conclusion=format_conclusion(findings, list(calls.gaps)) if findings else "",
        )


class _FirstCalls:
    """A scan puts back all that it changes, so the call that follows it is the one that the script meant."""

    def __init__(self, settings: Settings) -> None:
        self.findings: dict[tuple[str, str, int], Finding] = {}
        self.gaps: dict[Gap, None] = {}
        self.count = 0
        self._settings, self._thread = settings, threading.get_ident()
        self._seen: set[object] = set()
        self._depth = 0
        self._original = nn.Module.__call__

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        """Torch's hook for all modules is not given the keyword arguments, so this wraps the call itself."""

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_outermost:
                return self._original(module, *args, **kwargs)
            # A module without parameters, such as a loss, may be made anew for each call.
            weight, caller = next(module.parameters(), None), sys._getframe(1)
            key = type(module), (caller.f_code, caller.f_lineno) if weight is None else id(weight)
            with self._nested():
                self._scan_once(key, type(module).__name__, module, args, kwargs)
                return self._original(module, *args, **kwargs)

        with _calls_through(call), register_optimizer_step_pre_hook(self._before_step):
            yield

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._is_outermost:
            self._scan_once(id(optimizer), f"{type(optimizer).__name__}.step", optimizer.step, args[1:], kwargs)

    @property
    def _is_outermost(self) -> bool:
        """Not so a module that checkpointing calls again in the backward pass."""
        return not self._depth and threading.get_ident() == self._thread and torch._C._current_graph_task_id() < 0

    def _scan_once(
        self, key: object, name: str, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if key in self._seen:
            return
        self._seen.add(key)
        print(f"fixed-inductor: scanning {printable(name)}", file=sys.stderr, flush=True)
        try:
            # Dynamo must not trace the wrapper, whose lines would pass for the user's.
            with self._nested(), _calls_through(self._original), warnings.catch_warnings():
                warnings.simplefilter("ignore", DefectWarning)
                result = scan_with(self._settings, model, args, kwargs)
        except Exception as error:  # If the script's own call fails too, that tells the rest.
            self.gaps[Gap("out of reach", "<unknown>", 0, f"the scan of {name} raised {describe_error(error)}")] = None
            return
        self.count += 1
        self.gaps |= dict.fromkeys(gap for gap in result.not_analysed if gap != NOTHING_COMPILED)
        if NOTHING_COMPILED in result.not_analysed:
            self.gaps[Gap("out of reach", "<unknown>", 0, f"Dynamo traced nothing of {name}")] = None
        for finding in result:
            known = self.findings.get(line := (finding.rule, finding.filename, finding.lineno), finding)
            self.findings[line] = dataclasses.replace(known, evidence=worse(known.evidence, finding.evidence))

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


@contextlib.contextmanager
def _calls_through(call: Callable[..., Any]) -> Iterator[None]:
    previous, nn.Module.__call__ = nn.Module.__call__, call  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = previous  # type: ignore[method-assign]
