"""Runs the kernel rules on source files, with no launch, and makes a patch of their repairs."""

import difflib
from collections.abc import Mapping
from pathlib import Path

from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.stages.kernel import examine
from fixed_inductor.patterns.kernels.files import UNREADABLE, SourceFile
from fixed_inductor.patterns.kernels.rewrite import Rewritten
from fixed_inductor.patterns.kernels.source import UnreadableKernel
from fixed_inductor.patterns.kernels.supposed import supposed
from fixed_inductor.patterns.location import Location


def lint(files: Mapping[Path, str], policy: Policy) -> tuple[Review, int, str]:
    """The review, the number of functions in it, and the patch. `files` gives each path the name that it has there."""
    review, count, patch = Review(policy), 0, ""
    sources: dict[Path, SourceFile] = {}
    for path, name in files.items():
        try:
            source = sources[path] = sources[path] if path in sources else SourceFile(path, sources)
            functions = source.functions.values()
        except UNREADABLE as error:
            at = Location(str(path), getattr(error, "lineno", None) or 1)
            review.skipped("unreadable kernel", at, f"the file cannot be read: {error}")
            continue
        repairs = []
        for function in functions:
            try:
                kernel = supposed(function, source.statements)
                examine(kernel, review)
            except UnreadableKernel as error:
                review.skipped("unreadable kernel", function.location, str(error))
                continue
            count += 1
            # A helper has other callers, for which an edit may be wrong. It is patched if it has the defect by itself.
            repairs += [repaired] if (repaired := kernel.repaired) and not repaired.helpers else []
        patch += _diff(name, source.lines, repairs)
    return review, count, patch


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
