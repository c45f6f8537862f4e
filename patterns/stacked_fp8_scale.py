from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import FP8, Value
from fixed_inductor.patterns.core.walk import is_transparent, origin, readers
from fixed_inductor.patterns.stacking.pairing import pair
from fixed_inductor.patterns.stacking.products import multiply_parts
from fixed_inductor.patterns.stacking.repairs import Use, dequantize_parts, requantize, rescale_parts
from fixed_inductor.patterns.stacking.stack import SharedScale, Stack, keeps_bits

_KEPT = "each part keeps its own scale"
_REQUANTIZED = "the parts are requantized to the largest scale"
_STORES = ("output", "copy_", "copy", "setitem")

Remedy = tuple[Use, str, Callable[[Use], None]]


class StackedFp8Scale(Rule):
    """FP8 tensors with different scales are joined under the largest scale, and their codes are not rescaled.

    Every part but one is inflated. For fused Q, K and V weights, the product is 97% off.

    ```python
    weight = torch.cat([q.codes, k.codes, v.codes])
    scale = torch.stack([q.scale, k.scale, v.scale]).max()
    ```

    **Repair.** Codes that are dequantized in the graph, or fed to a scaled matmul, keep their own scales. Codes that
    leave the graph with one scale are requantized to the largest by one kernel, and that part keeps its bits.

    A part is paired with the scale that the graph quantized it with; failing that, with the one of the same owner
    (`q.codes` with `q.scale`, `codes[1]` with `scales[1]`); failing that, by position. A pairing in doubt is only
    reported.

    **Left alone.** Parts that are requantized in the graph, or quantized with the shared maximum; a fused checkpoint,
    whose unused scales are negative. Inputs whose codes show that they were rescaled at load time are only reported.
    """

    name = "stacked-fp8-scale"
    advice = "keep one scale for each part, or requantize the parts to the shared scale"
    anchors = ("cat", "stack")

    def check(self, value: Value) -> Defect | None:
        stack = Stack.of(value)
        remedies = [] if stack is None else list(_remedies(stack))
        if not remedies:
            return None
        problem = (
            f"{len(remedies[0][0].stack.parts)} FP8 tensors are joined under one of their scales, with no rescaling"
        )
        involved = [x for use, _, _ in remedies for x in (use.reader, use.scale.value)]
        if doubt := next((use.pairing.doubt for use, _, _ in remedies if use.pairing.doubt), None):
            return Defect(value, problem, doubt, involved)

        def repair() -> None:
            for use, _, apply in remedies:
                apply(use)

        return Defect(value, problem, Repair(remedies[0][1], repair), involved)


def _remedies(stack: Stack) -> Iterator[Remedy]:
    for reader, steps in readers(stack.value, _keeps_codes):
        widened = next((step for step in steps if step.is_float and step.dtype not in FP8), None)
        others = [operand for operand in reader.operands if operand is not steps[-1]]
        if widened is None and reader.op == "scaled_mm":
            scale = reader.operands[2 + reader.operands.index(steps[-1])]
            yield from ((use, _KEPT, multiply_parts) for use in _uses(stack, steps, reader, [scale]))
        elif widened is None and reader.op not in ("cat", "stack"):
            scales = _stored(stack.value) if reader.op in _STORES else others
            uses = [use for use in _uses(stack, steps, reader, scales) if use.scale.is_largest or use.pairing.divides]
            yield from ((use, _REQUANTIZED, requantize) for use in _best(uses))
        elif reader.op == "mul" or (reader.op == "div" and reader.operand is steps[-1]):
            yield from ((use, _KEPT, dequantize_parts) for use in _uses(stack, steps, reader, others))
        elif widened is not None and reader.op == "matmul" and len(reader.operands) == 2:
            for divides, scale in _later_factors(reader):
                apply = partial(rescale_parts, widened=widened, divides=divides)
                yield from ((use, _KEPT, apply) for use in _uses(stack, steps, reader, [scale]))


def _keeps_codes(value: Value) -> bool:
    return keeps_bits(value) or (is_transparent(value) and value.dtype not in FP8)


def _uses(stack: Stack, steps: list[Value], reader: Value, scales: list[Value]) -> list[Use]:
    shared = filter(None, (SharedScale.of(scale, len(stack.parts)) for scale in scales if scale.op != "number"))
    return [Use(stack, steps, reader, scale, pairing) for scale in shared if (pairing := pair(stack, scale))]


def _stored(value: Value) -> list[Value]:
    """The floating-point values that the graph returns or writes to its inputs."""
    flow = value.flow
    writers = [flow.value(node) for nodes in flow.writers.values() for node in nodes]
    stores = [flow.value(flow.graph.output_node()), *(writer for writer in writers if writer.op in _STORES)]
    return list(dict.fromkeys(x for store in stores for x in store.operands if x.is_float and store in x.users))


def _best(uses: list[Use]) -> list[Use]:
    """Of several scales that leave the graph with the codes, the one that belongs to them."""
    certain = [use for use in uses if use.pairing.evidence != "position" and not use.pairing.doubt]
    candidates = certain or uses
    if len({use.scale.form.root for use in candidates}) > 1:
        doubt = "it is not clear which of the returned scales goes with these codes"
        return [replace(candidates[0], pairing=replace(candidates[0].pairing, doubt=doubt))]
    return candidates[:1]


def _later_factors(product: Value, depth: int = 2) -> Iterator[tuple[bool, Value]]:
    """What the result of a matmul is multiplied by, or divided by (True), before anything else reads it."""
    uses = list(readers(product))
    if len(uses) != 1 or uses[0][0].op not in ("mul", "div") or not depth:
        return
    reader, steps = uses[0]
    for index, factor in enumerate(reader.operands):
        if factor is not steps[-1] and (index or reader.op == "mul"):
            terms = origin(factor).operands if origin(factor).op == "mul" else []
            yield from ((reader.op == "div", term) for term in (terms or [factor]))
    yield from _later_factors(reader, depth - 1)
