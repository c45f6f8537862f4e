import math

import torch

from fixed_inductor.patterns.core.numbers import bounds
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_transparent, is_view, origin
from fixed_inductor.patterns.core.widen import widen

_ARITHMETIC = ("view", "cast", "cat", "stack", "gather", "where", "add", "sub", "neg", "mul", "div", "matmul", "pow")
_ARITHMETIC += ("exp", "reciprocal")


class NarrowPositions(Rule):
    """Positions, timesteps or angles pass through half precision before a sine or cosine.

    bf16 holds whole numbers only up to 256, and an angle of 1000 only to the nearest 4. A cast, type promotion or
    autocast can all do it. transformers 5.27's Pegasus-X is 34% off at 1024 tokens in bf16.

    ```python
    angles = torch.outer(torch.arange(length).to(x.dtype), frequencies.to(x.dtype))
    return angles.cos(), angles.sin()
    ```

    **Repair.** Positions, frequencies and angles stay in fp32. Some checkpoints were trained with the rounding, so
    this rule only reports unless `opt_in` names it. It cannot repair a frequency buffer that
    `model.to(torch.bfloat16)` has already rounded, and reports that too.

    **Left alone.** Positions that the dtype holds exactly; small angles; sines of activations.
    """

    name = "narrow-positions"
    advice = "keep positions, frequencies and angles in float32, and cast the sine and cosine"
    anchors = ("sin", "cos", "polar")
    opt_in = True

    def check(self, value: Value) -> Defect | None:
        angle = value.operands[-1]
        region, leaves = _computation(angle)
        if not any(x.dtype in HALF for x in (*region, *leaves)) or not _has_positions(region, leaves):
            return None
        if bounds(angle).magnitude <= 2 * math.pi:
            return None
        if lossy := [x for x in region if _loses_digits(x)]:
            first = min(lossy, key=lambda x: x.node)
            problem = f"positions or angles are rounded to {first.dtype} before a sine or cosine"
            return Defect(first, problem, Repair("they stay in float32", lambda: widen([*region, value])), [value])
        for leaf in leaves:
            if leaf.dtype in HALF and leaf.input and leaf.input.is_state and not leaf.input.is_parameter:
                first = min((x for x in region if leaf in x.operands), key=lambda x: x.node, default=value)
                problem = f"a buffer of frequencies is stored in {leaf.dtype}"
                return Defect(first, problem, "its digits were lost when the module was cast", [value])
        return None


def _computation(angle: Value) -> tuple[list[Value], list[Value]]:
    """The floating-point arithmetic behind an angle, and the tensors that it starts from."""
    region, leaves, pending, seen = [], [], [angle], {angle}
    while pending and len(region) < 64:
        value = pending.pop()
        is_factory = value.op in ("arange", "linspace", "full")
        if value.is_float and (is_factory or (value.op in _ARITHMETIC and not _is_layer(value))):
            region.append(value)
            sources = [x for x in value.operands if x not in seen and x.tensor is not None and not is_factory]
            seen.update(sources)
            pending += sources
        else:
            leaves.append(value)
    return region, leaves


def _is_layer(value: Value) -> bool:
    """A matmul that sums over something, unlike an outer product."""
    if value.op != "matmul" or value.spelling in ("outer", "ger"):
        return False
    if value.spelling == "einsum":
        inputs, _, output = value.option("equation").replace(" ", "").partition("->")
        letters = [letter for letter in inputs if letter.isalpha()]
        return not set(letters) <= set(output) if output else len(set(letters)) < len(letters)
    return value.operand.shape[-1] != 1


def _has_positions(region: list[Value], leaves: list[Value]) -> bool:
    """A range, an integer tensor that is counted with, or a table of every value times every frequency."""
    indices = {x for value in region if value.op == "gather" for x in value.operands[1:]}
    if any(x.op == "arange" for x in region) or any(x.is_integer and x not in indices for x in leaves):
        return True
    is_learned = any(leaf.input is not None and leaf.input.is_parameter for leaf in leaves)
    return not is_learned and any(_is_outer_product(x) for x in region)


def _is_outer_product(value: Value) -> bool:
    sizes = [math.prod(origin(x, is_transparent).shape) for x in value.operands]
    is_product = value.op == "matmul" or (value.op in ("mul", "div") and value.operands[1].tensor is not None)
    return (
        is_product
        and len(sizes) == 2
        and sizes[0] * sizes[1] == math.prod(value.shape)
        and max(sizes) > 1
        and (min(sizes) > 1 or all(x.shape for x in value.operands))
    )


def _loses_digits(value: Value) -> bool:
    if value.dtype not in HALF or is_view(value) or value.op in ("cat", "stack", "gather", "where", "neg", "full"):
        return False
    whole_limit = 2 / torch.finfo(value.dtype).eps
    return not (_is_whole(value) and bounds(value).magnitude <= whole_limit)


def _is_whole(value: Value) -> bool:
    if value.op == "number":
        return not isinstance(value.example, float | torch.SymFloat)
    if value.op == "arange":
        return not any(isinstance(argument, float) and argument % 1 for argument in value.node.args)
    is_closed = value.op in ("view", "cast", "add", "sub")
    return not value.is_float or (is_closed and all(map(_is_whole, value.operands)))
