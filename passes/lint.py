"""Runs the kernel rules on source files, with no launch, and makes a patch of their repairs."""

import difflib
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.stages.kernel import examine
from fixed_inductor.patterns.kernels.files import UNREADABLE, SourceFile
from fixed_inductor.patterns.kernels.rewrite import Rewritten
from fixed_inductor.patterns.kernels.source import Function, UnreadableKernel
from fixed_inductor.patterns.kernels.supposed import supposed
from fixed_inductor.patterns.location import Location


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace outlives the young generations, and each full collection would walk all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def lint(files: Mapping[Path, str], policy: Policy) -> tuple[Review, int, str]:
    """The review, the number of functions in it, and the patch. `files` gives each path the name that it has there."""
    review, count, patch = Review(policy), 0, ""
    imported: dict[Path, SourceFile] = {}
    for path, name in files.items():
        functions, diff = _lint_file(path, name, imported, review)
        count, patch = count + functions, patch + diff
        gc.collect(1)  # Its syntax tree, unless another file has imported it.
    return review, count, patch


def _lint_file(path: Path, name: str, imported: dict[Path, SourceFile], review: Review) -> tuple[int, str]:
    try:
        source = imported[path] if path in imported else SourceFile(path, imported)
        functions = source.functions.values()
    except UNREADABLE as error:
        at = Location(str(path), getattr(error, "lineno", None) or 1)
        review.skipped("unreadable kernel", at, f"the file cannot be read: {error}")
        return 0, ""
    repairs = []
    for function in functions:
        try:
            repairs.append(_repaired(function, source, review))
        except UnreadableKernel as error:
            review.skipped("unreadable kernel", function.location, str(error))
        gc.collect(0)  # Its traces.
    # A helper has other callers, for which an edit may be wrong. It is patched if it has the defect by itself.
    return len(repairs), _diff(name, source.lines, [x for x in repairs if x and not x.helpers])


def _repaired(function: Function, source: SourceFile, review: Review) -> Rewritten | None:
    kernel = supposed(function, source)
    examine(kernel, review)
    return kernel.repaired


def _diff(name: str, lines: list[str], repairs: list[Rewritten]) -> str:
    """Lines that no repair touches keep their bytes, and the others their indent and ending."""
    patched = list(lines)
    for repair in reversed(repairs):
        start = repair.original.location.lineno - 1
        head, old, new = lines[start], repair.original.source.split("\n"), repair.source.split("\n")
        indent = head[: len(head) - len(head.lstrip(" \t"))]
        for kind, i, j, k, m in reversed(difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()):
            if kind != "equal":
                endings = [_ending(head)] * (m - k - 1) + [_ending(lines[start + j - 1])]
                patched[start + i : start + j] = [indent + x + end for x, end in zip(new[k:m], endings, strict=False)]
    hunks = difflib.unified_diff(lines, patched, f"a/{name}\t", f"b/{name}\t")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks)


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
