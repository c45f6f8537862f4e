"""The command `fixed-inductor`."""

from fixed_inductor.cli.commands import main as main
