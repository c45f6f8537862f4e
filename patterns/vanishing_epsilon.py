import torch

from fixed_inductor.patterns.core.numbers import estimate, rounded
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_probed, is_transparent, readers, rearranges
from fixed_inductor.patterns.core.widen import widen

#: Ops with a guard of their own, and its default.
_SELF_GUARDED = {"normalize": 1e-12, "cosine_similarity": 1e-8, "logit": 0.0}
_LOGS = ("log", "log2", "log10", "log1p", "logit", "atanh", "arctanh", "binary_cross_entropy")
_INVERSES = ("rsqrt", "reciprocal")


class VanishingEpsilon(Rule):
    """A guard against dividing by zero, or against `log(0)`, rounds away in the tensor's dtype.

    In fp16, `1e-8` is 0 and `1 - 1e-4` is 1; in bf16, `1 - 1e-3` is 1. `F.normalize` has such a guard by default, so
    in fp16 transformers' Swinv2 gives NaN on a padded image.

    ```python
    return (x - low) / (high - low + 1e-8)
    ```

    **Repair.** The guard and the division or logarithm that it protects run in fp32. A guard that fp32 loses too,
    such as `1 - 1e-8`, is only reported.

    **Left alone.** An explicit 0; a guard that the dtype can hold; one that protects nothing.
    """

    name = "vanishing-epsilon"
    advice = "compute it in float32, or use an epsilon that the dtype can hold"
    anchors = ("add", "sub", "clamp", "maximum", "minimum", *_SELF_GUARDED)

    def check(self, value: Value) -> Defect | None:
        lost = [number for number in _guards(value) if _vanishes(number, value.dtype)] if value.is_float else []
        region = _guarded_region(value) if lost else []
        if not region or is_probed(value):
            return None
        problem = f"the guard {lost[0]!r} rounds to {round(lost[0])} in {value.dtype}"
        if value.dtype not in HALF or all(_vanishes(number, torch.float32) for number in lost):
            return Defect(value, problem, "float32 cannot hold it either", region)
        # A constant made as a tensor, as by `full_like`, is already rounded.
        constants = [x for operand in value.operands if estimate(operand) is not None for x in operand.ancestors(4)]
        repair = Repair("the guarded code runs in float32", lambda: widen([*region, *filter(_is_computed, constants)]))
        return Defect(value, problem, repair, region)


def _guards(value: Value) -> list[float]:
    if value.op in _SELF_GUARDED:
        epsilon = estimate(value.read(value.option("eps", _SELF_GUARDED[value.op]))) or 0.0
        return [epsilon, 1 - epsilon] if value.op == "logit" else [epsilon]
    numbers = [estimate(operand) for operand in value.operands]
    return [] if None not in numbers else [number for number in numbers if number is not None]


def _vanishes(number: float, dtype: torch.dtype | None) -> bool:
    edge = round(number) if abs(number) < 1.5 else number
    return number != edge and rounded(number, dtype) == edge


def _is_computed(value: Value) -> bool:
    return value.op not in ("input", "number")


def _guarded_region(guard: Value) -> list[Value]:
    """The values from the guard to what it protects. An inverse is huge at zero, so its product belongs to it."""
    if guard.op in _SELF_GUARDED:
        return [guard]
    region = []
    for reader, steps in readers(guard, _passes_zero):
        divides = reader.op == "div" and reader.operands[1] is steps[-1]
        inverts = reader.op in _INVERSES or (reader.op == "pow" and (estimate(reader.operands[1]) or 0) < 0)
        if divides or inverts or reader.op in _LOGS:
            region += [*steps, reader]
        if divides or inverts:
            is_inverse = inverts or estimate(reader.operand) is not None
            for user, path in readers(reader, is_transparent):
                if user.op in _LOGS or (is_inverse and user.op == "mul"):
                    region += [*path, user]
        elif reader.op == "div":  # The numerator of a ratio whose logarithm is taken.
            region += [x for user, path in readers(reader) if user.op in _LOGS for x in (*steps, *path, user)]
    return region


def _passes_zero(value: Value) -> bool:
    """Whether the result is singular when the guard is lost: a root, a rescaling, a further limit, or `1 - p`."""
    if value.op in ("sub", "add"):
        return any(abs(estimate(operand) or 0) == 1 for operand in value.operands)
    if value.op in ("div", "pow"):
        return (estimate(value.operands[1]) or 0) > 0
    return rearranges(value) or value.op in ("sqrt", "neg", "abs", "mul", "clamp", "minimum")
