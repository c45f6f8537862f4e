import math

import torch

from fixed_inductor.patterns.core.bounds import bounds, is_exact
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_transparent, is_view, origin
from fixed_inductor.patterns.core.widen import widen

_RANGES = ("arange", "linspace")
_MOVES = ("view", "cat", "stack", "gather", "where", "neg", "clamp", "full", "meshgrid", "getitem")
_ARITHMETIC = ("cast", "add", "sub", "mul", "div", "pow", "exp", "reciprocal", "remainder", "cumsum", "addcmul")
_MAX_REGION = 64
#: An fp32 input with elements this large holds timesteps or angles, if it goes into a sine.
_LARGE = 64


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

    **Left alone.** Positions and angles that the dtype holds exactly, at the length being compiled; angles within one
    turn; sines of activations.
    """

    name = "narrow-positions"
    advice = "keep positions, frequencies and angles in float32, and cast the sine and cosine"
    anchors = ("sin", "cos", "polar", "exp")
    opt_in = True

    def check(self, value: Value) -> Defect | None:
        angle = _angle(value)
        if angle is None:
            return None
        region, leaves = _computation(angle)
        if not any(x.dtype in HALF for x in (*region, *leaves)) or any(_is_activation(x, angle) for x in leaves):
            return None
        unwrapped = origin(angle, lambda step: is_transparent(step) or step.op == "remainder")
        if not _has_positions(region, leaves) or bounds(unwrapped).magnitude <= 2 * math.pi:
            return None
        if lossy := [x for x in region if _loses_digits(x)]:
            first = min(lossy, key=lambda x: (x.is_inserted, x.node))
            problem = f"positions or angles are rounded to {first.dtype} before a sine or cosine"
            return Defect(first, problem, Repair("they stay in float32", lambda: widen([*region, value])), [value])
        for buffer in filter(_is_rounded_buffer, leaves):
            first = min((x for x in region if buffer in x.operands), key=lambda x: x.node, default=value)
            problem = f"a buffer of frequencies is stored in {buffer.dtype}"
            return Defect(first, problem, "its digits were lost when the module was cast", [value])
        return None


def _angle(value: Value) -> Value | None:
    if value.op != "exp":
        return value.operands[-1]
    is_rotation = value.example.is_complex() and value.operand.op == "mul"  # exp(1j * angle)
    return next((x for x in value.operand.operands if x.is_float), None) if is_rotation else None


def _computation(angle: Value) -> tuple[list[Value], list[Value]]:
    """The floating-point arithmetic behind an angle, and the tensors that it starts from."""
    region: list[Value] = []
    leaves, pending, seen = [], [angle], {angle}
    while pending and len(region) < _MAX_REGION:
        value = pending.pop()
        is_part = value.op in (*_RANGES, *_MOVES, *_ARITHMETIC) or _is_outer_product(value)
        if value.is_float and is_part and (value.op != "getitem" or value.operand.op == "meshgrid"):
            region.append(value)
            sources = [x for x in value.operands if x not in seen and x.tensor is not None]
            seen.update(sources)
            pending += sources
        else:
            leaves.append(value)
    return region, leaves


def _is_outer_product(value: Value) -> bool:
    """Every element of one tensor times every element of another, as opposed to a layer's sums of products."""
    if value.op not in ("matmul", "kron", "mul", "div") or len(value.operands) != 2:
        return False
    a, b = value.operands
    if value.spelling == "einsum":
        inputs, _, output = value.option("equation").partition("->")
        letters = [letter for letter in inputs if letter.isalpha()]
        return set(letters) <= set(output) if output else len(set(letters)) == len(letters)
    if value.op == "matmul":
        return value.spelling in ("outer", "ger") or a.shape[-1] == 1
    sizes = [math.prod(origin(x).shape) for x in (a, b)]
    return math.prod(sizes) == math.prod(value.shape) > 1 and (min(sizes) > 1 or bool(a.shape and b.shape))


def _is_activation(leaf: Value, angle: Value) -> bool:
    """Half-precision data with a number of its own for every angle."""
    is_state = leaf.input is not None and leaf.input.is_state
    is_full_size = math.prod(leaf.shape) == math.prod(angle.shape) and sum(size > 1 for size in leaf.shape) > 1
    return leaf.dtype in HALF and is_full_size and not is_state


def _has_positions(region: list[Value], leaves: list[Value]) -> bool:
    """A range, a count, large fp32 inputs, or a table of every value times every fixed frequency."""
    indices = {x for value in region if value.op == "gather" for x in value.operands[1:]}
    if any(x.op in _RANGES for x in region) or any(x.is_integer and x not in indices for x in leaves):
        return True
    inputs = [leaf.input for leaf in leaves if leaf.input is not None]
    if any(source.is_parameter for source in inputs):
        return False
    tables = [x.data for x in inputs if x.data is not None and x.data.dtype in (torch.float32, torch.float64)]
    return any(map(_is_outer_product, region)) or any(bool((table.abs() > _LARGE).any()) for table in tables)


def _loses_digits(value: Value) -> bool:
    return value.dtype in HALF and value.op not in _MOVES and not is_view(value) and not is_exact(value)


def _is_rounded_buffer(leaf: Value) -> bool:
    source = leaf.input
    if leaf.dtype not in HALF or source is None or not source.is_state or source.is_parameter:
        return False
    return source.data is None or bool((source.data.float().frexp().mantissa.abs() > 0.5).any())  # Not powers of two.
