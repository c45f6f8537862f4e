"""Finds the `@triton.jit` functions of Python files, and what their global names mean, with no import but Triton's.

Parsing also reaches kernels for hardware that is not here, and runs none of the code that is checked.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType

import triton

from fixed_inductor.patterns.kernels.builder import is_tritons
from fixed_inductor.patterns.kernels.source import Function
from fixed_inductor.patterns.location import Location

#: What opening or parsing a file may raise. A null byte is a `ValueError` before Python 3.12.
UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError)


def read(helper: object) -> Function | None:
    """The `Reader` for these functions, which stand for themselves in a scope."""
    return helper if isinstance(helper, Function) else None


class SourceFile(Mapping[str, object]):
    """As a mapping, the global names that can be followed: Triton's, constants, and `@triton.jit` functions."""

    def __init__(self, path: Path, others: dict[Path, SourceFile]) -> None:
        """`others` holds the files that have been read so far. Raises one of `UNREADABLE`."""
        self.path, self._others = path, others
        self._data = path.read_bytes()
        #: With their endings as they are in the file.
        self.lines = io.StringIO(self._data.decode(), newline="").readlines()
        self._known: dict[str, object] = {}
        self._open: set[str] = set()

    @cached_property
    def statements(self) -> dict[ast.stmt, bool]:
        """In order and at any depth, each with whether it is global."""
        return dict(_statements(ast.parse(self._data, self.path), True))

    @cached_property
    def functions(self) -> dict[ast.FunctionDef, Function]:
        nodes = self.statements if b"jit" in self._data else ()
        found = (x for x in nodes if isinstance(x, ast.FunctionDef) and any(map(self._is_jit, x.decorator_list)))
        return {node: self._function(node) for node in found}

    def __getitem__(self, name: str) -> object:
        """Of several bindings, the last that can be followed counts, since a fallback tends to come last."""
        if name in self._known:
            return self._known[name]
        if name not in self._open:
            self._open.add(name)
            try:
                for statement, alias in reversed(self._bindings.get(name, [])):
                    with contextlib.suppress(LookupError, AttributeError, ImportError, *UNREADABLE):
                        return self._known.setdefault(name, self._bound_by(statement, alias))
            finally:
                self._open.remove(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._bindings if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def origins(self, expression: ast.expr) -> list[ast.expr]:
        """An expression of the host code, and all that a variable of its name is set to anywhere in the file."""
        found = [expression]
        for each in found:
            if isinstance(each, ast.Name):
                found += [x for x in self._assignments.get(each.id, ()) if x not in found]
        return found

    @cached_property
    def _assignments(self) -> dict[str, list[ast.expr]]:
        assignments = defaultdict(list)
        for node in self.statements:
            match node:
                case ast.Assign(targets=[target], value=value):
                    values = [value]
                case ast.For(target=target, iter=ast.Tuple(elts=values) | ast.List(elts=values)):
                    pass
                case _:
                    continue
            for name, part in (pair for value in values for pair in _unpacked(target, value)):
                assignments[name].append(part)
        return dict(assignments)

    @cached_property
    def _bindings(self) -> dict[str, list[tuple[ast.stmt, ast.alias | None]]]:
        """Imports and definitions count at any depth, and assignments outside of functions."""
        bindings = defaultdict(list)
        for node, is_global in self.statements.items():
            names: list[tuple[str, ast.alias | None]] = []
            match node:
                case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                    names = [(alias.asname or alias.name.partition(".")[0], alias) for alias in aliases]
                case ast.FunctionDef(name=name):
                    names = [(name, None)]
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    names = [(name, None)] if is_global else []
            for name, alias in names:
                bindings[name].append((node, alias))
        return dict(bindings)

    def _bound_by(self, statement: ast.stmt, alias: ast.alias | None) -> object:
        match statement:
            case ast.FunctionDef():
                return self.functions[statement]
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                return self._evaluate(value)
            case ast.Import() if alias and is_tritons(alias.name):
                return importlib.import_module(alias.name) if alias.asname else triton
            case ast.ImportFrom(module=str(module), level=0) if alias and is_tritons(module):
                found = getattr(importlib.import_module(module), alias.name, None)
                return importlib.import_module(f"{module}.{alias.name}") if found is None else found
            case ast.ImportFrom() if alias:
                return self._imported(statement)[alias.name]
        raise LookupError

    def _imported(self, statement: ast.ImportFrom) -> SourceFile:
        folders = self.path.parents[statement.level - 1 : statement.level] if statement.level else self.path.parents
        stems = (folder.joinpath(*(statement.module or "").split(".")) for folder in folders)
        for path in (path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()):
            if path not in self._others:
                self._others[path] = SourceFile(path, self._others)
            return self._others[path]
        raise LookupError

    def _evaluate(self, node: ast.expr) -> object:
        match node:
            case ast.Name(id=name):
                return self[name]
            case ast.Attribute(value=owner, attr=name) if isinstance(module := self._evaluate(owner), ModuleType):
                return getattr(module, name)
            case ast.Call(func=callee, args=[argument]) if self._evaluate(callee) is triton.language.constexpr:
                return self._evaluate(argument)
        if not isinstance(number := ast.literal_eval(node), int | float):
            raise LookupError
        return number

    def _is_jit(self, decorator: ast.expr) -> bool:
        callee = decorator.func if isinstance(decorator, ast.Call) else decorator
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            return ast.unparse(callee).endswith("jit") and self._evaluate(callee) is triton.jit
        return False

    def _function(self, node: ast.FunctionDef) -> Function:
        lines = self.lines[node.lineno - 1 : node.end_lineno]
        source = "".join(line.removeprefix(lines[0][: node.col_offset]).rstrip("\r\n") + "\n" for line in lines)
        return Function(node, source, Location(str(self.path), node.lineno), self)


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _unpacked(*pair)


def _statements(block: ast.AST, is_global: bool) -> Iterator[tuple[ast.stmt, bool]]:
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.stmt):
            yield node, is_global
        if isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from _statements(node, is_global and not isinstance(node, ast.FunctionDef | ast.ClassDef))
