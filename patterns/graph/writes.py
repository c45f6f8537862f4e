"""Which nodes write to tensors in place."""

from typing import Any

from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.node import map_arg

from fixed_inductor.patterns.graph.calls import pure_spelling, spelling_of

#: Ops that update their running statistics, though neither name nor schema says so.
_WRITE_UNANNOUNCED = ("batch_norm", "native_batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")


def may_write_unseen(node: Node) -> bool:
    """Whether a node may write to its arguments in a way that `written` cannot tell."""
    name = spelling_of(node.target)
    is_untraced = isinstance(node.target, HigherOrderOperator) or "." in name or name.startswith("wrapped_")
    return is_untraced or name in _WRITE_UNANNOUNCED


def written(node: Node) -> list[Node]:
    """The arguments that a node may write to."""
    if node.op not in ("call_function", "call_method"):
        return []
    spelling = spelling_of(node.target)
    targets: list[Any] = [node.kwargs.get("out")]
    if spelling == "triton_kernel_wrapper_mutation":
        targets.append(node.kwargs["kwargs"])
    elif "::" in spelling or hasattr(node.target, "_schema"):
        targets += _written_by_schema(node)
    elif pure_spelling(spelling) != spelling or spelling == "setitem":
        targets.append(node.args[:1])
    elif hasattr(node.target, "__code__"):
        arguments = dict(zip(node.target.__code__.co_varnames, node.args, strict=False)) | dict(node.kwargs)
        if arguments.get("inplace") is True:
            targets.append(arguments.get("input"))
        if spelling == "embedding" and arguments.get("max_norm") is not None:
            targets.append(arguments["weight"])
    nodes: list[Node] = []
    if targets == [None]:
        return nodes
    map_arg(targets, nodes.append)
    return nodes


def _written_by_schema(node: Node) -> list[Any]:
    op: Any = node.target
    overloads = [op] if hasattr(op, "_schema") else [getattr(op, name) for name in op.overloads()]
    return [
        node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
        for overload in overloads
        for index, parameter in enumerate(overload._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
