"""The ways in which an op can fail. Each function gives a cause, or None if the op is not to blame."""

import math

import torch
from torch import Tensor

from fixed_inductor.measure.deviation import TOLERANCE, deviation
from fixed_inductor.measure.sanitizer.events import Kind, Site
from fixed_inductor.measure.sanitizer.ledger import Cause
from fixed_inductor.measure.sanitizer.operators import Role, operator
from fixed_inductor.measure.sanitizer.step import Operand, Step

#: An op is to blame if it multiplies the error of its operands by this much.
_GAIN = 8
#: A sum of healthy terms falls near zero by chance: by a factor of g, in each of n elements, once in about g**n times.
_ODDS = 100
#: Gradients are sums that mostly cancel, and a batch's own noise is larger than this. It holds for the ops that
#: autograd derives, which their user can do little about.
_GRADIENT_TOLERANCE = 0.5
#: An error this large means that the true result is zero, and the program's is noise.
_NOISE = 1e4
#: Rounding always flips a few close calls. More than this share is a defect.
_FLIPS = 0.2
#: How many lossy updates in a row make a stall.
_STREAK = 8
_HUGE_MASK = -0.99e9


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_mask_overflow(step: Step) -> bool:
    """Whether the only values that overflowed are a mask's, to the -inf that it stands for."""
    if step.exact is None or step.deviation.has_nan or not step.op.has(Role.ELEMENTWISE | Role.CASTS | Role.MOVES):
        return False
    result = step.result.double()
    lost = step.exact[result.isinf() & step.exact.isfinite()]
    if not lost.numel() or lost.max() > 0:
        return False
    lowest = torch.finfo(step.result.dtype).min
    has_lowest = any(x.before.is_floating_point() and (x.before.double() == lowest).any() for x in step.operands)
    is_filled = step.op.has(Role.CASTS | Role.MOVES) and bool(lost.max() == lost.min() <= _HUGE_MASK)
    is_scaled = step.op.stem == "mul" and lost.max().item() <= _HUGE_MASK < lowest
    return has_lowest or is_filled or is_scaled


def non_finite(step: Step) -> Cause | None:
    """A NaN from operands that have none, an infinity from finite ones, or either where float64 is finite."""
    result, is_spurious = step.deviation, math.isinf(step.deviation.error)
    numbers = [x for x in step.arguments.values() if isinstance(x, float)]
    has_nan = any(x.deviation.has_nan for x in step.operands) or any(map(math.isnan, numbers))
    infinite = [x for x in step.operands if x.deviation.has_infinity]
    is_given = has_nan or (not result.has_nan and (bool(infinite) or any(map(math.isinf, numbers))))
    if is_given and not (is_spurious and all(math.isfinite(x.deviation.error) for x in step.operands)):
        return None

    kind: Kind = "nan" if result.has_nan else "infinity"
    name, gives = step.op.name, f"{step.op.name} gives {'NaN' if result.has_nan else 'an infinity'}"
    if step.local is not None and math.isinf((own := deviation(step.result, step.local)).error) and not infinite:
        limit = torch.finfo(step.result.dtype).max
        problem = (
            f"{name} overflows {dtype_name(step.result)}: it reaches {own.peak:.3g}, and the limit is {limit:.5g}."
        )
        problem = problem if own.peak > limit else f"{gives} in {dtype_name(step.result)}, and not in float64."
        return Cause(kind, step.site, step.site, math.inf, problem, is_overflow=True)
    if is_spurious and (flushed := _flushed(step)) and flushed.shadow:
        problem = f"{gives}, because an operand has underflowed to zero in {dtype_name(flushed.tensor)}."
        return Cause(kind, step.site, flushed.shadow.origin, math.inf, problem)
    if is_spurious:
        problem = f"{gives} that float64 does not have, because an operand was rounded."
        return Cause(kind, step.site, step.inherited_origin, math.inf, problem)
    source = next((x.shadow.site for x in infinite or reversed(step.operands) if x.shadow), step.site)
    problem = f"{gives} from {'an infinite operand' if infinite else 'finite operands'}."
    # With no float64 form to ask, an infinity is taken for an overflow.
    is_overflow = step.exact is None and not infinite and (not result.has_nan or step.op.has(Role.SUMS))
    return Cause(kind, step.site, source, math.inf, problem, is_overflow=is_overflow)


def _flushed(step: Step) -> Operand | None:
    """An operand that has a zero where float64 has a number too small for its dtype."""
    for x in reversed(step.operands):
        if x.twin is not None and x.before.is_floating_point():
            is_small = (x.twin != 0) & (x.twin.abs() < torch.finfo(x.before.dtype).tiny)
            if (is_small & (x.before == 0)).any():
                return x
    return None


def saturates(step: Step) -> bool:
    """Whether an infinity is clamped to about the dtype's largest number. The shadow is clamped too, so they agree."""
    is_clamp = step.op.stem in ("clamp", "clamp_max", "minimum", "hardtanh")
    is_at_limit = step.deviation.peak > torch.finfo(step.result.dtype).max / 2
    return is_clamp and is_at_limit and any(x.deviation.has_infinity for x in step.operands)


def absorbs(step: Step) -> bool:
    """Whether the result is right in just those elements where an operand is not finite, as `tanh` of infinity is."""
    lost = [x.before for x in step.operands if x.shadow and not x.shadow.deviation.is_finite]
    if step.exact is None or not lost or any(x.shape != step.result.shape for x in lost):
        return False
    chosen = torch.stack([~x.double().isfinite() for x in lost]).any(0)
    return deviation(step.result[chosen], step.exact[chosen]).error <= TOLERANCE


def has_jumped(step: Step) -> bool:
    gain = max(_GAIN, _ODDS ** (1 / step.result.numel()))
    tolerance = _GRADIENT_TOLERANCE if step.is_derived else TOLERANCE
    return step.deviation.error > max(tolerance, gain * step.inherited_error)


def lost_accuracy(step: Step) -> Cause:
    """Why the error has jumped."""
    error, site, origin = step.deviation.error, step.site, step.inherited_origin
    if cause := underflow(step):
        return cause
    if step.local is not None and deviation(step.result, step.local).error > error / 2:
        origin = site
        if step.op.has(Role.SUMS):
            problem = f"{site.op} sums in {dtype_name(step.result)}, and stalls: the result is off by {_share(error)}."
            return Cause("stall", site, site, error, problem, is_excused=error > _NOISE)
    elif step.op.has(Role.MOVES | Role.CASTS) or any(x.deviation.error > error / 2 for x in step.operands):
        site = step.worst.site if step.worst else site  # The op only picks out the elements that were wrong already.
    elif step.op.stem in ("mul", "div", "pow") and (flushed := _flushed(step)) and flushed.shadow:
        problem = f"{site.op} scales up a value that has underflowed to zero: the result is off by {_share(error)}."
        return Cause("underflow", site, flushed.shadow.origin, error, problem)
    if _subtracts(site):
        problem = f"{site.op} cancels the leading digits of its operands: the result is off by {_share(error)}."
        return Cause("cancellation", site, origin, error, problem, is_excused=error > _NOISE)
    problem = f"{site.op} amplifies the rounding of its operands: the result is off by {_share(error)}."
    return Cause("amplification", site, origin, error, problem, is_excused=error > _NOISE and site.backward)


def _subtracts(site: Site) -> bool:
    packet = getattr(torch.ops.aten, site.op, None)
    op = packet and operator(getattr(packet, packet.overloads()[0]))
    is_fused = any(word in site.op for word in ("rsub", "softmax_backward", "norm_backward", "attention"))
    return is_fused or bool(op and op.has(Role.UPDATES | Role.SUMS | Role.NORMALIZES))


def underflow(step: Step, least: float = TOLERANCE) -> Cause | None:
    """Most of the error is in elements that are too small for the result's dtype."""
    if step.exact is None or step.local is None or not least < step.deviation.error <= 2:
        return None
    tiny = torch.finfo(step.result.dtype).tiny
    own = (step.result.double() - step.local).where(step.local.abs() < tiny, 0)
    if 2 * own.norm() < (step.result.double() - step.exact).nan_to_num_(0, 0, 0).norm():
        return None
    problem = f"{step.op.name} underflows {dtype_name(step.result)}: values of about {step.deviation.typical:.1e}"
    return Cause(
        "underflow", step.site, step.site, step.deviation.error, f"{problem} are off by {_share(step.deviation.error)}."
    )


def stall(step: Step, is_parameter: bool) -> tuple[Cause | None, int]:
    """An update that is rounded away, and the length of the streak that it continues.

    One lost addend is often meant, as an epsilon is. It counts if it was to change state, or if the line loses many.
    """
    chained = (x for x in step.operands if x.shadow and x.shadow.site is step.site and x.shadow.values is not None)
    total = next((x for x in step.operands if x.tensor is step.result), None) or next(chained, None)
    if total is None and is_parameter:
        total = step.operands[0]
    if total is None or step.exact is None or total.before.shape != step.result.shape:
        return None, 0
    shadow, is_narrow = total.shadow, step.result.element_size() <= 2
    is_state = is_parameter or (step.is_written and (shadow is None or shadow.is_state) and len(step.operands) > 1)
    lost = deviation(step.result.double() - total.before, step.exact - total.exact).error
    if not TOLERANCE < lost <= 2:
        return None, 0
    streak = shadow.streak + 1 if shadow and shadow.site is step.site else 1
    has_added_up = streak >= _STREAK and step.deviation.error > torch.finfo(step.result.dtype).eps
    has_drifted = step.deviation.error > TOLERANCE and (streak > 1 or lost > 0.5) and step.is_written
    if not (has_added_up or has_drifted or (lost > 0.5 and is_state and is_narrow)):
        return None, streak
    addends = [x for x in step.operands if x is not total]
    if any(x.error > lost / 4 for x in addends):
        return None, streak
    problem = (
        f"{step.op.name} adds too little for {dtype_name(step.result)} to hold: {_share(lost)} of the update is lost."
    )
    return Cause("stall", step.site, step.site, lost, problem), streak


def drift(step: Step, rounds: int) -> Cause | None:
    """A running total, such as a decayed average, whose own roundings have added up over `rounds` updates."""
    error = step.deviation.error
    if rounds < _STREAK or step.is_derived or not TOLERANCE < error < 2 * step.inherited_error:
        return None
    if sum(x.error > error / 4 for x in step.operands) > 1:
        return None
    problem = f"{step.op.name} updates a total that is rounded each time: after {rounds}, it is off by {_share(error)}."
    return Cause("stall", step.site, step.site, error, problem)


def wrap(step: Step, wrong: Tensor) -> Cause | None:
    """`wrong` marks the integers that differ from their shadow."""
    source = step.operands[0].before if step.operands else step.result
    if (
        step.op.has(Role.CASTS)
        and not source.is_floating_point()
        and source.element_size() <= step.result.element_size()
    ):
        return None  # The same bits are read with the other sign.
    assert step.exact is not None
    got, want = step.result[wrong][0].item(), step.exact[wrong][0].item()
    is_number = not source.is_floating_point() or bool(source.isfinite().all())
    example = f"{want} becomes {got}" if is_number else "a NaN or infinity becomes an integer"
    problem = f"{step.op.name} wraps around in {dtype_name(step.result)}: {example}."
    return Cause("wrap", step.site, step.site, wrong.float().mean().item(), problem)


def rounded_integers(step: Step) -> Cause | None:
    """Whole numbers, such as ids or positions, that were rounded as floats and are cast to an integer dtype."""
    source = step.operands[0] if step.op.has(Role.CASTS) and step.operands else None
    if source is None or source.twin is None or not source.before.is_floating_point():
        return None
    wrong = source.before.double() != source.twin
    if not wrong.any() or not torch.equal(source.twin, source.twin.round()):
        return None
    example = f"{source.twin[wrong][0]:.0f} becomes {source.before[wrong][0]:.0f}"
    problem = f"{step.op.name} makes integers of whole numbers that {dtype_name(source.before)} has rounded: {example}."
    return Cause("flip", step.site, step.inherited_origin, wrong.float().mean().item(), problem)


def flipped_comparison(step: Step) -> Cause | None:
    """Many answers differ from float64's, or any does between whole numbers, which are positions or counts."""
    assert step.exact is not None
    left, *rest = (x.exact.double() for x in step.operands)
    right = rest[0] if rest else torch.as_tensor(step.arguments["other"], dtype=torch.float64, device=left.device)
    flips = step.result != step.exact
    is_whole = bool(((left == left.round()) & (right == right.round()) & (left.abs() < 2**53)).all())
    if not is_whole:  # Constants that are equal in float32 need not be in float64.
        flips &= (left - right).abs() > 2 * torch.finfo(torch.float32).eps * left.abs()
    share = flips.float().mean().item()
    if share <= (0 if is_whole else _FLIPS):
        return None
    problem = f"{step.op.name} answers otherwise than in float64 for {int(flips.sum())} of {flips.numel()} elements."
    return Cause("flip", step.site, step.inherited_origin, share, problem)


def flipped_ranking(step: Step) -> Cause | None:
    """The indices pick other elements than in float64, and not just others of the same value."""
    assert step.exact is not None
    scores, got, want, dim = step.operands[0].exact, step.result, step.exact, step.arguments.get("dim")
    if dim is None and step.op.stem in ("argmax", "argmin"):
        scores, got, want = scores.flatten(), got.flatten(), want.flatten()
    dim = -1 if dim is None else dim
    if got.dim() < scores.dim():
        got, want = got.unsqueeze(dim), want.unsqueeze(dim)
    picked, best = scores.gather(dim, got), scores.gather(dim, want)
    slack = 1e-12 * best.abs()
    if step.op.stem == "topk":  # The order within the choice does not count.
        flips = (picked < best.amin(dim, keepdim=True) - slack) | (picked > best.amax(dim, keepdim=True) + slack)
    elif step.op.stem == "sort":  # Nor do neighbours in a long order that change places.
        spread = best.nan_to_num(0, 0, 0).std(dim, correction=0, keepdim=True)
        flips = (picked - best).abs() > slack + TOLERANCE * spread * (best.size(dim) > 1 / TOLERANCE)
    else:
        flips = (picked - best).abs() > slack
    if (share := flips.float().mean().item()) <= _FLIPS:
        return None
    problem = f"{step.op.name} picks other elements than in float64: {int(flips.sum())} of {flips.numel()}."
    return Cause("flip", step.site, step.inherited_origin, share, problem)


def _share(error: float) -> str:
    return f"{error:.0%}" if error < 10 else f"{error:.2g} times its size"
