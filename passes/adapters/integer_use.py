"""Follows the result of a skipped cast through later code, for signs that its integers were intended.

Each node is read as Dynamo creates it, before it has a value of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.calls import describe
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import INTEGERS, Call, hint

_INTEGER_CASTS = ("long", "int", "short", "char", "byte", "bool")


class SkippedCasts:
    def __init__(self, example: Callable[[Node], Any]) -> None:
        self._example = example
        #: The nodes that stand where a cast was skipped.
        self.casts: list[Node] = []
        # For each node that would hold integers but for a skipped cast, that cast.
        self._floated: dict[Node, Node] = {}

    def add(self, cast: Node) -> None:
        self.casts.append(cast)
        self._floated[cast] = cast

    def follow(self, node: Node) -> Node | None:
        """Takes note of a new node. Returns the skipped cast that it shows to be intended, if any."""
        call = describe(node, self._example)
        if cast := next((self._floated[x] for x in self._integers(node, call) if x in self._floated), None):
            return cast
        floated = [x for x in node.all_input_nodes if x in self._floated]
        if floated and self._keeps_integers(node, call):
            self._floated[node] = self._floated[floated[0]]
        return None

    def _integers(self, node: Node, call: Call) -> list[Any]:
        """The operands that a call takes for integers."""
        op, operands = call.pure or call.op, [x.argument for x in call.operands if isinstance(x.argument, Node)]
        indices = [x.argument for x in call.operands if not x.is_data and op is not ops.COPY]
        if op.traits & (Trait.TAKES_INTEGERS | Trait.COMPARES) or call.spelling in _INTEGER_CASTS:
            return operands
        # The data of these is of one kind, so an integer among it speaks for the rest.
        is_joined = op.traits & (Trait.MOVES | Trait.ADDS | Trait.REDUCES) or op in (
            ops.MATMUL,
            ops.MAXIMUM,
            ops.MINIMUM,
        )
        if is_joined and any(self._dtype(x) in INTEGERS for x in operands if x not in indices):
            return operands
        if op is ops.MUL and any(map(self._has_an_integer_for_each_feature, operands)):
            return operands
        if op is ops.SUB and len(operands) == 2:  # The fractional part.
            a, b = map(self._before_casts, operands)
            return [x for x, y in ((a, b), (b, a)) if x in self.casts and _is_repeat(self._before_casts(x.args[0]), y)]
        if call.spelling == "repeat_interleave":
            return node.all_input_nodes[1:]
        return indices

    def _keeps_integers(self, node: Node, call: Call) -> bool:
        others = [x for x, slot, _ in call.operands if slot and not (isinstance(x, Node) and x in self._floated)]
        if any(map(self._is_float, others)):
            return False
        if call.op is ops.CAST:
            names_dtype = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
            return call.spelling in ("to", "cpu", "cuda") and len(node.all_input_nodes) == 1 and not names_dtype
        op = call.pure or call.op
        return call.spelling.endswith("_like") if op is ops.FULL else Trait.KEEPS_WHOLE in op.traits or op is ops.POW

    def _before_casts(self, node: Any) -> Any:
        while node not in self.casts and (call := describe(node, self._example)).op is ops.CAST:
            node = call.operands[0][0]
        return node

    def _dtype(self, argument: Any) -> torch.dtype | None:
        return getattr(self._example(argument), "dtype", None) if isinstance(argument, Node) else None

    def _has_an_integer_for_each_feature(self, node: Node) -> bool:
        """Such as strides. A mask has one for each token."""
        is_vector = self._dtype(node) in INTEGERS and self._example(node).dim() == 1
        return is_vector and hint(self._example(node).size(0)) != 1

    def _is_float(self, argument: Any) -> bool:
        example = self._example(argument) if isinstance(argument, Node) else argument
        is_tensor = isinstance(example, torch.Tensor)
        return example.is_floating_point() if is_tensor else isinstance(example, float | torch.SymFloat)


def _is_repeat(a: Node, b: Node) -> bool:
    return (a.target, a.args, a.kwargs) == (b.target, b.args, b.kwargs)
