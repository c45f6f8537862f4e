"""`fixed-inductor lint`: the source of Triton kernels, with no launch and no import."""

import argparse
import dataclasses
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from fixed_inductor.cli.config import Config
from fixed_inductor.cli.errors import UsageError
from fixed_inductor.cli.gate import Command
from fixed_inductor.cli.summary import Outcome


class Lint(Command):
    name = "lint"
    about = "check the source of @triton.jit functions, without running or importing it"
    operands = "PATH|PACKAGE ..."
    always_checks = True

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("targets", nargs="+", metavar="PATH|PACKAGE", help="a file, a folder or a package")

    def examine(self, options: argparse.Namespace, config: Config) -> Outcome:
        if importlib.util.find_spec("triton") is None:
            raise UsageError("lint needs Triton, which is not installed")
        from fixed_inductor.passes.lint import lint

        files: dict[Path, str] = {}
        for root, base in map(_locate, options.targets):
            files |= {path: Path(os.path.relpath(path, base)).as_posix() for path in _python_files(root)}
        review, count, patch = lint(files, dataclasses.replace(config.backend, action="error").policy)
        findings = sorted(review.findings, key=lambda finding: (finding.filename, finding.lineno))
        nothing = "no @triton.jit function was read, so nothing was checked"
        return Outcome(findings, review.gaps, count, "function", nothing, patch=patch)


def _locate(target: str) -> tuple[Path, Path]:
    """A file or a folder, and the folder that a patch names it from."""
    if os.path.exists(target):
        path, here = Path(target).resolve(), Path.cwd()
        return path, here if path.is_relative_to(here) else path.parent
    top, *rest = target.replace("-", "_").split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None  # A dotted name would import its parents.
    for place in (spec.submodule_search_locations or filter(None, [spec.origin])) if spec else ():
        stem = Path(place).joinpath(*rest)
        for path in filter(Path.exists, (stem, Path(f"{stem}.py"))):
            return path, Path(place).parent
    raise UsageError(f"{target} is no file, folder or installed package")


def _python_files(root: Path) -> Iterator[Path]:
    """Hidden folders and virtual environments are not the project's."""
    if not root.is_dir():
        yield root
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(x for x in inner if not x.startswith(".") and not Path(folder, x, "pyvenv.cfg").exists())
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
