"""Respells in-place arithmetic, such as `y += delta`, as the out-of-place ops that rules match."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.edits.lists import LIST_CALL, unroll
from fixed_inductor.patterns.edits.replace import cast, in_graph
from fixed_inductor.patterns.graph.calls import AUGMENTED, describe, op_of, spelling_of
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.graph.node_value import is_same_tensor, layout_of
from fixed_inductor.patterns.graph.writes import may_write_unseen
from fixed_inductor.patterns.ops import Operator, Trait


def functionalize(flow: Flow) -> None:
    """Call it inside `flow.edit()`."""
    unroll(flow)
    if flow.writers:
        _respell_temporaries(flow)
        for writer in sorted({writer for writers in flow.writers.values() for writer in writers}):
            _split_off_copy(flow, writer)
        _forward_stores(flow)


def _respell_temporaries(flow: Flow) -> None:
    """Respells all the writes to a temporary, or none of them."""
    aliases = {storage: flow.aliases_in(storage) for storage in flow.writers}
    respelled = []
    for storage, writers in flow.writers.items():
        nodes = aliases[storage]
        is_temporary = nodes[0].op.startswith("call") and not any(flow.value(n).has(Trait.DETACHES) for n in nodes)
        in_one_scope = flow.grad_scope(nodes[0]) == flow.grad_scope(writers[-1])
        if is_temporary and in_one_scope and all(_is_private(flow, writer, nodes) for writer in writers):
            respelled.append(storage)
    writers = sorted(writer for storage in respelled for writer in flow.writers[storage])
    same_tensor = {w: [n for n in aliases[flow.dialect.storage(w)] if n <= w and _same(flow, n, w)] for w in writers}
    flow.forget_writes(respelled)
    latest: dict[Node, Node] = {}
    for writer in writers:
        old = flow.value(writer)
        pure = flow.value(_respell(flow, writer, _pure_target(writer), writer.kwargs))
        result = in_graph(cast(old, pure, old.dtype)).node
        for name in same_tensor[writer]:
            current = latest.get(name, name)
            flow.redirect(current, result, [user for user in current.users if user > writer])
            latest[name] = result
        flow.discard(writer)


def _split_off_copy(flow: Flow, writer: Node) -> None:
    """A write that must stay becomes arithmetic and a `copy_`, provided that its gradient needs no overwritten data."""
    out, target = writer.kwargs.get("out"), _pure_target(writer)
    if flow.dialect.disguise(writer) is not None or hasattr(writer.target, "_schema"):
        return
    if isinstance(out, Node) and _is_arithmetic(op_of(writer.target)):
        result = _respell(flow, writer, writer.target, {k: v for k, v in writer.kwargs.items() if k != "out"})
    elif target is not None and op_of(target) is ops.SUB and flow.value(writer).is_float:
        out, result = writer.args[0], _respell(flow, writer, target, writer.kwargs)
    else:
        return
    if flow.value(result).shape == flow.value(writer).shape:
        flow.replace_writer(writer, _store(flow, writer, out, result))


def _store(flow: Flow, writer: Node, target: Any, result: Node) -> Node:
    """Inserts the `copy_` that will stand for `writer`."""
    with flow.graph.inserting_before(writer):
        copy = flow.graph.call_method("copy_", (target, result))
    flow.add(copy, by_repair=False)
    flow.dialect.annotate(copy, flow.dialect.example(writer), like=writer)
    if LIST_CALL in writer.meta:
        copy.meta[LIST_CALL] = writer.meta[LIST_CALL]
    return copy


def _forward_stores(flow: Flow) -> None:
    """Lets what reads fp16 state, such as an optimizer's, take the value that was just stored there.

    A repair can then carry that value on in fp32. A store that is overwritten before anything else sees it is dropped.
    """
    states = {
        storage: aliases
        for storage in flow.writers
        if flow.value((aliases := flow.aliases_in(storage))[0]).dtype == torch.float16
        and not any(may_write_unseen(user) for alias in aliases for user in alias.users)
    }
    for storage, aliases in states.items():
        _forward_stores_to(flow, flow.writers[storage], aliases)
    if states:
        flow.find_writes_again()


def _forward_stores_to(flow: Flow, writers: list[Node], aliases: list[Node]) -> None:
    last: Node | None = None
    for writer, following in zip(writers, [*writers[1:], None], strict=True):
        if not _is_plain_update(flow, writer):
            last = None
            continue
        target, scope = writer.all_input_nodes[0], flow.grad_scope(writer)
        is_continued = last is not None and last.args[0] is target and flow.grad_scope(last) == scope
        result = _updated(flow, writer, last.all_input_nodes[1] if last is not None and is_continued else target)
        store = _store(flow, writer, target, result)
        flow.redirect(writer, target)
        flow.discard(writer)
        if last is not None and is_continued:
            uses = (user for alias in aliases for user in flow.live_users(alias))
            if not any(last < user < store for user in uses):
                flow.discard(last)
        later = (user for user in target.users if writer < user and (following is None or user < following))
        readers = [x for x in later if x not in aliases and _reads_a_value(flow, x) and flow.grad_scope(x) == scope]
        flow.redirect_reads(target, result, readers)
        last = store


def _is_plain_update(flow: Flow, writer: Node) -> bool:
    """Arithmetic in place, or a copy between tensors that are alike, which autograd does not record."""
    if writer.op == "call_method" and writer.target == "copy_" and len(writer.args) == 2:
        own, source = (flow.value(writer).read(x) for x in writer.args)
        is_alike = source.tensor is not None and (own.dtype, own.device) == (source.dtype, source.device)
        is_plain = is_alike and not source.is_written and layout_of(own.example)[1:] == layout_of(source.example)[1:]
    else:
        is_plain = not hasattr(writer.target, "_schema") and _keeps_layout(flow, writer)
    return is_plain and _is_untracked(flow.dialect.example(writer))


def _is_untracked(tensor: Any) -> bool:
    """A leaf that requires a gradient can only be written with autograd off."""
    return not tensor.requires_grad or (not tensor._is_view() and tensor.is_leaf)


def _reads_a_value(flow: Flow, user: Node) -> bool:
    """As opposed to the memory that holds it, as the output and an unknown op may."""
    op = flow.value(user).computes
    return not op.is_opaque and op is not ops.OUTPUT


def _updated(flow: Flow, writer: Node, held: Node) -> Node:
    """What `writer` puts in its target, if that holds `held`."""
    target, old = writer.all_input_nodes[0], flow.value(writer)
    if writer.target == "copy_":
        return writer.all_input_nodes[1]
    pure = _respell(flow, writer, _pure_target(writer), writer.kwargs)
    flow.redirect_reads(target, held, [pure])
    return in_graph(cast(old, flow.value(pure), old.dtype)).node


def has_pure_spelling(node: Node) -> bool:
    return _pure_target(node) is not None


def _is_arithmetic(op: Operator) -> bool:
    """Whether the op gives the same, in place or not."""
    if op in (ops.INDEX_ADD, ops.SCATTER_ADD, ops.SCATTER_REDUCE):
        return True
    return op in (ops.TRIL, ops.TRIU) or (Trait.ELEMENTWISE in op.traits and Trait.UNREPEATABLE not in op.traits)


def _pure_target(node: Node) -> Any:
    spelling = spelling_of(node.target)
    if spelling in AUGMENTED and node.op == "call_function":
        return getattr(operator, AUGMENTED[spelling])
    accumulates = spelling == "index_put_" and describe(node, lambda _: None).pure is ops.INDEX_PUT_ADD
    if not spelling.endswith("_") or not (accumulates or _is_arithmetic(op_of(spelling[:-1]))):
        return None
    if node.op == "call_method":
        return spelling[:-1]
    overload = getattr(node.target, "_overloadname", None)
    if overload is None:
        return getattr(torch, spelling[:-1], None)
    return getattr(getattr(torch.ops.aten, spelling[:-1]), overload, None)


def _same(flow: Flow, a: Node, b: Node) -> bool:
    return is_same_tensor(flow.dialect.example(a), flow.dialect.example(b))


def _is_private(flow: Flow, writer: Node, aliases: list[Node]) -> bool:
    """Whether a write has a pure spelling, and is seen only through the tensor that it names."""
    others = (node for node in aliases if node < writer and not _same(flow, node, writer))
    return _keeps_layout(flow, writer) and not any(user > writer for node in others for user in node.users)


def _keeps_layout(flow: Flow, writer: Node) -> bool:
    """Whether a write has a pure spelling, whose result is laid out as its target is."""
    target = _pure_target(writer)
    if target is None or flow.dialect.disguise(writer) is not None or flow.value(writer).tensor is None:
        return False
    trial = Node(flow.graph, "trial", writer.op, target, writer.args, writer.kwargs)
    try:
        return layout_of(flow.dialect.evaluate(trial))[1:] == layout_of(flow.dialect.example(writer))[1:]
    finally:
        trial.args, trial.kwargs = (), {}


def _respell(flow: Flow, writer: Node, target: Any, kwargs: dict[str, Any]) -> Node:
    with flow.graph.inserting_before(writer):
        node = flow.graph.create_node(writer.op, target, writer.args, kwargs)
    flow.add(node, by_repair=False)
    flow.dialect.annotate(node, flow.dialect.evaluate(node), like=writer)
    return node
