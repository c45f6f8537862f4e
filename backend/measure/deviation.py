"""How far a tensor is from its value in float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

#: A relative error above this is a wrong result, and one below it is rounding.
TOLERANCE = 0.05
#: Masks hide a score with -1e4 or less. bf16 rounds that up a little, and a score is added to it.
MASK_LEVEL = -9e3

_CHUNK = 1 << 22


@dataclass(frozen=True, slots=True)
class Deviation:
    """Elements that a mask hides, or that are not finite in float64, count towards neither `error` nor `peak`."""

    #: The relative L2 error. It is infinite if the tensor has a NaN or infinity where float64 has none.
    error: float = 0.0
    #: The largest magnitude in float64, and the root mean square.
    peak: float = 0.0
    typical: float = 0.0
    has_nan: bool = False
    has_infinity: bool = False
    #: Whether float64 has a NaN or infinity anywhere.
    is_exact_finite: bool = True

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_infinity)


def deviation(got: Tensor, want: Tensor) -> Deviation:
    """Three reductions and one wait for the device, unless there is a mask or a value that is not finite."""
    if not got.numel():
        return Deviation()
    error, size, peak = _norms(got, want)
    if math.isfinite(error + size) and peak < -MASK_LEVEL:
        return Deviation(_ratio(error, size), peak, size / math.sqrt(got.numel()))

    parts = []
    for a, b in chunks(got, want):
        is_finite, is_known = a.isfinite(), b.isfinite()
        is_hidden = (b <= MASK_LEVEL) & (a / b - 1).abs_().lt(TOLERANCE)
        counts = is_finite & is_known & ~is_hidden
        flags = (a.isnan().any(), a.isinf().any(), (is_known & ~is_finite).any(), ~is_known.all(), counts.sum())
        figures = _figures(a.where(counts, 0), b.where(counts, 0))
        parts.append(torch.stack([*figures, b.where(is_known & ~is_hidden, 0).abs_().max(), *flags]).tolist())
    errors, sizes, _, peaks, nans, infinities, spurious, unknown, counted = zip(*parts, strict=True)
    error, size = math.hypot(*errors), math.hypot(*sizes)
    error = math.inf if any(spurious) else _ratio(error, size)
    return Deviation(
        error, max(peaks), size / math.sqrt(sum(counted) or 1), any(nans), any(infinities), not any(unknown)
    )


def worst_element(got: Tensor, want: Tensor, typical: float) -> float:
    """The largest error of one element, relative to its own size plus the typical one. A norm hides a few bad rows."""
    errors = (((a - b).abs_() / (b.abs() + typical)).nan_to_num_(0, 0).max() for a, b in chunks(got, want))
    return max(map(float, errors)) if got.numel() else 0.0


def _ratio(error: float, size: float) -> float:
    """Noise where float64 has exactly zero is a huge error, but not an infinite one."""
    return min(error / size, 1e300) if size else 1e300 * bool(error)


def _norms(got: Tensor, want: Tensor) -> tuple[float, float, float]:
    figures = torch.stack([figure for pair in chunks(got, want) for figure in _figures(*pair)]).tolist()
    return math.hypot(*figures[0::3]), math.hypot(*figures[1::3]), max(figures[2::3])


def _figures(got: Tensor, want: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    norm = torch.linalg.vector_norm
    return norm(want - got), norm(want), torch.maximum(*map(torch.abs, want.aminmax()))


def chunks(got: Tensor, want: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces that keep temporaries small, on the device of `got`. FP8 has no arithmetic, so is widened."""
    pairs = [(got, want)]
    if (pieces := -(-got.numel() // _CHUNK)) > 1:
        dim = next((dim for dim, size in enumerate(got.shape) if size >= pieces), got.shape.index(max(got.shape)))
        pairs = list(zip(got.chunk(pieces, dim), want.chunk(pieces, dim), strict=True))
    return (
        (a if a.is_floating_point() and a.element_size() > 1 else a.double(), b.to(a.device, torch.float64))
        for a, b in pairs
    )
