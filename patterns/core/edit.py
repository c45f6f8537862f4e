"""The edits that repairs are made of. Replacements are plain torch functions, traced into the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns.core.flow import CannotRepair
from fixed_inductor.patterns.core.value import Number, Value, hint
from fixed_inductor.patterns.core.vocabulary import Slot
from fixed_inductor.patterns.core.walk import is_view, origin


def insert(at: Value, fn: Callable[..., torch.Tensor], *args: Value) -> Value:
    """Computes `fn(*args)` just before `at`."""
    flow = at.flow
    inputs = [arg for arg in args if not isinstance(arg, Number)]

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
    return flow.value(nodes[traced.output_node().args[0]])


def cast(at: Value, value: Value, dtype: torch.dtype | None, device: torch.device | None = None) -> Value:
    """`value` in another dtype or on another device, computed just before `at`."""
    if value.dtype == dtype and (value.tensor is None or device in (None, value.tensor.device)):
        return value
    return insert(at, lambda x: x.to(device, dtype), value)


def replace(old: Value, fn: Callable[..., torch.Tensor], *args: Value) -> Value:
    """Replaces `old` by `fn(*args)`, in the dtype that `old` has."""
    return substitute(old, insert(old, lambda *tensors: fn(*tensors).to(old.dtype), *args))


def substitute(old: Value, new: Value) -> Value:
    """Makes every reader of `old` read `new`, which is given the dtype, shape and memory order of `old`."""
    ensure_editable(old)
    flow = old.flow
    new = cast(old, new, old.dtype, old.example.device)
    if flow.grad_scope(origin(new, is_view).node) != flow.grad_scope(old.node) or flow.is_written(old.node):
        new = insert(old, torch.clone, new)
    if new.shape != old.shape:
        new = insert(old, lambda x, like: x.expand(like.shape).clone(), new, repeat(old, {}))
    order = _memory_order(old)
    if _memory_order(new) != order:  # A later `view` may depend on the order.
        everything = sorted(range(len(old.shape)), key=lambda dim: order.index(dim) if dim in order else -1)
        back = [everything.index(dim) for dim in range(len(everything))]
        new = insert(old, lambda x: x.permute(everything).contiguous().permute(back), new)
    flow.redirect(old.node, new.node)
    return new


def set_operand(user: Value, index: int, new: Value) -> None:
    """Changes one operand of one node. The node's dtype and shape must stay as they are."""
    ensure_editable(user)
    user.flow.set_arguments(user.node, *_changed(user, {index: new}, {}, user))


def repeat(value: Value, operands: Mapping[int, Value], at: Value | None = None, **options: Any) -> Value:
    """Runs the call that made `value` again, just before it or `at`, with some operands or options changed."""
    args, kwargs = _changed(value, operands, options, at or value)
    target = "reshape" if (value.op, value.node.target) == ("view", "view") else value.node.target
    return rerun(value, target, args, kwargs, at)


def rerun(value: Value, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], at: Value | None = None) -> Value:
    """Makes a call of the same kind as `value`, just before it or `at`."""
    flow = value.flow
    with flow.graph.inserting_before((at or value).node):
        node = flow.graph.create_node(value.node.op, target, args, kwargs)
    flow.add(node)
    flow.dialect.annotate(node, flow.dialect.evaluate(node), like=value.node)
    return flow.value(node)


def replay(steps: Sequence[Value], start: Value, at: Value | None = None) -> Value:
    """Applies to `start` the views, gathers and changes of device among `steps`, each in its place or before `at`."""
    for step in steps:
        if step.op == "cast":
            start = cast(at or step, start, start.dtype, step.example.device)
        elif step.op in ("view", "gather"):
            start = repeat(step, {0: start}, at)
    return start


def ensure_editable(value: Value) -> None:
    if reason := value.flow.dialect.obstacle(value.node):
        raise CannotRepair(reason)


def _node_at(value: Value, at: Value) -> Node:
    """The node to read `value` from, provided that it still holds that value at `at`."""
    if value.node >= at.node:
        raise CannotRepair("the repair needs a value that the program computes only later")
    if value.flow.version(value.node, at=at.node) != value.version:
        raise CannotRepair("a tensor that the repair needs is overwritten in between")
    return value.node


def _changed(
    value: Value, operands: Mapping[int, Value], options: Mapping[str, Any], at: Value
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments: dict[Any, Any] = {**dict(enumerate(value.node.args)), **value.node.kwargs}
    arguments |= {value.call.positions.get(name, name): option for name, option in options.items()}
    for index, operand in operands.items():
        slot = value.call.operands[index][1]
        assert slot is not None, "an implied operand cannot be changed"
        arguments = _put(arguments, slot, operand.constant if isinstance(operand, Number) else _node_at(operand, at))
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
    strides = [hint(stride) or 0 for stride in value.example.stride()]
    return sorted((dim for dim, size in enumerate(value.shape) if size != 1), key=lambda dim: -strides[dim])
