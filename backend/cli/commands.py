"""The command `fixed-inductor`."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fixed_inductor.cli import config, manual
from fixed_inductor.cli.diagnose import Diagnose
from fixed_inductor.cli.errors import UsageError
from fixed_inductor.cli.gate import Command
from fixed_inductor.cli.lint import Lint
from fixed_inductor.cli.run import Run
from fixed_inductor.cli.scan import Scan
from fixed_inductor.patterns import builtin_rules
from fixed_inductor.report import printable

_CHECKING: list[Command] = [Run(), Scan(), Diagnose(), Lint()]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        options = _parser().parse_args(argv)
        status: int = options.handler(options)
    except UsageError as error:
        print(f"fixed-inductor: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`. Python would meet it again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    about = "Find and repair silent low-precision defects."
    parser = _Parser(prog="fixed-inductor", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {importlib.metadata.version(parser.prog)}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for command in _CHECKING:
        about, usage = command.about, f"%(prog)s [options] {command.operands}"
        checking = commands.add_parser(command.name, help=about, description=about, usage=usage, allow_abbrev=False)
        checking.set_defaults(handler=command)
        config.add_flags(checking)
        command.add_arguments(checking)

    rules = commands.add_parser("rules", help="list the rules", allow_abbrev=False)
    rules.set_defaults(handler=_rules)
    rules.add_argument("--markdown", action="store_true", help="print the documentation of them all")

    rule = commands.add_parser("rule", help="explain one rule")
    rule.set_defaults(handler=_rule)
    rule.add_argument("name", metavar="NAME")
    return parser


def _rules(options: argparse.Namespace) -> int:
    print(manual.page(builtin_rules()) if options.markdown else manual.listing(builtin_rules()))
    return 0


def _rule(options: argparse.Namespace) -> int:
    rules = {rule.name: rule for rule in builtin_rules()}
    if options.name not in rules:
        raise UsageError(f"unknown rule {options.name!r}; the rules are {', '.join(rules)}")
    print(manual.section(rules[options.name]))
    return 0
