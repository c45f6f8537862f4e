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

    **Repair.** The flag of each layout that forward and backward neither read, return nor store is cleared. Results
    keep their bits. The rule serves every op that is declared with `declare_layouts`.

    **Left alone.** A layout that leaves the graph, or whose shape alone is read.
    """

    name = "unused-fp8-layout"
    advice = "ask the quantizer only for the layouts that are read"

    @property
    def anchors(self) -> list[str]:  # type: ignore[override]
        return [spelling_of(op) for op in declared_layouts()]

    def check(self, value: Value) -> Defect | None:
        target, node = value.node.target, value.node
        op = next((op for op in declared_layouts() if target in (op, op.overloadpacket)), None)
        if op is None or any(user.op != "getitem" for user in value.users):
            return None
        read = {user.option("index") for user in value.users}
        parameters = op._schema.arguments
        given = {p.name: p.default_value for p in parameters} | dict(node.kwargs)
        given |= {p.name: argument for p, argument in zip(parameters, node.args, strict=False)}
        unused = [
            flag for flag, outputs in declared_layouts()[op].items() if given[flag] is True and not read & {*outputs}
        ]
        if not unused or not read:
            return None

        def repair() -> None:
            args = tuple(False if p.name in unused else x for p, x in zip(parameters, node.args, strict=False))
            keywords = {p.name: False for p in parameters[len(args) :] if p.name in unused}
            narrowed = rerun(value, node.target, args, {**node.kwargs, **keywords})
            if len(narrowed.example) != len(value.example):
                raise CannotRepair("the op returns a different number of outputs when a flag is cleared")
            value.flow.redirect(node, narrowed.node, [user.node for user in value.users])

        problem = f"the {' and '.join(unused)} layout is quantized, and never read"
        return Defect(value, problem, Repair("it is not made", repair))
