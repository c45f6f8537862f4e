"""Applies edits to a kernel's source, keeping its comments and layout."""

import ast
import difflib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import triton.language as tl

from fixed_inductor.patterns.kernels.source import Frame, Function, Site

_DTYPE_NAMES = {tl.float16: "float16", tl.bfloat16: "bfloat16", tl.float32: "float32"}


@dataclass(frozen=True)
class Edit:
    site: Site
    #: The new text, in which `{}` stands for the old.
    template: str


def name_dtype(site: Site, dtype: tl.dtype) -> Edit:
    """Replaces an expression that names a dtype."""
    return Edit(site, _spell(dtype, site.frame.function))


def convert(site: Site, dtype: tl.dtype) -> Edit:
    """Casts the result of an expression or of an augmented assignment."""
    cast = f".to({_spell(dtype, site.frame.function)})"
    if isinstance(site.node, ast.AugAssign):
        variable = ast.unparse(site.node.target)
        return Edit(site, f"{{}}; {variable} = {variable}{cast}")
    return Edit(site, f"{{}}{cast}" if isinstance(site.node, ast.Name | ast.Call) else f"({{}}){cast}")


def _spell(dtype: tl.dtype, function: Function) -> str:
    """A kernel whose module has no name for `triton.language` is given `tl` when it is rebuilt."""
    aliases = [name for name, value in function.scope.items() if value is tl]
    return f"{aliases[0] if aliases and 'tl' not in aliases else 'tl'}.{_DTYPE_NAMES[dtype]}"


@dataclass(frozen=True)
class Rewritten:
    """A function with edits applied."""

    original: Function
    name: str
    source: str
    #: Edited copies of helpers, which `source` calls by their new names.
    helpers: tuple["Rewritten", ...]

    @property
    def diff(self) -> str:
        start = self.original.location
        # Blank lines in front make the hunks' numbers those of the file.
        before, after = ([""] * (start.lineno - 1) + text.splitlines() for text in (self.original.source, self.source))
        lines = difflib.unified_diff(before, after, start.filename, "repaired", n=0, lineterm="")
        return "\n".join([*lines, *(helper.diff for helper in self.helpers)])


def rewrite(edits: Iterable[Edit]) -> Rewritten:
    """Applies one or more edits to the kernel that they are for. An edited helper is copied for that call alone."""
    templates = {edit.site: edit.template for edit in edits}
    frames = [site.frame for site in templates]
    frames += [call.frame for frame in frames for call in frame.callers]
    helpers = [(frame, frame.caller) for frame in dict.fromkeys(frames) if frame.caller]
    names = {frame: f"{frame.tree.name}_repaired_{index}" for index, (frame, _) in enumerate(helpers)}
    templates.update((call, names[frame]) for frame, call in helpers)

    def build(frame: Frame) -> Rewritten:
        name = names.get(frame, frame.tree.name)
        own = {site.node: template for site, template in templates.items() if site.frame is frame}
        source = _substitute(frame.function.source, own).replace(f" {frame.tree.name}", f" {name}", 1)
        return Rewritten(frame.function, name, source, tuple(build(f) for f, call in helpers if call.frame is frame))

    return build(next(frame for frame in frames if not frame.caller))


def _substitute(source: str, templates: Mapping[ast.expr | ast.stmt, str]) -> str:
    # Columns in a syntax tree count bytes.
    text = source.encode()
    starts = [0, 0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
    spans = [
        (starts[node.lineno] + node.col_offset, starts[node.end_lineno or 0] + (node.end_col_offset or 0), template)
        for node, template in templates.items()
    ]
    spans.sort(key=lambda span: (span[0], -span[1]))

    def render(position: int, stop: int) -> str:
        parts = []
        while spans and spans[0][1] <= stop:
            start, end, template = spans.pop(0)
            parts += [text[position:start].decode(), template.format(render(start, end))]
            position = end
        return "".join([*parts, text[position:stop].decode()])

    return render(0, len(text))
