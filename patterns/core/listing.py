"""Prints values in the common vocabulary, so that the text is the same for every spelling and torch release."""

import difflib
import re
from collections.abc import Iterable

from torch.fx import Node

from fixed_inductor.patterns.core.flow import Change, Flow
from fixed_inductor.patterns.core.value import Number, Value
from fixed_inductor.patterns.core.walk import is_view

_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


class _Printer:
    """Numbers the values in the order in which they are first mentioned. An input keeps its name in the program."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def name(self, value: Value) -> str:
        while is_view(value) and value.op == "cast":
            value = value.operand
        if isinstance(value, Number):
            return repr(value)
        if value.op == "number":
            return "size"
        if value.input is not None:
            return re.sub(r"(?:^[LG]|(?<=\.)_(?:modules|parameters|buffers))\['(\w+)'\]", r"\1", value.input.name)
        return f"%{self._numbers.setdefault(value.node, len(self._numbers))}"

    def lines(self, values: Iterable[Value]) -> list[str]:
        shown = (v for v in values if v.tensor is not None and v.op != "input" and not (v.op == "cast" and is_view(v)))
        return [self._statement(value) for value in shown]

    def _statement(self, value: Value) -> str:
        operands = ", ".join(map(self.name, value.operands))
        dtype = str(value.dtype).removeprefix("torch.")
        dtype = next((dtype.replace(long, short) for long, short in _SHORT.items() if dtype.startswith(long)), dtype)
        return f"{self.name(value)}: {dtype}{list(value.shape)} = {value.op}({operands})"


def listing(flow: Flow) -> str:
    """The whole graph."""
    printer, output = _Printer(), flow.value(flow.graph.output_node())
    lines = printer.lines(flow)
    return "\n".join([*lines, f"return {', '.join(printer.name(x) for x in output.operands if output in x.users)}"])


def excerpt(values: Iterable[Value], dropped: Iterable[Value] = ()) -> str:
    """A few values as the context lines of a diff, followed by any that a repair drops."""
    printer = _Printer()
    context = printer.lines(sorted((v for v in set(values) if v.op != "number"), key=lambda value: value.node))
    return "\n".join([*(f" {line}" for line in context), *(f"-{line}" for line in printer.lines(dropped))])


def graph_diff(flow: Flow, change: Change) -> str:
    """The nodes that the latest change touched, before and after it, as the body of a unified diff."""
    printer, added, removed = _Printer(), set(change.added), set(change.removed)
    with flow.before(change):
        before = printer.lines(map(flow.value, sorted((removed | set(change.rewired)) - added)))
    after = printer.lines(map(flow.value, sorted((added | set(change.rewired)) - removed)))
    return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[3:])
