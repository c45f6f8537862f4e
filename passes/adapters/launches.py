"""The nodes that launch users' Triton kernels.

A graph names a kernel by its index in a process-wide table. A repaired copy gets a new index, so the user's kernel, and
every other graph that launches it, stay as they are. Inductor's and AOTAutograd's cache keys hold the source that an
index leads to, so a cached graph is never shared between the two.
"""

import contextlib
import inspect
import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from fixed_inductor.patterns.graph.shifts import may_be_shifted
from fixed_inductor.patterns.kernels.source import Grid, Memory
from fixed_inductor.patterns.location import Location, user_frames

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class LaunchNode:
    module: GraphModule
    node: Node
    #: The node that runs each subgraph.
    callers: Mapping[Graph, Node]

    @property
    def launcher(self) -> Any:
        """A `@triton.jit` function, or a wrapper of one."""
        return kernel_side_table.get_kernel(self._settings["kernel_idx"])

    @property
    def frames(self) -> list[Location]:
        return user_frames(self.node.stack_trace)

    @property
    def arguments(self) -> dict[str, Any]:
        """With example values for those that the graph computes."""
        launch = self._settings
        arguments = {**kernel_side_table.get_constant_args(launch["constant_args_idx"]), **launch["kwargs"]}
        for name, value in arguments.items():
            if name in launch["tma_descriptor_metadata"]:
                arguments[name] = inspect.Parameter.empty
            else:
                arguments[name] = _example(value)
        return arguments

    @property
    def grids(self) -> list[Grid]:
        """The programs on each axis: once for each configuration of an autotuner, or once for all."""
        grids = ([_example(count) for count in grid] for grid in self._settings["grid"])
        return [tuple(count if isinstance(count, int | SymInt) else None for count in grid) for grid in grids]

    @property
    def memory(self) -> dict[str, Memory]:
        """For each argument that is a tensor."""
        tensors = {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}
        storages = Counter(map(_storage, tensors.values()))
        outside = (x for x in self.node.graph.nodes if x.op in ("placeholder", "get_attr"))
        given = {_storage(example) for example in map(_example, outside) if isinstance(example, Tensor)}
        nodes = self._settings["kwargs"]
        return {
            name: Memory(
                x,
                is_shared=storages[_storage(x)] > 1,
                is_temporary=_storage(x) not in given and not x.requires_grad,
                is_shifted=may_be_shifted(nodes[name], self.node, self._results(name), self.callers, _example),
            )
            for name, x in tensors.items()
        }

    def pass_copy(self, name: str, dtype: torch.dtype | None) -> None:
        """Passes a contiguous copy of an argument, or else one in `dtype`, which then takes the original's place."""
        graph, arguments = self.node.graph, self._settings["kwargs"]
        original = arguments[name]
        with graph.inserting_before(self.node):
            if dtype is None:
                copy = self._call(aten.clone.default, original, memory_format=torch.contiguous_format)
            else:
                copy = self._call(prims.convert_element_type.default, original, dtype)
        self.node.update_kwarg("kwargs", {**arguments, name: copy})
        if dtype is not None and self.node.target is triton_kernel_wrapper_mutation:
            with graph.inserting_after(self.node):
                self._call(aten.copy_.default, original, copy)
        for result in self._results(name):
            result.meta["val"] = self.node.meta["val"][name] = _example(copy)
            with graph.inserting_after(result):
                rounded = self._call(prims.convert_element_type.default, result, _example(original).dtype)
            result.replace_all_uses_with(rounded, partial(operator.is_not, rounded))
        self.module.recompile()

    def swap(self, launcher: Any) -> None:
        self.node.update_kwarg("kernel_idx", kernel_side_table.add_kernel(launcher))
        self.module.recompile()

    @property
    def _settings(self) -> dict[str, Any]:
        return dict(self.node.kwargs)

    def _results(self, name: str) -> list[Node]:
        """What the functional form gives for an argument."""
        return [user for user in self.node.users if user.args[1:] == (name,)]

    def _call(self, op: Any, source: Node, *args: Any, **kwargs: Any) -> Node:
        node = self.node.graph.call_function(op, (source, *args), kwargs)
        node.meta = {key: value for key, value in self.node.meta.items() if key not in ("val", "example_value")}
        key = "example_value" if "example_value" in source.meta else "val"
        if op is aten.copy_.default:
            node.meta[key] = _example(source)
        else:
            with getattr(_example(source), "fake_mode", contextlib.nullcontext()):
                node.meta[key] = op(_example(source), *args, **kwargs)
        return node


def _example(argument: Any) -> Any:
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val", inspect.Parameter.empty))


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def launches(gm: GraphModule) -> list[LaunchNode]:
    """Those of `gm`, and of the graphs inside it."""
    modules = [module for module in gm.modules() if isinstance(module, GraphModule)]
    callers = {
        body.graph: user
        for module in modules
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(body := getattr(module, node.target, None), GraphModule)
        for user in node.users
        if user.args[:1] == (node,)  # Not the backward of an `autograd.Function`.
    }
    return [
        LaunchNode(module, node, callers)
        for module in modules
        for target in (triton_kernel_wrapper_mutation, triton_kernel_wrapper_functional)
        for node in module.graph.find_nodes(op="call_function", target=target)
    ]
