"""The registry of operators that can produce a tensor in several layouts, each behind a flag."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

_DECLARED: dict[OpOverload, Mapping[str, tuple[int, ...]]] = {}


def declare_layouts(op: CustomOpDef | OpOverloadPacket | OpOverload, /, **outputs: int | tuple[int, ...]) -> None:
    """Declare which outputs each bool argument of `op` governs, so that unread ones can be switched off.

        declare_layouts(torch.ops.mylib.quantize, rowwise=(0, 1), columnwise=(2, 3))

    This is a promise that clearing a flag changes no output but its own, and that `op` returns the same number of
    outputs whatever the flags are. A second declaration for the same operator replaces the first.
    """
    overload = _overload(op)
    layouts = {flag: (where,) if isinstance(where, int) else tuple(where) for flag, where in outputs.items()}
    _check(overload, layouts)
    _DECLARED[overload] = MappingProxyType(layouts)


def declared_layouts() -> Mapping[OpOverload, Mapping[str, tuple[int, ...]]]:
    """A live, read-only view of the declarations: operator -> flag -> the output positions that it governs."""
    return MappingProxyType(_DECLARED)


def _overload(op: CustomOpDef | OpOverloadPacket | OpOverload) -> OpOverload:
    if isinstance(op, OpOverload):
        return op
    if isinstance(op, CustomOpDef):
        return op._opoverload
    if not isinstance(op, OpOverloadPacket):
        raise TypeError(f"expected a torch.library operator, got {type(op).__name__}")
    if len(names := op.overloads()) != 1:
        raise ValueError(f"{op} has several overloads; pass one of {names}")
    return getattr(op, names[0])


def _check(op: OpOverload, layouts: Mapping[str, tuple[int, ...]]) -> None:
    schema = op._schema
    flags = [argument.name for argument in schema.arguments if isinstance(argument.type, torch.BoolType)]
    if not layouts:
        raise ValueError(f"name at least one bool argument of {op}; it has {flags}")
    if schema.is_mutable:
        raise ValueError(f"{op} mutates its arguments, so an unread output does not show that a layout is unused")
    governed: set[int] = set()
    for flag, positions in layouts.items():
        if flag not in flags:
            raise ValueError(f"{op} has no bool argument {flag!r}; it has {flags}")
        if not positions:
            raise ValueError(f"{flag!r} governs no output of {op}")
        for position in positions:
            if position not in range(len(schema.returns)):
                raise ValueError(f"{flag!r} names output {position!r}, but {op} has {len(schema.returns)} outputs")
            if position in governed:
                raise ValueError(f"output {position} of {op} is named twice")
            governed.add(position)
