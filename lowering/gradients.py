"""Operators that give a repair the backward pass that it needs.

All but the last are opened when autograd runs, so Inductor sees plain ATen ops, and fuses them as it would have.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fixed_inductor", "FRAGMENT")


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _PinLayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor) -> Tensor:
        ctx.order = (0, 2, 1, 3) if heads.stride(1) < heads.stride(2) else (0, 1, 2, 3)
        return heads.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.permute(ctx.order).contiguous().permute(ctx.order)


class _ScaledBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.scale = scale
        with _no_autocast(a):
            # Inductor would write out an addend of no dimensions in full, as it has no stride of 1.
            return torch.baddbmm(a.new_zeros(b.size(2)), a, b, beta=0, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        return *_gradients(ctx, grad, ctx.scale), None


class _WideBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        with _no_autocast(a):
            return torch.bmm(a, b, torch.float32) if a.is_cuda else torch.bmm(a.float(), b.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return _gradients(ctx, grad.to(ctx.saved_tensors[0].dtype), 1.0)


def _gradients(ctx: Any, grad: Tensor, scale: float) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (needs_a, needs_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
    return scaled_bmm(grad, b.mT, scale) if needs_a else None, scaled_bmm(a.mT, grad, scale) if needs_b else None


def _no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


_LIBRARY.define("with_gradient(Tensor value, Tensor surrogate) -> Tensor")
_LIBRARY.impl("with_gradient", _WithGradient.apply, "CompositeImplicitAutograd")
_LIBRARY.define("pin_layout(Tensor heads) -> Tensor")
_LIBRARY.impl("pin_layout", _PinLayout.apply, "CompositeImplicitAutograd")
_LIBRARY.define("scaled_bmm(Tensor a, Tensor b, float scale) -> Tensor")
_LIBRARY.impl("scaled_bmm", _ScaledBmm.apply, "CompositeImplicitAutograd")
_LIBRARY.define("wide_bmm(Tensor a, Tensor b) -> Tensor")
_LIBRARY.impl("wide_bmm", _WideBmm.apply, "CompositeImplicitAutograd")


def with_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, whose gradient goes to `surrogate`, a tensor of the same shape and dtype. Nothing is saved for it."""
    result: Tensor = torch.ops.fixed_inductor.with_gradient.default(value.detach(), surrogate)
    return result


def pin_layout(heads: Tensor) -> Tensor:
    """The result of attention, whose gradient is then laid out by its own strides, whatever reads it.

    torch keys cuDNN's backward plans on the strides of all operands but the gradient. A second call that differs only
    there takes the first one's plan, and returns wrong numbers.
    """
    result: Tensor = torch.ops.fixed_inductor.pin_layout.default(heads)
    return result


def scaled_bmm(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`scale * bmm(a, b)`, scaled in the fp32 accumulator and rounded once. So are both of its gradients."""
    result: Tensor = torch.ops.fixed_inductor.scaled_bmm.default(a, b, scale)
    return result


def wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    """The fp32 accumulator of `bmm(a, b)`. Backward saves and computes what that of `bmm` does."""
    result: Tensor = torch.ops.fixed_inductor.wide_bmm.default(a, b)
    return result


@torch.library.custom_op("fixed_inductor::snapshot", mutates_args=())
def snapshot(x: Tensor) -> Tensor:
    """A copy that is really made. The partitioner may drop a `clone`, and let backward read the original."""
    return x.clone()


snapshot.register_fake(torch.empty_like)
