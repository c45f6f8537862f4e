"""A pair of operators that make a zero gradient stay zero, through a step whose derivative is infinite or NaN.

    operand, token = open_gate(x)
    y = close_gate(operand.exp(), token)

Neither changes a value. Backward, the token tells `open_gate` where the gradient of `y` was zero. Both are opened when
autograd runs, so Inductor sees one `where` in the backward graph, and nothing is saved.
"""

from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fixed_inductor", "FRAGMENT")


class _Open(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.clone(), torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, was_zero: Tensor) -> Tensor:
        return torch.where(was_zero == 0, grad, 0.0)


class _Close(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, token: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, (grad == 0).to(grad.dtype)


_LIBRARY.define("open_gate(Tensor input) -> (Tensor, Tensor)")
_LIBRARY.impl("open_gate", _Open.apply, "CompositeImplicitAutograd")
_LIBRARY.define("close_gate(Tensor input, Tensor token) -> Tensor")
_LIBRARY.impl("close_gate", _Close.apply, "CompositeImplicitAutograd")


def open_gate(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x`, which must have the shape of the step's result, and a token for `close_gate`."""
    result: tuple[Tensor, Tensor] = torch.ops.fixed_inductor.open_gate.default(x)
    return result


def close_gate(y: Tensor, token: Tensor) -> Tensor:
    """`y`. Where its gradient is zero, so is that of the tensor that `token` came with."""
    result: Tensor = torch.ops.fixed_inductor.close_gate.default(y, token)
    return result
