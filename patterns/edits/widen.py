"""Keeps a region of the graph in fp32, for every rule whose repair is more precision or more range."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.paths import is_view, readers
from fixed_inductor.patterns.edits.replace import cast, editable, in_graph, insert, redirect, repeat, substitute
from fixed_inductor.patterns.graph.calls import op_of
from fixed_inductor.patterns.graph.writes import written
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import HALF, CannotRepair, Value

_ROUNDS = "fixed_inductor_rounds"


def widen(region: Iterable[Value]) -> None:
    """Computes each half-precision value of `region` in fp32, and rounds it only for readers outside the region.

    Every node keeps its place in the program, and every outside reader the dtype that it had. Regions that touch
    merge: one that reads a value rounded by another takes the fp32 value instead. The region grows where its elements
    would otherwise meet their own rounded copies.
    """
    values = {value for value in region if not value.is_number and value.op not in (ops.INPUT, ops.MUTATED)}
    values |= set(_other_ways(values))
    values |= {value.operand for value in values if value.spelling == "getitem"}
    values |= {part for value in values if isinstance(value.example, list | tuple) for part in value.users}
    widening = _Widening()
    for value in sorted(values):
        widening.add(value)
    for value, twin in widening.twins.items():
        if isinstance(value.example, torch.Tensor):
            _round_for_outside_readers(value, twin)


def _other_ways(region: set[Value]) -> Iterator[Value]:
    """The moves by which elements come back into the region, and the steps that hold them against a selection.

    `x == x.max()` needs the same numbers on both sides. Rounding both is not enough: Inductor skips one that it fuses.
    """

    def hands_on(step: Value) -> bool:
        is_part = step.has(Trait.MOVES | Trait.PICKS) or step.op is ops.GETITEM
        return is_part and step.dtype in (*HALF, None) and not (step in region or step.is_written or step.obstacle)

    uses = [use for value in region if value.dtype in HALF for use in readers(value, hands_on)]
    yield from (step for reader, steps in uses if reader in region for step in steps)
    if not any(_selects(step) for _, steps in uses for step in steps):
        return
    ways = Counter(reader for reader, _ in uses)
    for reader, steps in uses:
        is_wide = any(x.dtype == torch.float32 and x.shape == reader.shape for x in (reader, *reader.operands))
        is_elementwise = reader.op is ops.CAST or reader.has(Trait.ELEMENTWISE)
        if (is_wide or ways[reader] > 1) and is_elementwise and not reader.obstacle:
            yield from (*steps, reader)


def _selects(step: Value) -> bool:
    if step.has(Trait.PICKS):
        return step.has(Trait.REDUCES)
    return step.has(Trait.MOVES) and step.dtype in HALF and step.op is not ops.WHERE and step.numel < step.operand.numel


def _unrounded(value: Value) -> Value | None:
    """The fp32 value that `value` is the rounding of, if it is the end of a widened region."""
    is_end = value.op is ops.CAST and _ROUNDS in in_graph(value).node.meta and not value.is_written
    return value.operand if is_end else None


class _Widening:
    def __init__(self) -> None:
        self.twins: dict[Value, Value] = {}
        # Readers share an upcast, so that their gradients add up in fp32.
        self._upcasts: dict[tuple[Value, int], Value] = {}

    def add(self, value: Value) -> None:
        continues = any(map(self._known, value.operands))
        if not continues and (value.dtype not in HALF or is_view(value)):
            return
        if is_view(value) and value.is_written:
            raise CannotRepair("a view in the region is written in place")
        if written(editable(value).node):
            raise CannotRepair("the region writes its result into an existing tensor")
        self.twins[value] = self._twin(value)

    def _twin(self, value: Value) -> Value:
        value = in_graph(value)
        if op_of(value.node.target) is ops.CAST:  # Even one that is part of a decomposed op.
            dtype = torch.float32 if value.dtype in HALF else value.dtype
            twin = cast(value, self._known(value.operand) or value.operand, dtype, value.device)
            is_apart = twin.grad_scope != value.grad_scope or twin.is_written  # Under `no_grad`, a cast also detaches.
            return insert(value, torch.clone, twin) if is_apart else twin
        operands = {i: self._wide(x, value) for i, x in enumerate(value.operands) if x.dtype in HALF or x in self.twins}
        names_dtype = value.option("dtype") in HALF or (value.has(Trait.FACTORY) and value.dtype in HALF)
        twin = repeat(value, operands, dtype=torch.float32) if names_dtype else repeat(value, operands)
        if value.has(Trait.CONTRACTS):
            for node in value.flow.dialect.disable_autocast(in_graph(twin).node):
                value.flow.add(node)
        return twin

    def _known(self, value: Value) -> Value | None:
        return self.twins.get(value) or _unrounded(value)

    def _wide(self, operand: Value, reader: Value) -> Value:
        key = (operand, reader.grad_scope)
        if key not in self._upcasts:
            known = self._known(operand) or _earlier_upcast(operand, reader)
            self._upcasts[key] = known or cast(reader, operand, torch.float32)
        return self._upcasts[key]


def _earlier_upcast(operand: Value, reader: Value) -> Value | None:
    for user in operand.users:
        is_upcast = user.op is ops.CAST and user.dtype == torch.float32 and user.device == operand.device
        if is_upcast and user < reader and user.grad_scope == reader.grad_scope and not user.is_written:
            return user
    return None


def _round_for_outside_readers(value: Value, twin: Value) -> None:
    for reader in value.users:
        if reader.op is ops.CAST and reader.dtype == twin.dtype != value.dtype:
            substitute(reader, twin)
    rounded = cast(value, twin, value.dtype)
    if rounded is not twin:
        in_graph(rounded).node.meta[_ROUNDS] = True
    elif value.is_written or not twin.is_inserted:  # It had memory of its own.
        rounded = insert(value, torch.clone, twin)
    redirect(value, rounded)
