import math

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    HALF,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Var,
    Verdict,
    facts,
    ops,
    paths,
    widen,
)

#: An fp32 input with elements this large holds timesteps or angles, if it goes into a sine.
_LARGE = 64
_ANGLE = Var("angle", lambda value: value.is_float)
_IMAGINARY = Var(where=lambda value: isinstance(value.example, complex) or bool(value.dtype and value.dtype.is_complex))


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

    **Left alone.** Positions and angles that the dtype holds exactly, at a length that is static; angles within one
    turn; sines of activations.
    """

    name = "narrow-positions"
    advice = "keep positions, frequencies and angles in float32, and cast the sine and cosine"
    opt_in = True
    pattern = Op(Trait.PERIODIC, _ANGLE) | Op(ops.POLAR, Var(), _ANGLE) | Op(ops.EXP, _IMAGINARY * _ANGLE)

    def judge(self, match: Match, facts: Facts) -> Verdict:
        wave, angle = match.root, match["angle"]
        region, leaves = list[Value](), list[Value]()
        for value in paths.upstream(angle, _is_arithmetic):
            (region if _is_arithmetic(value) else leaves).append(value)
            if leaves and _is_activation(leaves[-1], angle):
                return LeftAlone("it is the sine of an activation")
        if not any(x.dtype in HALF for x in (*region, *leaves)) or not _has_positions(region, leaves):
            return None
        unwrapped = paths.origin(angle, lambda step: paths.is_transparent(step) or step.op is ops.REMAINDER)
        if facts.sampled_range(unwrapped).magnitude <= 2 * math.pi * (1 + 2**-7):
            return LeftAlone("the angles are within one turn")

        if lossy := list(filter(_loses_digits, region)):
            first = min(lossy, key=lambda x: (x.is_inserted, x))
            problem = f"positions or angles are rounded to {first.dtype} before a sine or cosine"
            return Defect(first, problem, Repair("they stay in float32", lambda: widen([*region, wave])), [wave])
        if buffer := next(filter(_is_rounded_buffer, leaves), None):
            first = min((x for x in region if buffer in x.operands), default=wave)
            problem = f"a buffer of frequencies is stored in {buffer.dtype}"
            advice = f"load the model with dtype={buffer.dtype} instead of casting it, so that the buffer stays float32"
            return Defect(first, problem, "its digits were lost when the module was cast", [wave], advice)
        return LeftAlone("the dtype holds the positions and angles exactly")


def _is_arithmetic(value: Value) -> bool:
    """Whether it may be a step from positions and frequencies to angles."""
    if value.op is ops.GETITEM:
        return value.is_float and value.operand.op is ops.MESHGRID
    is_formula = value.op.fold is not None or value.op in (ops.CAST, ops.EXP, ops.REMAINDER, ops.CUMSUM)
    return value.is_float and (
        is_formula or value.has(Trait.MOVES | Trait.FACTORY | Trait.SCALES) or _is_outer_product(value)
    )


def _is_outer_product(value: Value) -> bool:
    """Every element of one tensor times every element of another, as opposed to a layer's sums of products."""
    if value.op not in (ops.MATMUL, ops.KRON, ops.MUL, ops.DIV) or len(value.operands) != 2:
        return False
    a, b = value.operands
    if value.spelling == "einsum":
        inputs, _, output = value.option("equation").partition("->")
        letters = [letter for letter in inputs if letter.isalpha()]
        return set(letters) <= set(output) if output else len(set(letters)) == len(letters)
    if value.op is ops.MATMUL:
        return value.spelling in ("outer", "ger") or a.shape[-1] == 1
    sizes = [paths.origin(x).numel for x in (a, b)]
    return math.prod(sizes) == value.numel > 1 and (min(sizes) > 1 or bool(a.shape and b.shape))


def _is_activation(leaf: Value, angle: Value) -> bool:
    """Half-precision data with a number of its own for every angle."""
    is_state = leaf.input is not None and leaf.input.is_state
    return (
        leaf.dtype in HALF and leaf.numel == angle.numel and sum(size > 1 for size in leaf.shape) > 1 and not is_state
    )


def _has_positions(region: list[Value], leaves: list[Value]) -> bool:
    """A range, a count, large fp32 inputs, or a table of every value times every fixed frequency."""
    indices = {index for value in region for index in value.selectors}
    if any(x.op in (ops.ARANGE, ops.LINSPACE) for x in region) or any(
        x.is_integer and x not in indices for x in leaves
    ):
        return True
    if any(leaf.input and leaf.input.is_parameter for leaf in leaves):
        return False
    wide = (leaf for leaf in leaves if leaf.dtype in (torch.float32, torch.float64))
    return any(map(_is_outer_product, region)) or any(facts.sample(_holds_large_numbers, leaf) for leaf in wide)


def _loses_digits(value: Value) -> bool:
    is_lossless = (
        paths.is_view(value) or value.has(Trait.MOVES | Trait.PICKS) or value.op in (ops.NEG, ops.FULL, ops.GETITEM)
    )
    return value.dtype in HALF and not is_lossless and not facts.is_exact(value)


def _is_rounded_buffer(leaf: Value) -> bool:
    is_buffer = leaf.input is not None and leaf.input.is_state and not leaf.input.is_parameter
    return leaf.dtype in HALF and is_buffer and not facts.sample(_holds_powers_of_two, leaf)


def _holds_large_numbers(x: Tensor) -> bool:
    return bool((x.abs() > _LARGE).any())


def _holds_powers_of_two(x: Tensor) -> bool:
    return bool((x.float().frexp().mantissa.abs() <= 0.5).all())
