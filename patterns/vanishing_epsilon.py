from collections.abc import Iterator
from itertools import pairwise

import torch

from fixed_inductor.patterns.core.bounds import bounds
from fixed_inductor.patterns.core.numbers import compute, estimate, rounded, scale_factor
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import HALF, Value
from fixed_inductor.patterns.core.walk import is_probed, is_screened, is_transparent, readers, rearranges, trail
from fixed_inductor.patterns.core.widen import widen

#: Ops with a guard of their own, and its default.
_SELF_GUARDED = {"normalize": 1e-12, "cosine_similarity": 1e-8, "logit": 0.0}
#: The numbers at which an op is infinite. They apply to its first operand, except for the ops in `_LAST_OPERAND`.
_POLES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("div", "addcdiv", "rsqrt", "reciprocal", "log", "log2", "log10", "xlogy"), (0,)),
    **dict.fromkeys(("logit", "binary_cross_entropy"), (0, 1)),
    **dict.fromkeys(("atanh", "arctanh"), (-1, 1)),
    "log1p": (-1,),
}
_LAST_OPERAND = ("div", "addcdiv", "xlogy")
#: Ops that give a number if all that they combine is that number, or 0.
_SELECTIONS = ("cat", "stack", "sum", "mean", "amax", "amin")
_LARGEST_EPSILON = 0.01
_MAX_STEPS = 8


class VanishingEpsilon(Rule):
    """A guard against dividing by zero, or against `log(0)`, rounds away in the tensor's dtype.

    In fp16, `1e-8` is 0 and `1 - 1e-4` is 1; in bf16, `1 - 1e-3` is 1. `F.normalize` has such a guard by default, so
    in fp16 transformers' Swinv2 gives NaN on a padded image.

    ```python
    return (x - low) / (high - low + 1e-8)
    ```

    The guard may be a sum, a clamp, a maximum, a `where` or a factor, and may be lost at once or in a later cast.

    **Repair.** The guard and the division or logarithm that it protects run in fp32. A guard that fp32 loses too,
    such as `1 - 1e-8`, is only reported.

    **Left alone.** An explicit 0; a guard that the dtype can hold; one that protects nothing, or that another guard
    backs up; a result that is tested for NaN.
    """

    name = "vanishing-epsilon"
    advice = "compute it in float32, or use an epsilon that the dtype can hold"
    anchors = ("add", "sub", "mul", "clamp", "maximum", "minimum", "where", "threshold", *_SELF_GUARDED)

    def check(self, value: Value) -> Defect | None:
        losses = [(guard, steps) for guard in _guards(value) for steps in _unprotected(value, guard)]
        losses = [(guard, steps) for guard, steps in losses if _is_reached(value, guard)]
        if not losses or is_probed(value):
            return None
        curable = [(guard, steps) for guard, steps in losses if not _fails(guard, steps, torch.float32)]
        guard, steps = (curable or losses)[0]
        dtype = next((step.dtype for step in steps if step.dtype in HALF), value.dtype)
        problem = f"the guard {guard!r} rounds to {round(guard)} in {dtype}"
        if not curable:
            return Defect(value, problem, "float32 cannot hold it either", steps)
        region = [x for _, steps in curable for x in (*steps, *_numerator_guard(steps[-1]), *_while_huge(steps[-1]))]
        # A constant made as a tensor, as by `full_like`, is already rounded.
        constants = [x for step in region for x in step.operands if estimate(x) is not None]
        made = [x for constant in constants for x in constant.ancestors(4) if x.op != "input"]
        return Defect(value, problem, Repair("the guarded code runs in float32", lambda: widen(region + made)), region)


def _guards(value: Value) -> list[float]:
    """The constant operands that are close to 0, 1 or -1."""
    if not value.is_float:
        return []
    if value.op in _SELF_GUARDED:
        epsilon = estimate(value.read(value.option("eps", _SELF_GUARDED[value.op]))) or 0.0
        return ([epsilon, 1 - epsilon] if value.op == "logit" else [epsilon]) if epsilon else []
    numbers = [estimate(operand) for operand in value.operands]
    guards = [x for x in numbers if x and abs(x) < 1.5 and 0 < abs(x - round(x)) <= _LARGEST_EPSILON]
    return [guard for guard in guards if None in numbers and (value.op != "mul" or round(guard))]


def _is_reached(value: Value, guard: float) -> bool:
    """Whether the data can take the value that the guard is there for."""
    low, high = bounds(next((x for x in value.operands if estimate(x) is None), value))
    edge = -round(guard) if value.op == "add" else round(guard)
    return value.op in ("where", *_SELF_GUARDED) or low <= edge <= high


def _unprotected(start: Value, guard: float) -> Iterator[list[Value]]:
    """Each trail from a guard to an op that is infinite where the guard should have acted."""
    if start.op in _SELF_GUARDED:
        if _fails(guard, [start]):
            yield [start]
        return
    pending = [[start]]
    for steps in pending:
        for user in steps[-1].users:
            if _poles(user, steps[-1]):
                if _fails(guard, [*steps, user]) and not all(is_screened(x, user) for x, _ in readers(user)):
                    yield [*steps, user]
            elif len(steps) < _MAX_STEPS and len(pending) < 64 and _is_followed(user):
                pending.append([*steps, user])


def _fails(guard: float, steps: list[Value], dtype: torch.dtype | None = None) -> bool:
    """Whether the worst case for the guard ends on a pole, if each step is rounded to `dtype` or to its own."""
    start, pole = steps[0], steps[-1]
    number = rounded(guard, dtype or start.dtype)
    if start is pole:
        return number == round(guard)
    if start.op in ("add", "sub"):
        number -= round(guard)
    for before, step in pairwise(steps[:-1]):
        if (result := _follow(step, before, number)) is None:
            return False
        number = rounded(result, dtype or step.dtype)
    return number in _poles(pole, steps[-2])


def _poles(value: Value, operand: Value) -> tuple[int, ...]:
    if value.op == "pow":
        return (0,) if (estimate(value.operands[1]) or 0) < 0 else ()
    is_read = value.op in _POLES and value.operands[-1 if value.op in _LAST_OPERAND else 0] is operand
    return _POLES[value.op] if is_read else ()


def _is_followed(step: Value) -> bool:
    return rearranges(step) or step.op in _SELECTIONS or compute(step.op, *[1.0] * len(step.operands)) is not None


def _follow(step: Value, operand: Value, number: float) -> float | None:
    """What `step` gives where `operand` is `number`, and its other operands are of no help."""
    if rearranges(step) or step.op in _SELECTIONS:
        return number

    def worst(other: Value) -> float:
        return estimate(other) or (1.0 if step.op in ("mul", "div") else sorted([0.0, *bounds(other)])[1])

    return compute(step.op, *(number if x is operand else worst(x) for x in step.operands))


def _numerator_guard(pole: Value) -> list[Value]:
    """`(a + eps) / (b + eps)` is 1 at zero only if both guards hold."""
    steps = trail(pole.operand)
    return steps if pole.op == "div" and steps[0].op == "add" and _guards(steps[0]) else []


def _while_huge(pole: Value) -> list[Value]:
    """An inverse is huge at zero, until it is multiplied by the data or its logarithm is taken."""
    is_inverse = pole.op in ("rsqrt", "reciprocal", "pow") or (pole.op == "div" and estimate(pole.operand) is not None)
    ends = ("log", "log2", "log10", *(("mul",) if is_inverse else ()))
    uses = readers(pole, lambda step: is_transparent(step) or step.op == "sqrt" or scale_factor(step) is not None)
    return [x for reader, steps in uses if reader.op in ends and pole.op != "log" for x in (*steps, reader)]
