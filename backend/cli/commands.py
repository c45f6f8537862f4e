"""The command `fixed-inductor`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TextIO, get_args

from fixed_inductor.backend import Action
from fixed_inductor.cli import manual
from fixed_inductor.cli.script import MissingScript, run_as_main
from fixed_inductor.cli.summary import FORMATS, Summary
from fixed_inductor.passes.adapters.redirect import inductor_replaced_by
from fixed_inductor.patterns import builtin_rules
from fixed_inductor.recorder import Recorder
from fixed_inductor.report import printable


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        options = _parser().parse_args(argv)
        status: int = options.handler(options)
    except (_UsageError, MissingScript) as error:
        print(f"fixed-inductor: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`. Python would meet it again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    about = "Find and repair silent low-precision defects."
    parser = _Parser(prog="fixed-inductor", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{run,rules,rule}")

    about = "run a script with this backend wherever it asks for Inductor"
    usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    run = commands.add_parser("run", help=about, description=about, usage=usage, allow_abbrev=False)
    run.set_defaults(handler=_run)
    run.add_argument("--action", choices=get_args(Action), default="fix", help="what to do on a finding (default: fix)")
    for flag, about in ("--ignore", "rules to switch off"), ("--opt-in", "report-only rules that may also repair"):
        run.add_argument(flag, type=_names, action="extend", default=[], metavar="RULE,...", help=about)
    run.add_argument("--check", action="store_true", help="fail on any finding, or if nothing was compiled")
    run.add_argument("--diff", action="store_true", help="show the graph diff of each finding")
    run.add_argument("--format", choices=FORMATS, default="text", help="the summary's format (default: text)")
    run.add_argument("--output", type=Path, metavar="FILE", help="write the summary to a file")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    rules = commands.add_parser("rules", help="list the rules", allow_abbrev=False)
    rules.set_defaults(handler=_rules)
    rules.add_argument("--markdown", action="store_true", help="print the documentation of them all")

    rule = commands.add_parser("rule", help="explain one rule")
    rule.set_defaults(handler=_rule)
    rule.add_argument("name", metavar="NAME")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _rules(options: argparse.Namespace) -> int:
    print(manual.page(builtin_rules()) if options.markdown else manual.listing(builtin_rules()))
    return 0


def _rule(options: argparse.Namespace) -> int:
    rules = {rule.name: rule for rule in builtin_rules()}
    if options.name not in rules:
        raise _UsageError(f"unknown rule {options.name!r}; the rules are {', '.join(rules)}")
    print(manual.section(rules[options.name]))
    return 0


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise _UsageError("run needs a script, or -m and a module")
    try:
        backend = Recorder(options.action, options.ignore, options.opt_in)
    except ValueError as error:
        raise _UsageError(error) from None
    backend.warns = True  # A long run should not keep its repairs quiet until it ends.

    # The script may change the directory, the environment and the streams.
    rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
    root = Path(os.environ.get("GITHUB_WORKSPACE", ".")).absolute()
    with _destination(options, rank) as destination:
        owns_stdout = options.format == "json" and options.output is None
        with inductor_replaced_by(backend), _stdout_to_stderr() if owns_stdout else contextlib.nullcontext():
            status = run_as_main(command[0], command[1:], is_module=options.is_module)
        summary = Summary(backend.graphs, backend.findings, backend.not_analysed, status, rank, root)
        destination.write(FORMATS[options.format](summary, options.diff) + "\n")
        destination.flush()
    return status or int(options.check and not summary.passes_check)


def _destination(options: argparse.Namespace, rank: str | None) -> contextlib.AbstractContextManager[TextIO]:
    """Opened before the script runs, so that a bad path does not cost a whole run."""
    path: Path | None = options.output
    if path is None:
        return contextlib.nullcontext(sys.stderr if options.format == "text" else sys.stdout)
    if path.suffix == ".py":
        raise _UsageError(f"--output would overwrite the Python file {path}")
    if rank is not None:
        path = path.parent / f"{path.stem}.rank{rank}{path.suffix}"
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise _UsageError(f"cannot write to {path}: {error.strerror}") from None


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
