"""Respells `torch._foreach_*` arithmetic on fp16 tensors, which optimizers are written in, one tensor at a time."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.calls import op_of, pure_spelling, spelling_of
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.graph.writes import written
from fixed_inductor.patterns.ops import Trait

#: In the `meta` of a write: the name of the call on lists that it came from.
LIST_CALL = "fixed_inductor_list_call"

_PREFIX = "_foreach_"
#: On lists these also take numbers and run in place. On one tensor, only the clamps do.
_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max"}


def unroll(flow: Flow) -> None:
    """Call it inside `flow.edit()`."""
    calls = [value.node for value in flow if _can_unroll(flow, value.node)]
    for call in calls:
        results = [_single_call(flow, call, index) for index in range(len(_first_list(call)))]
        for item in list(call.users):
            index: Any = item.args[1]
            flow.dialect.annotate(results[index], flow.dialect.example(item), like=call)
            flow.redirect(item, results[index])
            flow.discard(item)
        flow.discard(call)
    if calls:
        flow.find_writes_again()


def regroup(flow: Flow) -> None:
    """Joins the stores that came from one call into one again, so that Inductor still makes one kernel of a list."""
    groups: dict[str, list[Node]] = defaultdict(list)
    for value in flow:
        if (name := value.node.meta.pop(LIST_CALL, None)) and value.node.target == "copy_":
            groups[name].append(value.node)
    for stores in groups.values():
        for store in stores:
            flow.redirect(store, store.all_input_nodes[0])
        targets, sources = ([store.args[side] for store in stores] for side in (0, 1))
        with flow.graph.inserting_after(stores[-1]):
            joined = flow.graph.call_function(torch._foreach_copy_, (targets, sources))
        flow.add(joined, by_repair=False)
        flow.dialect.annotate(joined, map_arg(targets, flow.dialect.example), like=stores[-1])
        for store in stores:
            flow.discard(store)
    if groups:
        flow.find_writes_again()


def _first_list(call: Node) -> list[Any]:
    return list(call.args[0]) if call.args and isinstance(call.args[0], list | tuple) else []


def _method(call: Node) -> str:
    name = spelling_of(call.target).removeprefix(_PREFIX)
    pure = pure_spelling(name)
    return name.replace(pure, _METHODS.get(pure, pure))


def _can_unroll(flow: Flow, call: Node) -> bool:
    is_list_call = call.op == "call_function" and spelling_of(call.target).startswith(_PREFIX)
    if not is_list_call or hasattr(call.target, "_schema") or not call.kwargs.keys() <= {"alpha", "value"}:
        return False
    op = op_of(pure_spelling(_method(call)))
    shared = [flow.value(x) for x in call.args[1:] if isinstance(x, Node)]
    return (
        (op is ops.COPY or Trait.ELEMENTWISE in op.traits)
        and any(isinstance(x, Node) and flow.value(x).dtype == torch.float16 for x in _first_list(call))
        and all(user.target is operator.getitem for user in call.users)
        # A tensor may also hold one number for each item.
        and all(x.is_number or (x.shape == () and op not in (ops.ADDCMUL, ops.ADDCDIV)) for x in shared)
        and _items_are_independent(flow, call)
    )


def _items_are_independent(flow: Flow, call: Node) -> bool:
    """Whether no item reads or writes memory that another writes."""
    owners = {flow.dialect.storage(target): index for index, target in enumerate(written(call))}
    for index in range(len(_first_list(call))):
        operands: list[Node] = []
        map_arg(_item(call, index), operands.append)
        if any(owners.get(flow.dialect.storage(operand), index) != index for operand in operands):
            return False
    return True


def _item(call: Node, index: int) -> tuple[Any, ...]:
    return tuple(x[index] if isinstance(x, list | tuple) else x for x in call.args)


def _single_call(flow: Flow, call: Node, index: int) -> Node:
    method, args, kwargs = _method(call), list(_item(call, index)), dict(call.kwargs)
    if op_of(pure_spelling(method)) in (ops.ADDCMUL, ops.ADDCDIV) and len(args) == 4:
        args, kwargs = args[:-1], {"value": args[-1]}
    with flow.graph.inserting_before(call):
        node = flow.graph.call_method(method, tuple(args), kwargs)
    flow.add(node, by_repair=False)
    example = flow.dialect.example(args[0]) if written(call) else flow.dialect.example(call)[index]
    flow.dialect.annotate(node, example, like=call)
    node.meta[LIST_CALL] = call.name
    return node
