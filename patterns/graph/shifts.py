"""Does a graph add something to what a kernel writes, as a correction of its sums would?"""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.calls import Examples, describe
from fixed_inductor.patterns.ops import Trait

#: A term below this guards a root or a division, and corrects nothing.
EPSILON = 1e-2
_SHIFTS = (ops.ADD, ops.SUB, ops.SCALED_ADD, ops.SCALED_SUB, ops.ADDCMUL, ops.ADDCDIV, ops.FILL)
_LINEAR = (ops.CAST, ops.ITEM, ops.GETITEM, ops.NEG, ops.MUL, ops.SUM, ops.CUMSUM, ops.MEAN)


def may_be_shifted(
    tensor: Node, launch: Node, results: Sequence[Node], callers: Mapping[Graph, Node], example: Examples
) -> bool:
    """Whether the tensor starts from a number other than 0, or a multiple of it meets a term or an unknown op.

    `results` stand for the tensor after a launch in functional form. `callers` has the node that runs each subgraph.
    """
    while (made := describe(tensor, example)).op is ops.VIEW:
        tensor = made.operands[0].argument
    if made.op is ops.FULL and made.operands[0].argument != 0:
        return True
    multiples = [tensor, *results]
    for node in multiples:
        for user in node.users:
            if user is launch or user in multiples or isinstance(example(user), torch.SymInt):
                continue
            call = describe(user, example)
            op, operands = call.pure or call.op, [operand.argument for operand in call.operands]
            is_guard = op is ops.ADD and any(isinstance(x, float) and 0 <= x < EPSILON for x in operands)
            if op.is_opaque or (op in _SHIFTS and not is_guard):
                return True
            if op is ops.OUTPUT and user.graph in callers:
                user = callers[user.graph]
            elif not (is_guard or op in _LINEAR or Trait.MOVES in op.traits or (op is ops.DIV and operands[0] is node)):
                continue
            multiples.append(user)
    return False
