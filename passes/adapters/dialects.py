"""The two kinds of graph that rules read: before autograd (Dynamo's, or an exported one), and the joint graph."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode, unset_fake_temporarily
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.calls import op_of, spelling_of
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import Input

_POSITION = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "from_node")
# The partitioner reads these, for activation checkpointing and to tell forward from backward.
_PARTITIONING = ("partitioner_tag", "recompute", "ac_graph_id", "seq_nr")


class _Dialect:
    """What both kinds have in common."""

    key = "val"

    def __init__(self, root: Graph) -> None:
        self._root = root

    def example(self, node: Node) -> Any:
        return node.meta.get(self.key)

    def annotate(self, node: Node, example: Any, like: Node) -> None:
        node.meta.update({key: like.meta[key] for key in (*_POSITION, *_PARTITIONING) if key in like.meta})
        node.meta[self.key] = example

    def evaluate(self, node: Node) -> Any:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), self.example)
        with self._faking(node.graph, (args, kwargs)):
            call = getattr(type(args[0]), node.target) if isinstance(node.target, str) else node.target
            return call(*args, **kwargs)

    def storage(self, node: Node) -> Hashable:
        example = self.example(node)
        if not isinstance(example, torch.Tensor):
            return None
        has_storage = example.layout == torch.strided and torch._C._has_storage(example)
        return example.untyped_storage()._cdata if has_storage else id(example)

    def _trace(self, fn: Callable[..., Any], examples: Sequence[Any], **options: Any) -> Graph:
        with self._faking(self._root, examples):
            # Each argument must be a tensor of its own, or the trace would merge two that are the same.
            inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
            graph = make_fx(lambda *args: fn(*args), **options)(*inputs).graph
        graph.eliminate_dead_code()
        return graph

    @contextlib.contextmanager
    def _faking(self, graph: Graph, examples: Any) -> Iterator[None]:
        candidates = itertools.chain(tree_leaves(examples), map(self.example, graph.nodes))
        mode = next(filter(None, map(maybe_get_fake_mode, candidates)), None) or detect_fake_mode()
        with mode or contextlib.nullcontext(), enable_python_dispatcher(), torch._C._DisableAutocast(), torch.no_grad():
            yield


class Forward(_Dialect):
    """A graph that Dynamo built, with its subgraphs."""

    key = "example_value"

    def trace(self, fn: Callable[..., Any], examples: Sequence[Any]) -> Graph:
        return self._trace(fn, examples, pre_dispatch=True)

    def disable_autocast(self, node: Node) -> list[Node]:
        device = self.example(node).device.type
        with node.graph.inserting_before(node):
            enter = node.graph.call_function(_enter_autocast, (device, None, False, None))
        with node.graph.inserting_after(node):
            return [enter, node.graph.call_function(_exit_autocast, (enter,))]

    def input(self, node: Node) -> Input | None:
        # A subgraph's placeholder holds the same fake tensor as the root's.
        argument = self._arguments.get(id(self.example(node)))
        return None if argument is None else describe_input(*argument)

    def disguise(self, node: Node) -> str | None:
        example = self.example(node)
        is_ragged = isinstance(example, torch.Tensor) and example.is_nested  # It lacks the ops that repairs use.
        return ops.TRANSFORMED if is_ragged or _is_transformed(example) else None

    def obstacle(self, node: Node) -> str | None:
        return "the graph has dual tensors, and repairs have no forward-mode derivative" if self._has_duals else None

    @cached_property
    def _has_duals(self) -> bool:
        """`torch.func.jvp` makes them too, but its values are transformed, and so are left to the joint graph."""
        duals = (node for node in self._root.nodes if spelling_of(node.target) == "_make_dual")
        return any(not _is_transformed(self.example(node)) for node in duals)

    @cached_property
    def _arguments(self) -> dict[int, tuple[str, Any] | None]:
        placeholders = self._root.find_nodes(op="placeholder")
        return {id(self.example(node)): argument_of(node) for node in placeholders}


class Exported(Forward):
    """The graph of an `ExportedProgram`."""

    key = "val"

    def __init__(self, root: Graph, inputs: dict[str, Input]) -> None:
        super().__init__(root)
        self._inputs = inputs

    def disable_autocast(self, node: Node) -> list[Node]:
        return []  # Export moves autocast regions into subgraphs, and `obstacle` keeps repairs out of those.

    def input(self, node: Node) -> Input | None:
        return self._inputs.get(node.name) if node.graph is self._root else None

    def obstacle(self, node: Node) -> str | None:
        return "the code is in an autocast region of an exported program" if node.graph in self._autocast else None

    @cached_property
    def _autocast(self) -> list[Graph]:
        owner: Any = self._root.owning_module
        return [
            inner.graph
            for module in owner.modules()
            for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_autocast)
            for inner in module.get_submodule(call.args[4].target).modules()
        ]


class Joint(_Dialect):
    """ATen forward and backward, decomposed for Inductor. `inputs` are the inputs of Dynamo's graph, in order."""

    # Decompositions that keep their meaning op by op.
    _PLAIN = (ops.CAST, ops.FULL, ops.CLAMP, ops.SUB, ops.MATMUL, ops.AMAX, ops.AMIN)

    def __init__(self, graph: Graph, inputs: Sequence[tuple[str, Any] | None]) -> None:
        super().__init__(graph)
        self._inputs = inputs
        self._differentiated = {_origin(node) for node in graph.nodes if _is_derived(node)} - {(None, None)}

    def trace(self, fn: Callable[..., Any], examples: Sequence[Any]) -> Graph:
        return self._trace(fn, examples, decomposition_table=select_decomp_table())

    def disable_autocast(self, node: Node) -> list[Node]:
        return []

    def input(self, node: Node) -> Input | None:
        descriptor: Any = node.meta.get("desc")
        attributes: list[str] = []
        while hasattr(descriptor, "attr"):  # An inner tensor of a subclass.
            descriptor, attributes = descriptor.base, [descriptor.attr, *attributes]
        index = descriptor.idx if type(descriptor).__name__ == "PlainAOTInput" else None
        if index is None or index >= len(self._inputs) or (found := self._inputs[index]) is None:
            return None
        name, data = found
        for attribute in attributes:
            name, data = f"{name}.{attribute}", getattr(data, attribute, None)
        return describe_input(name, data)

    def disguise(self, node: Node) -> str | None:
        if _is_derived(node):
            return ops.GRADIENT
        if node.op != "call_function" or "original_aten" not in node.meta:
            return None
        own, whole = op_of(node.target), op_of(node.meta["original_aten"])
        keeps_meaning = whole in self._PLAIN or Trait.MOVES in whole.traits
        is_plain = own in (whole, ops.GETITEM, ops.VIEW) or (keeps_meaning and own is not ops.CAST)
        return None if is_plain else f"part of {whole}"

    def obstacle(self, node: Node) -> str | None:
        is_late = _origin(node) in self._differentiated
        return "it shows only after autograd has derived its gradient" if is_late else None


def argument_of(placeholder: Node) -> tuple[str, Any] | None:
    """How the user's program reaches an input of Dynamo's graph, and its value in the call being compiled."""
    argument = placeholder.meta.get("grapharg")
    return None if argument is None or argument.source is None else (argument.source.name, argument.example)


def describe_input(name: str, data: Any) -> Input:
    is_real = type(data) is not FakeTensor and isinstance(data, torch.Tensor) and not data.is_meta
    is_parameter = isinstance(data, torch.nn.Parameter) or "._parameters[" in name
    is_state = is_parameter or "._buffers[" in name or "._modules[" in name or name.startswith("L['self'].")
    is_readable = is_real and not is_traceable_wrapper_subclass(data)
    return Input(name, data.as_subclass(torch.Tensor).detach() if is_readable else None, is_state, is_parameter)


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Lets rules read the data of inputs while AOTAutograd traces."""
    return unset_fake_temporarily()


def is_wrapped(example: Any) -> bool:
    return is_traceable_wrapper_subclass(example) or _is_transformed(example)


def _is_transformed(example: Any) -> bool:
    """Whether a value lives inside `torch.vmap` or another transform of `torch.func`."""
    return isinstance(example, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(example)


def _is_derived(node: Node) -> bool:
    """Whether autograd wrote the node. Those of a hand-written backward have no tag."""
    return node.op == "call_function" and node.meta.get("partitioner_tag") == "is_backward"


def _origin(node: Node) -> tuple[Any, Any]:
    return node.meta.get("seq_nr"), node.meta.get("stack_trace")
