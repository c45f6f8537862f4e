"""Keeps a region of the graph in fp32, for every rule whose repair is more precision or more range."""

from collections.abc import Iterable, Mapping

import torch

from fixed_inductor.lowering.rounding import firm_cast
from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.paths import is_view, origin, readers, trail
from fixed_inductor.patterns.edits.replace import cast, editable, in_graph, insert, redirect, repeat, substitute
from fixed_inductor.patterns.graph.calls import op_of
from fixed_inductor.patterns.graph.writes import written
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import HALF, CannotRepair, Value, reach

_ROUNDS = "fixed_inductor_rounds"
_RANKINGS = tuple(map(ops.named, ("kthvalue", "cummax", "cummin", "mode")))


def widen(region: Iterable[Value]) -> None:
    """Computes each half-precision value of `region` in fp32, and rounds it only for readers outside the region.

    Every node keeps its place in the program, and every outside reader the dtype that it had. Regions that touch
    merge: one that reads a value rounded by another takes the fp32 value instead. The region grows where its elements
    would otherwise meet their own rounded copies.
    """
    values = {value for value in region if not value.is_number and value.op not in (ops.INPUT, ops.MUTATED)}
    values |= _detours(values)
    sources = [trail(operand, _shares_memory) for value in values for operand in value.operands]
    values |= {view for base, *views in sources if _unrounded(base) for view in views}
    values |= {value.operand for value in values if value.spelling == "getitem"}
    values |= {part for value in values if isinstance(value.example, list | tuple) for part in value.users}
    widening = _Widening()
    for value in sorted(values):
        widening.add(value)
    for value in widening.twins:  # Outside readers keep their views, which so still share memory with their base.
        if isinstance(value.example, torch.Tensor) and not _shares_memory(value):
            _round_for_outside_readers(value, widening.twins)


def _shares_memory(value: Value) -> bool:
    """A view of a tensor. The `values` of a `topk` read as a view too, and have memory of their own."""
    return is_view(value) and (value.operand.op is ops.VIEW or not isinstance(value.operand.example, list | tuple))


def _hands_on(step: Value) -> bool:
    """Whether each element of the result is one of an operand, up to its sign, and so may be compared with that."""
    is_part = step.has(Trait.MOVES | Trait.PICKS) or step.op in (ops.GETITEM, ops.ABS, ops.NEG, *_RANKINGS)
    return is_part and step.dtype in (*HALF, None)


def _detours(region: set[Value]) -> set[Value]:
    """The steps by which elements leave the region and come back into it, as in `x / x.abs().max()`."""

    def later(value: Value) -> Iterable[Value]:
        return (x for x in value.users if _hands_on(x) and not (x in region or x.is_written or x.obstacle))

    outside = set(reach([value for value in region if value.dtype in HALF], later)) - region
    return set(reach([*region], lambda value: outside.intersection(value.operands))) - region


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
            # Under `no_grad` a cast also detaches, unless it changes nothing.
            is_apart = twin.is_written or (twin.requires_grad and not value.requires_grad)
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


def _round_for_outside_readers(value: Value, twins: Mapping[Value, Value]) -> None:
    """All of them get the same numbers: the fp32 ones if each would widen the value, or else the rounded ones."""
    twin = twins[value]
    uses = readers(value, lambda step: step in twins and _shares_memory(step))
    outside = [(reader, twins[steps[-1]]) for reader, steps in uses if reader not in twins]
    if any(reader.spelling == "as_strided" and is_view(reader.operand) for reader, _ in outside):
        raise CannotRepair("as_strided reads the memory around a view in the region")
    if all(reader.op is ops.CAST and reader.dtype == twin.dtype != value.dtype for reader, _ in outside):
        for reader, wide in outside:
            substitute(reader, wide)
    if twin.dtype != value.dtype and _needs_firm_rounding(value, [reader for reader, _ in outside]):
        rounded = insert(value, lambda x: firm_cast(x, value.example.dtype), twin)
    else:
        rounded = cast(value, twin, value.dtype)
    if rounded is not twin:
        in_graph(rounded).node.meta[_ROUNDS] = True
        in_graph(value).flow.take_storage(in_graph(rounded).node, in_graph(value).node)
    elif value.is_written or not twin.is_inserted:  # It had memory of its own.
        rounded = insert(value, torch.clone, twin)
    redirect(value, rounded)


def _needs_firm_rounding(value: Value, outside: list[Value]) -> bool:
    """Whether stock Inductor stores the value, so that its readers agree, or it may be held against its own maximum.

    Elsewhere stock may skip the rounding, and so stay finite, or tell apart what would tie. We must too.
    """
    source = origin(value, lambda step: step.has(Trait.MOVES) and step.op is not ops.WHERE)
    is_scanned_by_aten = source.op is ops.CUMSUM and source.example.is_cpu
    if source.has(Trait.CONTRACTS) or source.op in ops.SCATTERED_SUMS or is_scanned_by_aten:
        return True
    later = list(reach(outside, lambda step: step.users if _hands_on(step) else ()))
    if any(step.op in (ops.TOPK, ops.SORT, ops.MEDIAN, *_RANKINGS) for step in later):  # These read memory.
        return True
    has_extreme = any(step.has(Trait.PICKS) and step.has(Trait.REDUCES) for step in later)
    return has_extreme and not any(step.op in (ops.ARGMAX, ops.ARGMIN) for step in later)
