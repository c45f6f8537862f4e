"""The edits that repairs of a graph are made of. Replacements are plain torch functions, traced into the graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.paths import is_returned, is_view, origin
from fixed_inductor.patterns.graph.node_value import NodeValue
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.signature import Slot
from fixed_inductor.patterns.value import CannotRepair, Number, Value


def in_graph(value: Value) -> NodeValue:
    if not isinstance(value, NodeValue):
        raise TypeError(f"this edit takes a value of a graph, not {value!r}")
    return value


def editable(value: Value) -> NodeValue:
    if value.obstacle:
        raise CannotRepair(value.obstacle)
    return in_graph(value)


def insert(at: Value, fn: Callable[..., torch.Tensor], *args: Value) -> Value:
    """Computes `fn(*args)` just before `at`."""
    at = in_graph(at)
    flow, inputs = at.flow, [arg for arg in args if not isinstance(arg, Number)]

    def with_constants(*tensors: Any) -> torch.Tensor:
        remaining = iter(tensors)
        return fn(*(arg.constant if isinstance(arg, Number) else next(remaining) for arg in args))

    traced = flow.dialect.trace(with_constants, [value.example for value in inputs])
    nodes = dict(zip(traced.find_nodes(op="placeholder"), (_node_at(value, at) for value in inputs), strict=True))
    for node in traced.nodes:
        if node.op == "call_function":
            args_here, kwargs_here = map_arg((node.args, node.kwargs), nodes.__getitem__)
            with flow.graph.inserting_before(at.node):
                nodes[node] = flow.graph.call_function(node.target, args_here, kwargs_here)
            flow.dialect.annotate(nodes[node], node.meta.get("val"), like=at.node)
            flow.add(nodes[node])
    return flow.value(nodes[traced.output_node().args[0]], at=at.node)


def cast(at: Value, value: Value, dtype: torch.dtype | None, device: torch.device | None = None) -> Value:
    """`value` in another dtype or on another device, computed just before `at`."""
    if value.dtype == dtype and (value.tensor is None or device in (None, value.device)):
        return value
    return insert(at, lambda x: x.to(device, dtype), value)


def replace(old: Value, fn: Callable[..., torch.Tensor], *args: Value) -> Value:
    """Replaces `old` by `fn(*args)`, in the dtype that `old` has."""
    return substitute(old, insert(old, lambda *tensors: fn(*tensors).to(old.dtype), *args))


def substitute(old: Value, new: Value) -> Value:
    """Makes every reader of `old` read `new`, which is given the dtype, shape and memory order of `old`.

    The two never come to share memory that is written to, or that the caller gets back.
    """
    old = editable(old)
    new = cast(old, new, old.dtype, old.device)
    source = origin(new, is_view)
    is_shared = (
        old.is_written or new.is_written or (is_returned(old) and (not source.is_inserted or is_returned(source)))
    )
    if is_shared or source.grad_scope != old.grad_scope:
        new = insert(old, torch.clone, new)
    if new.shape != old.shape:
        new = insert(old, lambda x, like: x.expand(like.shape).clone(), new, repeat(old, {}))
    order = _memory_order(old)
    if _memory_order(new) != order:  # A later `view` may depend on the order.
        everything = sorted(range(len(old.shape)), key=lambda dim: order.index(dim) if dim in order else -1)
        back = [everything.index(dim) for dim in range(len(everything))]
        new = insert(old, lambda x: x.permute(everything).contiguous().permute(back), new)
    redirect(old, new)
    return new


def redirect(old: Value, new: Value, users: Collection[Value] | None = None) -> None:
    """Makes `users`, by default all, read `new` as it is in place of `old`."""
    nodes = None if users is None else [in_graph(user).node for user in users]
    in_graph(old).flow.redirect(in_graph(old).node, in_graph(new).node, nodes)


def set_operand(user: Value, index: int, new: Value) -> None:
    """Changes one operand of one node. The node's dtype and shape must stay as they are."""
    user = editable(user)
    before = _promoted(user)
    user.flow.set_arguments(user.node, *_changed(user, {index: new}, {}, user))
    if _promoted(user) != before:
        raise CannotRepair("the repair would change the dtype of a result")


def _promoted(value: NodeValue) -> torch.dtype | None:
    """The dtype that the operands of an elementwise call give it, autocast apart."""
    return value.flow.dialect.evaluate(value.node).dtype if value.has(Trait.ELEMENTWISE) else None


def repeat(value: Value, operands: Mapping[int, Value], at: Value | None = None, **options: Any) -> Value:
    """Runs the call that made `value` again, just before it or `at`, with some operands or options changed."""
    value, at = in_graph(value), in_graph(at or value)
    args, kwargs = _changed(value, operands, options, at)
    target = "reshape" if (value.op, value.node.target) == (ops.VIEW, "view") else value.node.target
    with value.flow.graph.inserting_before(at.node):
        node = value.flow.graph.create_node(value.node.op, target, args, kwargs)
    value.flow.add(node)
    value.flow.dialect.annotate(node, value.flow.dialect.evaluate(node), like=value.node)
    return value.flow.value(node)


def replay(steps: Sequence[Value], start: Value, at: Value | None = None) -> Value:
    """Applies to `start` the moves and changes of device among `steps`, each in its place or before `at`.

    A step that stops the gradient, as any does under `no_grad`, still stops it.
    """
    for step in steps:
        if step.op is ops.CAST:
            start = cast(at or step, start, start.dtype, step.device)
        elif step.has(Trait.MOVES):
            start = repeat(step, {0: start}, at)
        if start.requires_grad and step.operand.requires_grad and not step.requires_grad:
            start = insert(at or step, torch.detach, start)
    return start


def _node_at(value: Value, at: NodeValue) -> Node:
    """The node to read `value` from, provided that it still holds that value at `at`."""
    value = in_graph(value)
    if value.node >= at.node:
        raise CannotRepair("the repair needs a value that the program computes only later")
    if not value.is_intact_at(at):
        raise CannotRepair("a tensor that the repair needs is overwritten in between")
    return value.node


def _changed(
    value: NodeValue, operands: Mapping[int, Value], options: Mapping[str, Any], at: NodeValue
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments: dict[Any, Any] = {**dict(enumerate(value.node.args)), **value.node.kwargs}
    arguments |= {value.call.arguments.keys.get(name, name): option for name, option in options.items()}
    for index, (old, (_, slot, _)) in enumerate(zip(value.operands, value.call.operands, strict=True)):
        new = operands.get(index, old)
        if slot is None:
            assert new is old, "an implied operand cannot be changed"
        else:  # One that stays must still hold, at `at`, what the call saw.
            arguments = _put(arguments, slot, new.constant if isinstance(new, Number) else _node_at(new, at))
    args = tuple(arguments.pop(index) for index in range(len(value.node.args)))
    return args, arguments


def _put(container: Any, slot: Slot, new: Any) -> Any:
    if not slot:
        return new
    copy: Any = dict(container) if isinstance(container, dict) else list(container)
    copy[slot[0]] = _put(container[slot[0]], slot[1:], new)
    return tuple(copy) if isinstance(container, tuple) else copy


def _memory_order(value: Value) -> list[int]:
    """The dimensions longer than 1, outermost first."""
    return sorted((dim for dim, size in enumerate(value.shape) if size != 1), key=lambda dim: -value.strides[dim])
