import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fixed_inductor.patterns.core.edit import insert, repeat, replace, replay, set_operand
from fixed_inductor.patterns.core.numbers import bounds
from fixed_inductor.patterns.core.pattern import Match, Op, Pattern, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_probed, origin, readers, same_elements, trail

_BASES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
_LOG = ("log", "log2", "log10")
_LOG_PROBABILITIES = ("log_softmax", "log_sigmoid", "input", "sub", *_LOG)


def _logsumexp(x: Tensor, total: Value) -> Tensor:
    return x.logsumexp(total.option("dim", tuple(range(x.dim()))), total.option("keepdim", False))


# "inner" is the node that the stable form is computed at. The views between it and the logarithm are replayed.
_X, _Y = Var("x"), Var("y")
_EXP, _SIGMOID = Op("exp", _X, name="inner"), Op("sigmoid", _X, name="inner")
_EXP_X, _EXP_Y = Op("exp", _X, direct=True), Op("exp", _Y, direct=True)
_FORMS: dict[str, tuple[Pattern, Callable[..., Tensor]]] = {
    "log(sigmoid(x))": (Op(_LOG, _SIGMOID), lambda m, x: F.logsigmoid(x)),
    "log(1 - sigmoid(x))": (Op(_LOG, 1 - _SIGMOID) | Op("log1p", -_SIGMOID), lambda m, x: F.logsigmoid(-x)),
    "log(1 + exp(x))": (Op(_LOG, 1 + _EXP) | Op("log1p", _EXP), lambda m, x: -F.logsigmoid(-x)),
    "log(1 / (1 + exp(x)))": (Op(_LOG, 1 / (1 + _EXP)), lambda m, x: F.logsigmoid(-x)),
    "log(softmax(x))": (
        Op(_LOG, Op("softmax", _X, name="inner")),
        lambda m, x: x.log_softmax(m["inner"].option("dim", 0 if x.dim() in (0, 1, 3) else 1)),
    ),
    "log(sum(exp(x)))": (Op(_LOG, Op("sum", _EXP_X, name="inner")), lambda m, x: _logsumexp(x, m["inner"])),
    "log(exp(x) / sum(exp(x)))": (
        Op(_LOG, Op("div", _EXP_X, Op("sum", _EXP_X, name="total", direct=True), name="inner")),
        lambda m, x: x - _logsumexp(x, m["total"]),
    ),
    "log(exp(x) + exp(y))": (Op(_LOG, Op("add", _EXP_X, _EXP_Y, name="inner")), lambda m, x, y: torch.logaddexp(x, y)),
}


class LogOfExp(Rule):
    """A logarithm is taken of a sigmoid, softmax or exponential that may have become 0 or infinity.

    `log(sigmoid(-120))` is -inf in fp32, with a NaN gradient. Reward and preference losses meet such margins.
    `p * log(p)` is NaN where `p` is 0, as for a masked logit.

    ```python
    loss = -torch.log(torch.sigmoid(chosen - rejected))
    ```

    **Repair.** `logsigmoid`, `log_softmax`, softplus or `logsumexp` takes its place, with that function's gradient.
    `p * log(p)` is 0 where `p` is 0.

    **Left alone.** An added epsilon or a clamp, before or after; an exponent that is known to be safe, such as
    `-abs(x)` or `x - x.max()`; a result that is tested for infinity.
    """

    name = "log-of-exp"
    advice = "use F.logsigmoid, F.log_softmax, F.softplus, torch.logsumexp or torch.xlogy"
    anchors = (*_BASES, "mul")

    def check(self, value: Value) -> Defect | None:
        defect = _check_entropy(value) if value.op == "mul" else _check_logarithm(value)
        return None if defect is None or is_probed(value) else defect


def _check_logarithm(log: Value) -> Defect | None:
    found = ((name, match, stable) for name, (form, stable) in _FORMS.items() if (match := form.match(log)))
    name, match, stable = next(found, ("", None, None))
    if match is None or stable is None or _is_safe(name, match):
        return None
    if all(reader.op in ("clamp", "maximum") for reader, _ in readers(log)):
        return None
    inner, base = match["inner"], _BASES[log.op]
    wide = torch.promote_types(inner.example.dtype, torch.float32)

    def repair() -> None:
        captures = [match[key] for key in ("x", "y") if key in match]
        result = insert(inner, lambda *xs: stable(match, *(x.to(wide) for x in xs)), *captures)
        replace(log, lambda y: y if base == 1 else y / base, replay(match.steps["inner"], result))

    return Defect(
        log, f"{name} is infinite for large inputs", Repair("the stable form takes its place", repair), [inner]
    )


def _is_safe(name: str, match: Match) -> bool:
    x = match["x"]
    if bounds(x).magnitude <= 8:
        return True
    if name in ("log(1 + exp(x))", "log(1 / (1 + exp(x)))"):
        return bounds(x).high <= 8 or (x.op in ("clamp", "minimum") and bounds(x).high < math.inf)
    is_shifted = origin(x).op == "sub" and origin(origin(x).operands[1]).op in ("amax", "maximum", "logsumexp")
    return is_shifted and name in ("log(sum(exp(x)))", "log(exp(x) + exp(y))")


def _check_entropy(product: Value) -> Defect | None:
    for index, (factor, term) in ((1, product.operands), (0, product.operands[::-1])):
        p = origin(factor, _keeps_magnitude)
        if p.is_float and (log := _logarithm_of(p, term)) and bounds(p).low <= 0:
            is_masked = any(reader.op == "where" for reader, _ in readers(product))
            repair = Repair("it is 0 there", partial(_zero_at_zero, product, index, log))
            return None if is_masked else Defect(product, "p * log(p) is NaN where p is 0", repair, [log])
    return None


def _logarithm_of(p: Value, term: Value) -> Value | None:
    """The node in `term` that is the logarithm of `p`, alone or in a divergence."""
    term = origin(term, _keeps_magnitude)
    if p.op == "exp" and same_elements(p.operand, term):
        return term if origin(term).op in _LOG_PROBABILITIES else None
    if p.op == "softmax" and term.op == "log_softmax" and same_elements(p.operand, term.operand):
        return term
    if term.op in _LOG:
        argument = term.operand.operand if term.operand.op == "div" else term.operand
        return term if same_elements(p, argument) else None
    return _logarithm_of(p, term.operand) if term.op == "sub" else None


def _keeps_magnitude(value: Value) -> bool:
    return value.op in ("neg", "cast") and value.is_float and value.operand.is_float


def _zero_at_zero(product: Value, index: int, log: Value) -> None:
    term, factor = product.operands[index], product.operands[1 - index]
    if log.op in _LOG:  # A copy of the logarithm that never sees 0, where its gradient would be 0 / 0.
        safe = repeat(log, {0: insert(log, lambda x: torch.where(x == 0, 1.0, x), log.operand)})
        for step in trail(term, lambda step: step is not log)[1:]:
            safe = repeat(step, {0: safe})
        term = safe
    set_operand(product, index, insert(product, lambda p, y: torch.where(p == 0, 0.0, y), factor, term))
