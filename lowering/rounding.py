"""Operators that keep what a rounding in the source did for the program, once a repair has widened the code around it.

They are opened when autograd runs. Until then, rules read them as a plain cast and a plain subtraction.
"""

import torch
from torch import Tensor

from fixed_inductor.lowering.gradients import with_gradient

_LIBRARY = torch.library.Library("fixed_inductor", "FRAGMENT")


def _firm_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = x.to(dtype)
    bits = ~~narrow.detach().view(torch.int16)  # Inductor would cancel two views with nothing between them.
    return with_gradient(bits.view(dtype), narrow)


def _floored_difference(a: Tensor, b: Tensor) -> Tensor:
    difference = a - b
    is_noise = (difference < 0) & (difference > -torch.finfo(torch.float16).eps * a.abs())
    return torch.where(is_noise, 0.0, difference)


_LIBRARY.define("firm_cast(Tensor input, ScalarType dtype) -> Tensor")
_LIBRARY.impl("firm_cast", _firm_cast, "CompositeImplicitAutograd")
_LIBRARY.define("floored_difference(Tensor input, Tensor other) -> Tensor")
_LIBRARY.impl("floored_difference", _floored_difference, "CompositeImplicitAutograd")


def firm_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast to half precision that rounds for every reader. Inductor skips a plain one for the readers that it fuses.

    The backward of `amax` is such a reader: it looks for the elements that equal the stored result, and divides by
    their number.
    """
    result: Tensor = torch.ops.fixed_inductor.firm_cast.default(x, dtype)
    return result


def floored_difference(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, but 0 where it is negative by less than fp16 can tell. The source's root was of an exact 0 there."""
    result: Tensor = torch.ops.fixed_inductor.floored_difference.default(a, b)
    return result
