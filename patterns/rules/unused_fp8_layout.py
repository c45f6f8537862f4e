from fixed_inductor.lowering.layouts import declared_layouts
from fixed_inductor.patterns import (
    CannotRepair,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Verdict,
    ops,
    redirect,
    repeat,
)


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
    def pattern(self) -> Op:  # type: ignore[override]
        """An op may be declared at any time."""
        return Op([op.name().partition(".")[0] for op in declared_layouts()])

    def judge(self, match: Match, facts: Facts) -> Verdict:
        call = match.root
        op = next((op for op in declared_layouts() if call.target in (op, op.overloadpacket)), None)
        if op is None or any(user.op is not ops.GETITEM for user in call.users):
            return None
        if any(getattr(output, "requires_grad", False) for output in call.example):
            return LeftAlone("the op's own backward may read any output, which only the joint graph shows")

        read = {user.option("index") % len(call.example) for user in call.users}
        flags = {parameter.name: parameter.default_value for parameter in op._schema.arguments} | call.options
        made = {flag: outputs for flag, outputs in declared_layouts()[op].items() if flags[flag] is True}
        if not (unused := [flag for flag, outputs in made.items() if read.isdisjoint(outputs)][: len(made) - 1]):
            return None

        def repair() -> None:
            narrowed = repeat(call, {}, None, **dict.fromkeys(unused, False))
            if len(narrowed.example) != len(call.example):
                raise CannotRepair("the op returns a different number of outputs when a flag is cleared")
            redirect(call, narrowed, call.users)

        problem = f"the {' and '.join(unused)} layout is quantized, and never read"
        return Defect(call, problem, Repair("it is not made", repair))
