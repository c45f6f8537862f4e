"""What only the data of the inputs can tell. A loader that rescales leaves the same graph as the defect."""

import enum
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.patterns import Value, facts, paths
from fixed_inductor.patterns.rules.stacked_fp8_scale.stack import Monomial, SharedScale, Stack, keeps_codes

_LARGE_SCALE = 8  # Codes times more than this would be values in the thousands, so such scales probably divide.


class Loaded(enum.Enum):
    APART = "each part has its own scale"
    RESCALED = "the parts were requantized to the shared scale"
    FUSED = "one scale is real, and the others are negative placeholders"


def state_of(stack: Stack, shared: SharedScale, order: list[int]) -> Loaded:
    scales, roots = _Scales.of(shared)
    question = _State(scales, len(roots), tuple(order), shared.is_largest, stack.dtype)
    codes = [last_view(part) for part in stack.parts]
    answer = facts.sample(question, *roots, *codes, guard=True) if all(x.example.itemsize == 1 for x in codes) else None
    return answer or facts.sample(question, *roots) or Loaded.APART


def scales_are_large(shared: SharedScale) -> bool:
    scales, roots = _Scales.of(shared)
    return bool(facts.sample(scales.are_large, *roots, guard=True))


def last_view(value: Value) -> Value:
    """The last step to `value` that shares the memory of the tensor which it comes from."""
    steps = paths.trail(value, keeps_codes)
    return next(step for step in reversed(steps) if step.storage == steps[0].storage)


@dataclass(frozen=True)
class _Scales:
    """How each scale follows from an input: a factor and a power."""

    forms: tuple[tuple[float, int], ...]

    @classmethod
    def of(cls, shared: SharedScale) -> tuple["_Scales", list[Value]]:
        scales = [Monomial.of(source) for source in shared.sources]
        return cls(tuple((x.factor, x.power) for x in scales)), [last_view(x.root) for x in scales]

    def numbers(self, *roots: Tensor) -> list[float]:
        pairs = zip(roots, self.forms, strict=True)
        return [
            x for root, (factor, power) in pairs for x in (root.cpu().double() ** power * factor).flatten().tolist()
        ]

    def are_large(self, *roots: Tensor) -> bool:
        return min(self.numbers(*roots), default=0) > _LARGE_SCALE


@dataclass(frozen=True)
class _State:
    """The question, which takes the inputs behind the scales and then, if they are inputs too, the codes."""

    scales: _Scales
    count: int
    order: tuple[int, ...]
    is_largest: bool
    dtype: torch.dtype

    def __call__(self, *tensors: Tensor) -> Loaded:
        scales = self.scales.numbers(*tensors[: self.count])
        if min(scales) < 0:
            return Loaded.FUSED
        tops = zip(self.order, map(self._largest_code, tensors[self.count :]), strict=False)
        sizes = [(scales[index], top) for index, top in tops if 0 < scales[index] * top < math.inf]
        return Loaded.RESCALED if sizes and self._have_shrunk(sizes) else Loaded.APART

    def _largest_code(self, codes: Tensor) -> float:
        return (codes.view(torch.uint8) & 0x7F).max().view(self.dtype).float().item() if codes.numel() else 0.0

    def _have_shrunk(self, sizes: list[tuple[float, float]]) -> bool:
        """Whether each part's largest code has shrunk by about the ratio of its scale to the shared one."""
        shared, full = max(sizes) if self.is_largest else min(sizes)
        pairs = [(abs(math.log(scale) - math.log(shared)), math.log(full / top)) for scale, top in sizes]
        slack = torch.finfo(self.dtype).eps
        return any(got > 0 for _, got in pairs) and all(
            abs(want - got) <= max(want / 2.5, slack) for want, got in pairs
        )
