"""Follows the result of a skipped cast through later code, for signs that its integers were intended.

Each node is read as Dynamo creates it, before it has a value of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fixed_inductor.patterns.core.value import INTEGERS
from fixed_inductor.patterns.core.vocabulary import Call, describe, op_of
from fixed_inductor.patterns.core.writes import pure_spelling

#: Ops that give whole numbers if they are given whole numbers.
KEEP_WHOLE = {"view", "gather", "getitem", "cat", "stack", "pad", "where", "tril", "triu", "sort", "topk", "median"}
KEEP_WHOLE |= {"add", "sub", "neg", "abs", "mul", "matmul", "sum", "cumsum", "prod", "cumprod", "diff"}
KEEP_WHOLE |= {"clamp", "amax", "amin", "maximum", "minimum"}

_ON_INTEGERS = {"and", "or", "xor", "invert", "bitwise_not", "lshift", "rshift", "floordiv", "remainder", "gcd", "lcm"}
_ON_INTEGERS |= {"eq", "ne", "lt", "le", "gt", "ge", "equal", "isin", "searchsorted", "bucketize", "nonzero"}
_ON_INTEGERS |= {"count_nonzero", "one_hot", "bincount", "unique", "unravel_index", "bitcast", "item", "tolist"}
_INTEGER_CASTS = {"long", "int", "short", "char", "byte", "bool"}
#: Ops whose tensor operands are of one kind, so that an integer among them speaks for the others.
_JOINS = {"cat", "stack", "where", "add", "sub", "matmul", "maximum", "minimum", "copy"}
#: Ops whose second tensor operand holds indices.
_INDEXED = {"scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill"}
_INDEXED |= {"cross_entropy", "nll_loss"}


def pure_op(op: str) -> str:
    """The op, whether or not it runs in place."""
    return op_of(pure_spelling(op))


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
        op, operands = pure_op(call.op), [x for x, _ in call.operands if isinstance(x, Node)]
        if op in _ON_INTEGERS or call.spelling in _INTEGER_CASTS:
            return operands
        if op in _JOINS and any(self._dtype(x) in INTEGERS for x in operands):
            return operands
        if op in ("setitem", "index_put"):
            indices = [x for x, slot in call.operands if slot and slot[0] in (1, "indices")]
            return operands if self._dtype(operands[0]) in INTEGERS else indices
        if op in _INDEXED:
            return [node.kwargs[name] for name in ("index", "target") if name in node.kwargs] or operands[1:2]
        if op == "sub" and len(operands) == 2:  # The fractional part.
            a, b = map(self._before_casts, operands)
            return [x for x, y in ((a, b), (b, a)) if x in self.casts and _is_repeat(self._before_casts(x.args[0]), y)]
        if call.spelling == "repeat_interleave":
            return node.all_input_nodes[1:]
        if call.spelling == "embedding_bag":
            return operands[:1]
        return operands[1:] if op == "gather" else []

    def _keeps_integers(self, node: Node, call: Call) -> bool:
        others = [x for x, slot in call.operands if slot and not (isinstance(x, Node) and x in self._floated)]
        if any(map(self._is_float, others)):
            return False
        if call.op == "cast":
            names_dtype = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
            return call.spelling in ("to", "cpu", "cuda") and len(node.all_input_nodes) == 1 and not names_dtype
        return pure_op(call.op) in KEEP_WHOLE | {"pow"} or call.spelling in ("zeros_like", "ones_like", "full_like")

    def _before_casts(self, node: Any) -> Any:
        while node not in self.casts and (call := describe(node, self._example)).op == "cast":
            node = call.operands[0][0]
        return node

    def _dtype(self, argument: Any) -> torch.dtype | None:
        return getattr(self._example(argument), "dtype", None) if isinstance(argument, Node) else None

    def _is_float(self, argument: Any) -> bool:
        example = self._example(argument) if isinstance(argument, Node) else argument
        is_tensor = isinstance(example, torch.Tensor)
        return example.is_floating_point() if is_tensor else isinstance(example, float | torch.SymFloat)


def _is_repeat(a: Node, b: Node) -> bool:
    return (a.target, a.args, a.kwargs) == (b.target, b.args, b.kwargs)
