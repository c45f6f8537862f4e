"""Keeps a region of the graph in fp32, for every rule whose repair is more precision or more range."""

from collections.abc import Iterable

import torch

from fixed_inductor.patterns.core.edit import cast, ensure_editable, insert, repeat, substitute
from fixed_inductor.patterns.core.flow import CannotRepair
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.vocabulary import op_of, spelling_of
from fixed_inductor.patterns.core.walk import is_view
from fixed_inductor.patterns.core.writes import written

_FACTORIES = ("full", "arange", "linspace")
_ROUNDS = "fixed_inductor_rounds"


def widen(region: Iterable[Value]) -> None:
    """Computes each half-precision value of `region` in fp32, and rounds it only for readers outside the region.

    Every node keeps its place in the program, and every outside reader the dtype that it had. Regions that touch
    merge: one that reads a value rounded by another takes the fp32 value instead.
    """
    values = {value for value in region if value.op != "number"}
    values |= {value.operand for value in values if value.spelling == "getitem"}
    values |= {part for value in values if isinstance(value.example, list | tuple) for part in value.users}
    widening = _Widening()
    for value in sorted(values, key=lambda value: value.node):
        widening.add(value)
    for value, twin in widening.twins.items():
        if isinstance(value.example, torch.Tensor):
            _round_for_outside_readers(value, twin)


def unrounded(value: Value) -> Value | None:
    """The fp32 value that `value` is the rounding of, if it is the end of a widened region."""
    is_end = value.op == "cast" and _ROUNDS in value.node.meta and not value.flow.is_written(value.node)
    return value.operand if is_end else None


class _Widening:
    def __init__(self) -> None:
        self.twins: dict[Value, Value] = {}
        # Readers share an upcast, so that their gradients add up in fp32.
        self._upcasts: dict[tuple[Value, int], Value] = {}

    def add(self, value: Value) -> None:
        continues = any(operand in self.twins or unrounded(operand) for operand in value.operands)
        if not continues and (value.dtype not in HALF or is_view(value)):
            return
        ensure_editable(value)
        if is_view(value) and value.flow.is_written(value.node):
            raise CannotRepair("a view in the region is written in place")
        if written(value.node):
            raise CannotRepair("the region writes its result into an existing tensor")
        self.twins[value] = self._twin(value)

    def _twin(self, value: Value) -> Value:
        if op_of(spelling_of(value.node.target)) == "cast":  # Even one that is part of a decomposed op.
            dtype = torch.float32 if value.dtype in HALF else value.dtype
            twin = cast(value, self._known(value.operand) or value.operand, dtype, value.example.device)
            in_scope = value.flow.grad_scope(twin.node) == value.flow.grad_scope(value.node)
            return twin if in_scope else insert(value, torch.clone, twin)  # Under `no_grad`, a cast also detaches.
        operands = {i: self._wide(x, value) for i, x in enumerate(value.operands) if x.dtype in HALF or x in self.twins}
        names_dtype = value.node.kwargs.get("dtype") in HALF or (value.op in _FACTORIES and value.dtype in HALF)
        twin = repeat(value, operands, dtype=torch.float32) if names_dtype else repeat(value, operands)
        if value.op == "matmul":
            for node in value.flow.dialect.disable_autocast(twin.node):
                value.flow.add(node)
        return twin

    def _known(self, value: Value) -> Value | None:
        return self.twins.get(value) or unrounded(value)

    def _wide(self, operand: Value, reader: Value) -> Value:
        key = (operand, reader.flow.grad_scope(reader.node))
        if key not in self._upcasts:
            known = self._known(operand) or _earlier_upcast(operand, reader)
            self._upcasts[key] = known or cast(reader, operand, torch.float32)
        return self._upcasts[key]


def _earlier_upcast(operand: Value, reader: Value) -> Value | None:
    flow = reader.flow
    for user in operand.users:
        is_upcast = user.op == "cast" and user.dtype == torch.float32 and user.example.device == operand.example.device
        is_usable = user.node < reader.node and flow.grad_scope(user.node) == flow.grad_scope(reader.node)
        if is_upcast and is_usable and user.operand is operand and not flow.is_written(user.node):
            return user
    return None


def _round_for_outside_readers(value: Value, twin: Value) -> None:
    for reader in value.users:
        if reader.op == "cast" and reader.dtype == twin.dtype != value.dtype:
            substitute(reader, twin)
    rounded = cast(value, twin, value.dtype)
    if rounded is not twin:
        rounded.node.meta[_ROUNDS] = True
    value.flow.redirect(value.node, rounded.node)
