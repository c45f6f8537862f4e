"""Applies edits to a kernel's source, keeping its comments and layout."""

import ast
import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fixed_inductor.patterns.kernels.source import Frame, Function, Site
from fixed_inductor.patterns.value import CannotRepair

_PRIMARY = (ast.Name, ast.Call, ast.Attribute, ast.Subscript)
#: A place in a template that is not a whole argument of a call.
_OPERAND = re.compile(r"(?<!\()(?<!, )\{\}|\{\}(?![,)])")


@dataclass(frozen=True)
class Edit:
    site: Site
    #: The new text, in which `{}` stands for the old.
    template: str
    #: Whether it only spells out what the expression meant before, so that any other edit of it takes its place.
    is_neutral: bool = False
    #: Whether its text is no expression, so that no other edit can wrap it.
    is_last: bool = False

    @property
    def replaces(self) -> bool:
        return "{}" not in self.template


def wrap(site: Site, template: str) -> Edit:
    """Applies a template to an expression, or to the result of an augmented assignment."""
    template = in_scope(template, site)
    if isinstance(site.node, ast.AugAssign):
        variable = ast.unparse(site.node.target)
        return Edit(site, f"{{}}; {variable} = {template.replace('{}', variable)}")
    if not isinstance(site.node, _PRIMARY):
        template = _OPERAND.sub("({})", template)
    is_primary = isinstance(ast.parse(template.replace("{}", "x"), mode="eval").body, _PRIMARY)
    return Edit(site, template if is_primary else f"({template})")


def in_scope(text: str, site: Site) -> str:
    """A kernel whose module has no name for `triton.language` is given `tl` when it is rebuilt."""
    scope = site.frame.function.scope
    if getattr(scope.get("tl"), "__name__", None) == "triton.language":
        return text
    aliases = [name for name, value in scope.items() if getattr(value, "__name__", None) == "triton.language"]
    return re.sub(r"\btl\.", f"{aliases[0]}.", text) if aliases else text


def _compose(edits: list[Edit]) -> str:
    """One template for all the edits of an expression. Each wraps those before it."""
    edits = [edit for edit in edits if not edit.is_neutral] or edits
    edits.sort(key=lambda edit: (not edit.replaces, edit.is_last))
    templates = list(dict.fromkeys(edit.template for edit in edits))
    if any("{}" not in template for template in templates[1:]):
        raise CannotRepair("another repair replaces the same expression of the kernel")
    return functools.reduce(lambda inner, outer: outer.replace("{}", inner), templates)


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
    by_site: dict[Site, list[Edit]] = {}
    for edit in edits:
        by_site.setdefault(edit.site, []).append(edit)
    templates = {site: _compose(own) for site, own in by_site.items()}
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
            inner = render(start, end)
            if "{}" not in template and inner != text[start:end].decode():
                raise CannotRepair("another repair edits a part of an expression that this one replaces")
            parts += [text[position:start].decode(), template.replace("{}", inner)]
            position = end
        return "".join([*parts, text[position:stop].decode()])

    return render(0, len(text))
