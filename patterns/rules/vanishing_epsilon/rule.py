import math

import torch

from fixed_inductor.patterns import (
    HALF,
    Defect,
    Facts,
    Failure,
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
from fixed_inductor.patterns.rules.vanishing_epsilon.guards import (
    SELF_GUARDED,
    fails,
    guards,
    is_needed,
    is_scaled,
    trails_to_poles,
    worst_case,
)
from fixed_inductor.patterns.rules.vanishing_epsilon.squares import judge_state, small_terms

#: A guard, and the trail from it to the op that it protects.
Guarded = tuple[float, list[Value]]


class VanishingEpsilon(Rule):
    """A guard against dividing by zero, or against `log(0)`, rounds away in the tensor's dtype.

    In fp16, `1e-8` is 0 and `1 - 1e-4` is 1; in bf16, `1 - 1e-3` is 1. `F.normalize` has such a guard by default, so
    in fp16 transformers' Swinv2 gives NaN on a padded image. So has `torch.optim.Adam`, on fp16 weights.

    ```python
    return (x - low) / (high - low + 1e-8)
    ```

    The guard may be a sum, a clamp, a maximum, a `where` or a factor, and may be lost at once or in a later cast. One
    that fp16 holds counts too if its inverse overflows, as in `x * (1 / size.clamp(min=1e-6))`.

    **Repair.** The guard, the squares under it, and the division or logarithm that it protects run in fp32. These are
    only reported, since no graph can mend them: a guard that fp32 loses too, such as `1 - 1e-8`; an inverse that is
    handed on in fp16; and an optimizer's fp16 state, which forgets the square of any gradient below about 0.005.

    **Left alone.** An explicit 0; a guard that the dtype can hold; one that protects nothing, or that another guard
    backs up; a result that is tested for NaN.
    """

    name = "vanishing-epsilon"
    fails_when = "small"
    advice = "compute it in float32, or use an epsilon that the dtype can hold"
    pattern = (
        Op((ops.ADD, ops.SUB, ops.MUL, ops.WHERE, *SELF_GUARDED))
        | Op(Trait.PICKS, Var(), Var())
        | Op("copy_", Var("state"), dtype=[torch.float16])
    )

    def judge(self, match: Match, facts: Facts) -> Verdict:
        value = match.root
        if "state" in match:
            return judge_state(value)
        trails = [(guard, steps) for guard in guards(value) for steps in trails_to_poles(value)]
        lost = [
            (guard, steps) for guard, steps in trails if fails(guard, steps) and not fails(guard, steps, torch.float64)
        ]
        if not (failures := lost or [trail for trail in trails if _inverse_overflows(*trail)]):
            return None
        if not (failures := [(guard, steps) for guard, steps in failures if is_needed(value, guard)]):
            return LeftAlone("the data never takes the value that the guard is there for")
        if not (failures := [x for x in failures if not facts.is_handled(x[1][-1], Failure.NON_FINITE)]):
            return LeftAlone("the program handles the result")
        return _lost_guard(value, failures) if lost else _huge_inverse(value, failures)


def _lost_guard(value: Value, losses: list[Guarded]) -> Defect:
    curable = [(guard, steps) for guard, steps in losses if not fails(guard, steps, torch.float32)]
    guard, steps = (curable or losses)[0]
    dtype = next((step.dtype for step in steps if step.dtype in HALF), value.dtype)
    rounds = "is scaled at run time, and may round" if any(map(is_scaled, value.data)) else "rounds"
    problem = f"the guard {guard!r} {rounds} to {round(guard)} in {dtype}"
    if not curable:
        return Defect(value, problem, "float32 cannot hold it either", steps)
    poles = [steps[-1] for _, steps in curable]
    region = [step for _, steps in curable for step in steps]
    region += [step for pole in poles for step in (*_numerator_guard(pole), *_while_huge(pole))]
    # A constant made as a tensor, as by `full_like`, is already rounded.
    constants = [x for step in region for x in step.operands if facts.sampled_value(x) is not None]
    before = [x for constant in constants for x in paths.upstream(constant)]
    before += [x for pole in poles if dtype == torch.float16 for x in small_terms(value, pole)]
    return Defect(value, problem, Repair("the guarded code runs in float32", lambda: widen(region + before)), region)


def _huge_inverse(value: Value, overflows: list[Guarded]) -> Defect:
    """The guard stays in fp16, so that whatever else reads it sees the number that was inverted."""
    poles = [steps[-1] for _, steps in overflows]
    problem = f"the inverse of the guard {overflows[0][0]!r} overflows in {torch.float16}"
    if any(reader.is_result or reader.op == "copy_" for pole in poles for reader, _ in _uses_of_inverse(pole)):
        return Defect(value, problem, "the inverse itself is handed on in float16", poles)
    region = [step for pole in poles for step in _while_huge(pole)]
    return Defect(value, problem, Repair("it stays in float32 until it is applied", lambda: widen(region)), region)


def _inverse_overflows(guard: float, steps: list[Value]) -> bool:
    """Whether the guard is held, and is inverted into a factor that fp16 cannot hold."""
    pole = steps[-1]
    if len(steps) == 1 or not _is_inverse(pole):
        return False
    trails = ([*steps[:-1], *later] for end, later in _uses_of_inverse(pole) if end.op is ops.MUL)
    ends = ((worst_case(guard, trail), worst_case(guard, trail, torch.float32)) for trail in trails)
    return any(math.isinf(narrow or 0) and math.isfinite(wide or math.inf) for narrow, wide in ends)


def _numerator_guard(pole: Value) -> list[Value]:
    """`(a + eps) / (b + eps)` is 1 at zero only if both guards hold."""
    steps = paths.trail(pole.operand)
    return steps if pole.op is ops.DIV and steps[0].op is ops.ADD and guards(steps[0]) else []


def _is_inverse(pole: Value) -> bool:
    return len(facts.product(pole).numerator) == 0 or pole.op in (ops.RSQRT, ops.POW)


def _uses_of_inverse(pole: Value) -> list[tuple[Value, list[Value]]]:
    return list(paths.readers(pole, lambda x: paths.is_transparent(x) or x.op is ops.SQRT or facts.sampled_scale(x)))


def _while_huge(pole: Value) -> list[Value]:
    """An inverse is huge at zero, until it scales the data or its logarithm is taken."""
    if pole.has(Trait.LOGARITHM):
        return []
    scalings = (ops.MUL, ops.DIV, ops.RECIPROCAL) if _is_inverse(pole) else ()
    ends = ((end, steps) for end, steps in _uses_of_inverse(pole) if end.has(Trait.LOGARITHM) or end.op in scalings)
    return [step for end, steps in ends for step in (*steps, end)]
