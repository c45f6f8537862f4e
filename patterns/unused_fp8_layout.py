from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from fixed_inductor.lowering.layouts import declared_layouts
from fixed_inductor.patterns.core.edit import rerun
from fixed_inductor.patterns.core.flow import CannotRepair
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import spelling_of


class UnusedFp8Layout(Rule):
    """A quantizer makes a layout that nothing reads.

    Blockwise FP8 and MXFP8 need a separate quantization for each layout. A linear layer that quantizes its saved input
    again in backward reads only the column-wise one there, and inference or a frozen weight needs only the row-wise
    one. The other costs time and memory.

    ```python
    x_q = quantize(x, rowwise=True, columnwise=True)
    grad_weight = matmul(grad_q.columnwise, x_q.columnwise)
    ```

    **Repair.** The flag of each layout that forward and backward neither read, return nor store is cleared. Saving a
    layout for a backward that never reads it does not count. Results keep their bits. The rule serves every op that is
    declared with `declare_layouts`.

    **Left alone.** A layout that leaves the graph, if only at a graph break; the last layout of a call, because an op
    may insist on making one.
    """

    name = "unused-fp8-layout"
    advice = "ask the quantizer only for the layouts that are read"

    @property
    def anchors(self) -> list[str]:  # type: ignore[override]
        return [spelling_of(op) for op in declared_layouts()]

    def check(self, value: Value) -> Defect | None:
        node = value.node
        op = next((op for op in declared_layouts() if node.target in (op, op.overloadpacket)), None)
        if op is None or any(user.op != "getitem" for user in value.users):
            return None
        if any(getattr(output, "requires_grad", False) for output in value.example):
            return None  # The op's own backward may read any output. That shows in the joint graph.

        read = {user.option("index") % len(value.example) for user in value.users}
        arguments = _arguments(op, node)
        made = {flag: outputs for flag, outputs in declared_layouts()[op].items() if arguments[flag] is True}
        unused = [flag for flag, outputs in made.items() if read.isdisjoint(outputs)][: len(made) - 1]
        if not unused:
            return None
        problem = f"the {' and '.join(unused)} layout is quantized, and never read"
        return Defect(value, problem, Repair("it is not made", lambda: _clear(value, list(arguments), unused)))


def _arguments(op: OpOverload, node: Node) -> dict[str, Any]:
    """Every argument of the call by name, in the schema's order."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _clear(call: Value, parameters: list[str], flags: list[str]) -> None:
    node = call.node
    args = tuple(False if name in flags else given for name, given in zip(parameters, node.args, strict=False))
    keywords = {name: False for name in parameters[len(args) :] if name in flags}
    narrowed = rerun(call, node.target, args, {**node.kwargs, **keywords})
    if len(narrowed.example) != len(call.example):
        raise CannotRepair("the op returns a different number of outputs when a flag is cleared")
    call.flow.redirect(node, narrowed.node, [user.node for user in call.users])
