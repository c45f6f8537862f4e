"""The dialect of a graph that is built from ATen calls which ran in eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, Node

from fixed_inductor.passes.adapters.dialects import Exported
from fixed_inductor.patterns.value import Input


class Recorded(Exported):
    """It knows the sizes and dtypes of its inputs, and none of their data."""

    def __init__(self, root: Graph) -> None:
        super().__init__(root, {})
        self._mode = FakeTensorMode()

    def add_input(self, shape: Sequence[int], strides: Sequence[int], is_parameter: bool, **kind: Any) -> Node:
        """`kind` is the dtype and the device."""
        with self._root.inserting_before(None), self._mode:
            node = self._root.placeholder(f"input_{len(self._inputs)}")
            node.meta[self.key] = torch.empty_strided(shape, strides, **kind)
        self._inputs[node.name] = Input(node.name, None, is_parameter, is_parameter)
        return node

    def add_call(self, target: Any, args: Any, kwargs: Any, stack_trace: str) -> Node | None:
        """`target` is a function, or the name of a method. None if the call needs data, as `nonzero` does."""
        node = self._root.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        node.stack_trace = stack_trace
        try:
            with self._mode:
                node.meta[self.key] = self.evaluate(node)
        except (RuntimeError, TypeError):
            self._root.erase_node(node)
            return None
        return node
