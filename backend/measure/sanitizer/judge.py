"""Judges each result, and follows each failure until the program absorbs it or it reaches a result."""

import dataclasses
import math

import torch

from fixed_inductor.measure.deviation import TOLERANCE, Deviation, deviation, worst_element
from fixed_inductor.measure.dispatch import storage_length
from fixed_inductor.measure.sanitizer import symptoms
from fixed_inductor.measure.sanitizer.events import Site
from fixed_inductor.measure.sanitizer.ledger import Cause, Ledger
from fixed_inductor.measure.sanitizer.operators import Role
from fixed_inductor.measure.sanitizer.shadows import Shadow, Shadows
from fixed_inductor.measure.sanitizer.step import Operand, Step

#: A failure may hide for a few ops, as an overflowed variance does between its `rsqrt` and the product with that.
_GRACE = 4
#: Beyond this error, with no op to blame, the shadow is another trajectory and says nothing of the next op.
_ADRIFT = 0.25
#: A failure still shows in an error above this, or in one element that is off by `_ADRIFT`.
_LINGERS = 0.01


class Judge:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.shadows = ledger, Shadows(self.leaves)
        #: The first op that was given a NaN which no op had made.
        self.foreign_nan: Site | None = None

    def leaves(self, shadow: Shadow) -> None:
        """The storage is freed, or outlives the run."""
        if shadow.cause and shadow.is_wrong and not shadow.is_read:
            self.ledger.confirm(shadow.cause)

    def escape(self, operands: list[Operand]) -> None:
        """The operands go where the shadow cannot follow: into Python, a parameter, a sum or a custom op."""
        for x in operands:
            if x.shadow and x.shadow.cause and x.shadow.cause.is_pending and x.shadow.is_wrong:
                is_part = x.tensor.numel() < storage_length(x.tensor) and x.twin is not None
                if not is_part or _shows(x.before, x.exact, x.deviation, x.shadow.background):
                    self.ledger.confirm(x.shadow.cause)

    def keep(self, step: Step) -> None:
        """Gives the result a shadow and no verdict: it is a statistic that an op saves for its backward."""
        if not step.result.is_floating_point() or step.exact is None:
            self.shadows.drop(step.result)
            return
        shadow = Shadow(step.result.dtype, step.site, step.site, step.deviation, is_statistic=True)
        self._record(step, shadow)

    def stop_shadowing(self) -> None:
        """Frees all shadows but those of the failures that are still being followed."""
        self.shadows.retain(lambda shadow: shadow.cause is not None or not shadow.deviation.is_finite)

    def judge(self, step: Step) -> Shadow:
        shadow = self._floats(step) if step.result.is_floating_point() else self._integers(step)
        if step.is_written and self.shadows.is_parameter(step.result):
            # Weights are what they are: a shadow that trained its own would soon be another model.
            self.escape([x for x in step.operands if x.tensor is not step.result])
            self.leaves(shadow)
            self.ledger.release_held()
            step.exact = None
        elif shadow.cause and shadow.cause.is_confirmed and (step.deviation.is_finite or not step.is_shadowed):
            step.exact = None  # It has been told. The shadow starts again, to find the next.
        self._record(step, shadow)
        return shadow

    def _floats(self, step: Step) -> Shadow:
        is_suspect = not step.deviation.is_finite or symptoms.has_jumped(step)
        if is_suspect and self._restart_stale(step):
            _set_exact(step, step.recompute())
        is_mask = math.isinf(step.deviation.error) and symptoms.is_mask_overflow(step)
        if step.exact is not None and (is_mask or not step.deviation.is_exact_finite):
            result = step.result.double()
            is_off = result.isinf() if is_mask else result.isfinite() & ~step.exact.isfinite()
            _set_exact(step, torch.where(is_off, result, step.exact))
        shadow = self._inherit(step)
        carrier = _carrier(step)
        is_quantized = step.op.has(Role.QUANTIZES) or step.result.element_size() == 1

        if not step.deviation.is_finite:
            if not is_mask:
                self._non_finite(step, shadow, carrier)
        elif step.exact is None or is_quantized:
            if step.exact is None or step.deviation.error > TOLERANCE:
                self.escape(step.operands)
            if step.op.has(Role.CASTS) and not carrier and (cause := symptoms.underflow(step, least=0.5)):
                self.ledger.confirm(cause)
            step.exact = None
        elif not (carrier and self._follow(step, shadow, carrier)):
            self._accuracy(step, shadow)
        return shadow

    def _accuracy(self, step: Step, shadow: Shadow) -> None:
        """Judges a finite result that no earlier failure explains."""
        if step.op.has(Role.UPDATES) and step.is_shadowed and self._stalls(step, shadow):
            return
        if symptoms.has_jumped(step):
            _blame(shadow, symptoms.lost_accuracy(step), step.inherited_error)
        elif step.deviation.error > _ADRIFT and step.result.numel() > 2:
            step.exact = None

    def _non_finite(self, step: Step, shadow: Shadow, carrier: Shadow | None) -> None:
        earlier = carrier.cause if carrier and carrier.is_wrong else None
        # An infinity that float64 has too cannot explain one that it lacks.
        explains = carrier and (carrier.deviation.error or math.isfinite(step.deviation.error))
        if not (earlier and earlier.is_non_finite and explains) and (cause := symptoms.non_finite(step)):
            if earlier and not earlier.is_non_finite and not cause.is_overflow:
                cause.origin, cause.follows = earlier.site, earlier
                cause.problem += f" Before that, {earlier.problem}"
                earlier.is_excused = True
            _blame(shadow, cause, max((_background(x) for x in step.operands), default=0.0))
        elif earlier:
            _blame(shadow, earlier, max(map(_background, step.operands)))
        elif step.deviation.has_nan and any(x.shadow is None and x.deviation.has_nan for x in step.operands):
            self.foreign_nan = self.foreign_nan or step.site

    def _follow(self, step: Step, shadow: Shadow, carrier: Shadow) -> bool:
        """Passes an earlier failure on to a finite result. Returns whether it still shows there."""
        assert carrier.cause is not None and step.exact is not None
        background = max(map(_background, step.operands))
        is_comparable = carrier.cause.is_overflow or carrier.deviation.error or not carrier.cause.is_non_finite
        shows = bool(is_comparable) and _shows(step.result, step.exact, step.deviation, background)
        if shows and not carrier.is_wrong and not carrier.cause.is_non_finite and not symptoms.has_jumped(step):
            shows = False
        # A sum averages a wrong value out, which does not make it right. One that is too small may yet not matter,
        # and nor may one term of a gradient.
        is_summed = step.op.has(Role.SUMS) or step.op.is_attention
        may_fade = step.is_derived or (shows and carrier.cause.kind == "underflow")
        if is_summed and carrier.deviation.is_finite and not may_fade:
            self.escape(step.operands)
        grace = _GRACE if carrier.is_wrong else carrier.grace - 1
        if shows:
            _blame(shadow, carrier.cause, background)
        elif carrier.cause.is_overflow and carrier.cause.is_pending and symptoms.saturates(step):
            carrier.cause.problem += " The program then clamps the infinity, which does not bring the value back."
            self.ledger.confirm(carrier.cause)
        elif carrier.cause.is_non_finite and grace and not symptoms.absorbs(step):
            shadow.cause, shadow.grace, shadow.background = carrier.cause, grace, background
        return shows

    def _stalls(self, step: Step, shadow: Shadow) -> bool:
        is_parameter = bool(step.operands) and self.shadows.is_parameter(step.operands[0].tensor)
        is_parameter &= not torch.is_grad_enabled() and not step.site.module and not step.site.backward
        cause, shadow.streak = symptoms.stall(step, is_parameter)
        if cause := cause or symptoms.drift(step, shadow.rounds):
            self.ledger.confirm(cause)
            _blame(shadow, cause, 0.0)
        return cause is not None

    def _integers(self, step: Step) -> Shadow:
        """Decisions stay the program's, so integers have values in their shadow only behind a wrap."""
        shadow, carrier = Shadow(step.result.dtype, step.site, step.site, Deviation()), _carrier(step)
        earlier = carrier.cause if carrier and carrier.is_wrong else None
        exact, cause = step.exact, None
        wrong = None if exact is None else step.result != exact
        is_decision = step.op.has(Role.COMPARES | Role.RANKS) or step.result.dtype == torch.bool
        if wrong is None or not wrong.any():
            is_nan = carrier and carrier.deviation.has_nan and step.op.has(Role.RANKS)
            is_cast = step.op.has(Role.CASTS) and carrier and carrier.deviation.error > TOLERANCE
            if wrong is None or is_nan or (is_cast and step.operands[0].before.is_floating_point()):
                self.escape(step.operands)
            cause = None if carrier or is_decision else symptoms.rounded_integers(step)
        elif not is_decision:
            if cause := earlier or symptoms.wrap(step, wrong):
                _blame(shadow, cause, 0.0)
                return shadow
        elif earlier:
            self.escape(step.operands)
        elif not step.is_derived and step.op.has(Role.COMPARES | Role.RANKS) and not self._restart_stale(step):
            cause = (symptoms.flipped_ranking if step.op.has(Role.RANKS) else symptoms.flipped_comparison)(step)
        if cause:
            _blame(shadow, cause, 0.0)
        step.exact = None
        return shadow

    def _inherit(self, step: Step) -> Shadow:
        """The result's error has its origin here if this op's rounding can explain a good part of it."""
        rounding = 0.0 if step.op.has(Role.MOVES) else torch.finfo(step.result.dtype).eps
        worst, error = step.worst, step.deviation.error
        is_copy = step.op.has(Role.MOVES | Role.CASTS) and error <= 1.01 * step.inherited_error
        site = worst.site if worst and is_copy else step.site
        origin = worst.origin if worst and (is_copy or error > rounding or step.op.has(Role.MOVES)) else step.site
        shadow = Shadow(step.result.dtype, site, origin, Deviation())
        if step.op.has(Role.UPDATES):
            shadow.loop, shadow.rounds = step.site, worst.rounds + 1 if worst and worst.loop is step.site else 1
        elif worst and (step.op.has(Role.CASTS) or step.op.stem in ("mul", "div")):
            shadow.loop, shadow.rounds = worst.loop, worst.rounds
        return shadow

    def _restart_stale(self, step: Step) -> bool:
        stale = [x for x in step.operands if x.shadow and x.tensor is x.before and x.shadow.is_stale(x.tensor)]
        for x in stale:
            self.shadows.drop(x.tensor)
            x.shadow = x.twin = None
        return bool(stale)

    def _record(self, step: Step, shadow: Shadow) -> None:
        result, exact = step.result, step.exact
        earlier = self.shadows.get(result) if step.is_written else None
        shadow.is_state = step.is_written and (earlier is None or earlier.is_state)
        shadow.deviation = step.deviation if exact is not None or result.is_floating_point() else Deviation()
        if exact is None:
            shadow.restart()
        rest = earlier if earlier and earlier.describes(result) and result.numel() < storage_length(result) else None
        values = rest.values if rest else None
        if values is not None or (exact is not None and shadow.deviation.error):
            wide = torch.float64 if result.is_floating_point() else torch.int64
            shadow.store(result, (result if exact is None else exact).to(wide), values)
        if rest:
            _merge(shadow, rest)
        if step.is_shadowed or shadow.cause or not shadow.deviation.is_finite:
            self.shadows.put(result, shadow)
        else:
            self.shadows.drop(result)


def _merge(shadow: Shadow, rest: Shadow) -> None:
    """Adds what is known of the part of the storage that was not written."""
    new, old = shadow.deviation, rest.deviation
    flags = {"has_nan": new.has_nan or old.has_nan, "has_infinity": new.has_infinity or old.has_infinity}
    shadow.deviation = dataclasses.replace(new, error=max(new.error, old.error), **flags)
    if old.error > new.error:
        shadow.origin = rest.origin
    if rest.is_wrong and not shadow.is_wrong:
        shadow.cause, shadow.is_wrong, shadow.is_read, shadow.background = (
            rest.cause,
            True,
            rest.is_read,
            rest.background,
        )


def _set_exact(step: Step, exact: torch.Tensor | None) -> None:
    step.exact = exact
    step.deviation = deviation(step.result, step.result if exact is None else exact)


def _blame(shadow: Shadow, cause: Cause, background: float) -> None:
    shadow.cause, shadow.is_wrong, shadow.background, shadow.origin = cause, True, background, cause.origin


def _carrier(step: Step) -> Shadow | None:
    """Of the operands that come from a failure, the one that best explains a wrong result."""
    ranked = [
        ((x.shadow.is_wrong, x.shadow.cause.is_non_finite, x.error, -x.shadow.cause.time), x.shadow)
        for x in step.operands
        if x.shadow and x.shadow.cause
    ]
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _background(x: Operand) -> float:
    return x.shadow.background if x.shadow and x.shadow.cause else x.error


def _shows(got: torch.Tensor, want: torch.Tensor, measured: Deviation, background: float) -> bool:
    if not measured.is_finite or measured.error > max(_LINGERS, 4 * background):
        return True
    return bool(measured.error) and worst_element(got, want, measured.typical) > max(_ADRIFT, 20 * background)
