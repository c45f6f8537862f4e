import dataclasses
from collections.abc import Callable, Iterator

from fixed_inductor.patterns import (
    FP8,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    facts,
    ops,
    paths,
)
from fixed_inductor.patterns.rules.stacked_fp8_scale.pairing import pair
from fixed_inductor.patterns.rules.stacked_fp8_scale.products import can_multiply_parts, multiply_parts
from fixed_inductor.patterns.rules.stacked_fp8_scale.repairs import (
    Use,
    dequantize_parts,
    requantize,
    requantize_for_all_readers,
)
from fixed_inductor.patterns.rules.stacked_fp8_scale.sampled import scales_are_large
from fixed_inductor.patterns.rules.stacked_fp8_scale.stack import Monomial, SharedScale, Stack


class StackedFp8Scale(Rule):
    """FP8 tensors with different scales are joined under the largest scale, and their codes are not rescaled.

    Every part but one is inflated. For fused Q, K and V weights, the product is 97% off.

    ```python
    weight = torch.cat([q.codes, k.codes, v.codes])
    scale = torch.stack([q.scale, k.scale, v.scale]).max()
    ```

    **Repair.** Codes that are dequantized in the graph keep their own scales. So do those fed to a scaled matmul, by
    separate products or one scale for each row, unless they are interleaved or the GPU does not take their sizes.
    Those, and codes that leave the graph with one scale, are requantized to the largest by one kernel; the part with
    that scale keeps its bits. Scales may multiply or divide.

    A part is paired with the scale that the graph quantized it with; failing that, with the one of the same owner
    (`q.codes` with `q.scale`, `codes[1]` with `scales[1]`); failing that, by position. A pairing in doubt is only
    reported.

    **Left alone.** Parts that are requantized in the graph, or quantized with the shared maximum; a fused checkpoint,
    whose unused scales are negative. Inputs whose codes show that they were rescaled at load time are only reported.
    That is asked again whenever the codes or the scales are replaced or written. A graph that takes the ratio of a
    scale to the shared one may correct its result elsewhere, and is only reported too.
    """

    name = "stacked-fp8-scale"
    advice = "keep one scale for each part, or requantize the parts to the shared scale"
    pattern = Op(Trait.JOINS)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        value = match.root
        if (stack := Stack.of(value)) is None:
            return None
        if not (repairs := [(use, apply) for use, apply in _repairs(stack) if not use.pairing.is_fused]):
            return LeftAlone("no reader takes the codes under the largest of several different scales")
        problem = f"{len(stack.parts)} FP8 tensors are joined under one of their scales, with no rescaling"
        involved = [x for use, _ in repairs for x in (use.reader, use.shared.extreme)]
        if doubt := next((use.pairing.doubt for use, _ in repairs if use.pairing.doubt), None):
            return Defect(value, problem, doubt, involved)
        if any(use.shared.has_ratios for use, _ in repairs):
            return Defect(value, problem, "the program takes ratios of the scales, and may make up for it", involved)
        if _is_differentiated(stack, [use for use, _ in repairs]):
            repairs = [(repairs[0][0], requantize_for_all_readers)]

        def repair() -> None:
            for use, apply in repairs:
                apply(use)

        is_lossless = all(apply in (dequantize_parts, multiply_parts) for _, apply in repairs)
        outcome = "each part keeps its own scale" if is_lossless else "the parts are requantized to the largest scale"
        return Defect(value, problem, Repair(outcome, repair), involved)


def _repairs(stack: Stack) -> Iterator[tuple[Use, Callable[[Use], None]]]:
    """Each use of the codes under a shared scale, and how to repair it."""
    for reader, path in stack.readers():
        is_widened = path[-1].is_float and path[-1].dtype not in FP8
        if reader.op is ops.SCALED_MM:
            if use := _scaled(stack, path, reader):
                yield use, multiply_parts if can_multiply_parts(use) else requantize
        elif is_widened or reader.op in (ops.MUL, ops.DIV):
            if use := _scaled(stack, path, reader):
                yield use, dequantize_parts
        elif not reader.has(Trait.JOINS) and (use := _handed_on(stack, path, reader)):
            yield use, requantize


def _is_differentiated(stack: Stack, uses: list[Use]) -> bool:
    """Whether autograd has already derived a gradient from these uses, and the codes have no others."""
    others = {reader for reader, _ in stack.readers()} - {use.reader for use in uses}
    is_late = any(use.reader.obstacle for use in uses)
    return is_late and all(use.is_coarsest for use in uses) and all(reader.op is ops.GRADIENT for reader in others)


def _scaled(stack: Stack, path: list[Value], reader: Value) -> Use | None:
    """The graph applies the shared scale, at the reader or after a product."""
    applied = list(_multipliers(reader, path[-1]))
    for factor, power in applied:
        if (shared := SharedScale.of(factor, len(stack.parts))) and (pairing := pair(stack, shared)):
            others = (other for other, _ in applied if other is not factor)
            is_corrected = any(paths.is_computed_from(other, source) for other in others for source in shared.sources)
            if not is_corrected and abs(power) == 1 and pairing.power in (None, power):
                return Use(stack, path, reader, shared, power, pairing)
    return None


def _multipliers(reader: Value, data: Value) -> Iterator[tuple[Value, int]]:
    """The factors that `data` meets at `reader` and beyond, for as long as all that happens to it is linear."""
    while True:
        others = [operand for operand in reader.operands if operand is not data]
        if reader.op is ops.SCALED_MM and data in reader.operands[:2]:
            yield from (factor for scale in reader.operands[2:4] for factor in facts.product(scale).powers.items())
        elif len(others) == 1 and (reader.op is ops.MUL or (reader.op is ops.DIV and reader.operand is data)):
            sign = 1 if reader.op is ops.MUL else -1
            yield from ((factor, sign * power) for factor, power in facts.product(others[0]).powers.items())
        elif reader.op is not ops.MATMUL:
            return
        has_bias = len(reader.operands) > (4 if reader.op is ops.SCALED_MM else 2)
        if has_bias or len(following := list(paths.readers(reader))) != 1:
            return
        reader, data = following[0][0], following[0][1][-1]


def _handed_on(stack: Stack, path: list[Value], reader: Value) -> Use | None:
    """The codes and the shared scale leave the graph, or go to an op that cannot be seen into."""
    uses = {}
    companions = _stored(reader) if _is_store(reader) else reader.operands
    for scale in companions:
        shared = SharedScale.of(Monomial.of(scale).root, len(stack.parts))
        if shared and (pairing := pair(stack, shared)):
            if any(shared.is_listed_in(companion) for companion in companions):
                pairing = dataclasses.replace(pairing, doubt="each part's own scale is handed on too")
            if not pairing.power and scales_are_large(shared) == shared.is_largest:
                pairing = dataclasses.replace(pairing, doubt="it is not clear whether the scales multiply or divide")
            power = pairing.power or (1 if shared.is_largest else -1)
            uses[shared.extreme] = Use(stack, path, reader, shared, power, pairing)
    certainty = max((use.pairing.certainty for use in uses.values()), default=0)
    best = [use for use in uses.values() if use.pairing.certainty == certainty]
    if len(best) > 1:
        doubt = "it is not clear which of the returned scales goes with these codes"
        return dataclasses.replace(best[0], pairing=dataclasses.replace(best[0].pairing, doubt=doubt))
    return best[0] if best else None


def _is_store(value: Value) -> bool:
    return value.computes in (ops.OUTPUT, ops.COPY, ops.SETITEM)


def _stored(value: Value) -> list[Value]:
    """The floating-point values that the graph returns or writes to its inputs."""
    stores = filter(_is_store, value.flow)
    return [x for store in stores for x in store.operands if x.is_float and store in x.users]
