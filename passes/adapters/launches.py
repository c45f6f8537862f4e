"""The nodes that launch users' Triton kernels.

A graph names a kernel by its index in a process-wide table. A repaired copy gets a new index, so the user's kernel, and
every other graph that launches it, stay as they are. Inductor's and AOTAutograd's cache keys hold the source that an
index leads to, so a cached graph is never shared between the two.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch.fx import GraphModule, Node

from fixed_inductor.patterns.location import Location, user_frames


@dataclass(frozen=True)
class LaunchNode:
    module: GraphModule
    node: Node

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
            elif isinstance(value, Node):
                arguments[name] = value.meta.get("example_value", value.meta.get("val", inspect.Parameter.empty))
        return arguments

    @property
    def grid(self) -> tuple[int | None, ...]:
        """The most programs on each axis under any configuration, where that is a constant."""
        axes = zip(*self._settings["grid"], strict=True)
        return tuple(max(counts) if all(type(count) is int for count in counts) else None for counts in axes)

    def swap(self, launcher: Any) -> None:
        self.node.update_kwarg("kernel_idx", kernel_side_table.add_kernel(launcher))
        self.module.recompile()

    @property
    def _settings(self) -> dict[str, Any]:
        return dict(self.node.kwargs)


def launches(gm: GraphModule) -> list[LaunchNode]:
    """Those of `gm`, and of the graphs inside it."""
    return [
        LaunchNode(module, node)
        for module in gm.modules()
        if isinstance(module, GraphModule)
        for target in (triton_kernel_wrapper_mutation, triton_kernel_wrapper_functional)
        for node in module.graph.find_nodes(op="call_function", target=target)
    ]
