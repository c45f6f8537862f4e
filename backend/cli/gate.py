"""What the checking commands share: from a command's outcome to the baseline, the summary and the exit status."""

import argparse
import atexit
import contextlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TextIO

from fixed_inductor.cli.baseline import Baseline
from fixed_inductor.cli.config import Config, resolve
from fixed_inductor.cli.errors import UsageError
from fixed_inductor.cli.formats import FORMATS
from fixed_inductor.cli.summary import Outcome, Summary
from fixed_inductor.report import counted


class Command(ABC):
    """A command that looks for defects. It gets the shared flags, and supplies only an outcome."""

    name: str
    about: str
    #: The end of its line of usage.
    operands: str
    #: Whether `--check` is its default.
    always_checks = False

    @abstractmethod
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Adds the arguments that are its own."""

    @abstractmethod
    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        """Raises `UsageError` for a wrong argument."""

    def __call__(self, options: argparse.Namespace) -> int:
        """Returns the exit status."""
        config = resolve(options, always_checks=self.always_checks)
        baseline = config.baseline and Baseline(config.baseline, is_updated=config.update_baseline)
        # A script may change the directory, the environment and the streams.
        rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
        owns_stdout = config.format == "json" and config.output is None
        with _destination(config, rank) as destination:
            with _stdout_to_stderr() if owns_stdout else contextlib.nullcontext():
                outcome = self.examine(options, config)
            notes = _maintain(baseline, outcome, config, rank) if baseline else []
            new, known = baseline.split(outcome.findings) if baseline else (outcome.findings, [])
            summary = Summary(outcome, new, known, notes, rank, config.root)
            if config.diff and outcome.patch and not owns_stdout:
                sys.stdout.write(outcome.patch)
            destination.write(FORMATS[config.format](summary, config.diff and outcome.patch is None) + "\n")
            destination.flush()
        return outcome.exit_status or int(config.check and not summary.passes(strict=config.strict))


def _maintain(baseline: Baseline, outcome: Outcome, config: Config, rank: str | None) -> list[str]:
    """Updates the baseline if that was asked for. Returns what the user should know of it."""
    is_whole = outcome.count and not outcome.exit_status
    unseen = baseline.unseen(outcome.findings) if is_whole and rank is None else 0
    if not config.update_baseline:
        return [f"The baseline lists {counted(unseen, 'finding')} that this run did not have."] if unseen else []
    if not is_whole:
        return ["The baseline was not updated, because this run failed or checked nothing."]
    baseline.update(outcome.findings, only_adds=rank is not None)
    dropped = f", and {unseen} that this run did not have dropped" if unseen else ""
    return [f"{counted(len(outcome.findings), 'finding')} written to {baseline.path}{dropped}."]


def _destination(config: Config, rank: str | None) -> contextlib.AbstractContextManager[TextIO]:
    """Opened before the work starts, so that a bad path does not cost a whole run."""
    if (path := config.output) is None:
        return contextlib.nullcontext(sys.stderr if config.format == "text" else sys.stdout)
    if path.suffix == ".py" or path.name == "pyproject.toml":
        raise UsageError(f"--output would overwrite the source file {path}")
    if config.baseline is not None and path.resolve() == config.baseline.resolve():
        raise UsageError(f"--output would overwrite the baseline {path}")
    if rank is not None:
        path = path.parent / f"{path.stem}.rank{rank}{path.suffix}"
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Moves the descriptor too, for the sake of C code and child processes."""
    stdout, saved = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        atexit.register(os.dup2, 2, 1)  # It runs before the exit handlers of the script, which may print too.
