"""Prints values in the terms of the op table, so that the text is the same for every torch release."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.value import Value

_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}
#: Options that the type of the result shows, or that change no value.
_UNSHOWN = {"dtype", "target", "size", "shape", "input", "device", "layout", "pin_memory", "memory_format"}
_UNSHOWN |= {"requires_grad", "non_blocking", "_stacklevel"}


class Printer:
    """Numbers the values in the order in which they are first mentioned. An input keeps its name in the program."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def name(self, value: Value) -> str:
        while _is_idle_cast(value):
            value = value.operand
        if value.op is ops.NUMBER:
            return "size" if isinstance(value.example, torch.SymInt | torch.SymFloat) else repr(value.example)
        if value.input is not None:
            return re.sub(r"(?:^[LG]|(?<=\.)_(?:modules|parameters|buffers))\['(\w+)'\]", r"\1", value.input.name)
        return f"%{self._numbers.setdefault(value.position, len(self._numbers))}"

    def lines(self, values: Iterable[Value]) -> list[str]:
        typed = (x for x in values if x.dtype is not None or x.is_pointer or x.op is ops.STORE)
        shown = (x for x in typed if x.op is not ops.INPUT and not _is_idle_cast(x))
        return [self._statement(value) for value in shown]

    def _statement(self, value: Value) -> str:
        arguments = list(map(self.name, value.operands))
        options = {} if value.op is ops.CAST else value.options
        arguments += [f"{key}={self._option(x)}" for key, x in options.items() if x is not None and key not in _UNSHOWN]
        dtype = "ptr" if value.is_pointer else str(value.dtype).removeprefix("torch.")
        dtype = next((dtype.replace(long, short) for long, short in _SHORT.items() if dtype.startswith(long)), dtype)
        op = value.spelling if value.op in (ops.VIEW, ops.ROUND) else value.op  # These spellings differ in meaning.
        call = f"{op}({', '.join(arguments)})"
        return call if op is ops.STORE else f"{self.name(value)}: {dtype}{list(value.shape)} = {call}"

    def _option(self, option: Any) -> str:
        if isinstance(option, Value):
            return self.name(option)
        if isinstance(option, tuple) and len(option) == 1:  # The one argument of a `*dims`.
            return self._option(option[0])
        if isinstance(option, list | tuple):
            return f"[{', '.join(map(self._option, option))}]"
        if isinstance(option, slice):
            ends = ("" if end is None else self._option(end) for end in (option.start, option.stop, option.step))
            return ":".join(ends).removesuffix(":")
        return "..." if option is Ellipsis else repr(option)


def _is_idle_cast(value: Value) -> bool:
    return value.op is ops.CAST and value.dtype == value.operand.dtype


def listing(program: Iterable[Value]) -> str:
    """A whole graph or kernel."""
    printer, values = Printer(), list(program)
    lines = printer.lines(values)
    for output in (value for value in values if value.op is ops.OUTPUT):
        lines.append(f"return {', '.join(printer.name(x) for x in output.operands if output in x.users)}")
    return "\n".join(lines)


def excerpt(values: Iterable[Value]) -> str:
    """A few values, as the context lines of a diff."""
    return "\n".join(f" {line}" for line in Printer().lines(sorted({x for x in values if x.op is not ops.NUMBER})))
