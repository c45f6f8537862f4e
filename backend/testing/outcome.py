"""All that a caller can see of one call, as it runs and as it would be in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.patterns.value import INTEGERS
from fixed_inductor.testing.calls import Call
from fixed_inductor.testing.running import Program, copied, forward_and_backward, tensors

_aten = torch.ops.aten
_EXACT = (_aten.abs, _aten.amax, _aten.amin, _aten.max, _aten.min)
_CLAMPS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("clamp", "clamp_min", "clamp_max", "clip")]


@dataclass(frozen=True)
class Outcome:
    results: list[Tensor]
    gradients: list[Tensor]
    #: As the call left them.
    inputs: list[Tensor]

    def form(self) -> dict[str, list[Any]]:
        """What must stay exactly as it is. A result's alias is the first input or result that shares its memory."""
        named = {**_named("input", self.inputs), **_named("result", self.results)}
        owners = {x.untyped_storage(): name for name, x in reversed(named.items())}
        return {
            "shapes": [tuple(x.shape) for x in self.results],
            "dtypes": [x.dtype for x in self.results],
            "aliases": [owners[x.untyped_storage()] if x.numel() else None for x in self.results],
        }

    def values(self, decode: Callable[..., Any] | None = None) -> dict[str, Tensor]:
        found = {**_named("result", self.results), **_named("gradient", self.gradients)}
        if decode is not None:
            found = _named("decoded result", tensors(decode(*found.values())))
        return {name: x.detach() for name, x in {**found, **_named("input", self.inputs)}.items()}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outcome":
        return replace(self, **{name: [*map(change, part)] for name, part in vars(self).items()})


def run(program: Program, call: Call, arguments: Sequence[Any] | None = None) -> Outcome:
    """`arguments` hold the call's inputs, and are by default a copy of them."""
    arguments = copied(call.inputs) if arguments is None else arguments
    return Outcome(*forward_and_backward(program, arguments, call.loss_scale), tensors(arguments))


def run_in_float64(program: Program, call: Call, mode: Float64Mode | None = None) -> Outcome:
    mode, arguments = mode or Float64Mode(), copied(call.inputs)
    with mode.active():
        outcome = run(program, call, arguments)
    return outcome.map(mode.exact)


class GradientThroughNan(TorchFunctionMode):
    """Lets a clamp hand on the gradient of a NaN, as it hands on the NaN.

    Autograd stops it, since a NaN compares as out of bounds. What is left then looks right, and lacks a term.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _CLAMPS and args and result.requires_grad:
            return torch.where(args[0].isnan(), args[0], result)
        return result


class RandomRounding(Float64Mode):
    """Moves each result that its dtype cannot hold by up to a unit in the last place, up or down at random.

    How far that moves a program's results is how far its own rounding can. Nothing overflows.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._coarsest = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A period is rounded too, and its error counts once for each turn.
        if func is _aten.remainder.Scalar and not float(args[1]).is_integer():
            args = args[0], args[1] * (1 + torch.finfo().eps * self._steps(torch.empty(())).item())
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is _aten._to_copy.default and result.dtype in INTEGERS and args[0].is_floating_point():
            # Which integer a NaN becomes is undefined.
            anything = torch.randint(256, result.shape, generator=self._generator).to(result)
            return torch.where(self.exact(args[0]).isnan().to(result.device), anything, result)
        for x in filter(Tensor.is_floating_point, tensors(result)) if _may_round(func, args) else ():
            info, exact = torch.finfo(x.dtype), self.exact(x).double()
            self._coarsest = max(self._coarsest, info.eps if x.itemsize > 1 else 0)
            unit = (info.eps * exact.abs().clamp(min=info.tiny)).minimum(exact.abs())
            error = (exact != x.double()) * unit * self._steps(x)
            if func is _aten.log.default:
                # A stable form never sees its operand's rounding, which then no longer cancels in `log(p) - log(p)`.
                error += (self.exact(args[0]) != args[0].double()) * info.eps * self._steps(x)
            if func is _aten._softmax_backward_data.default:
                # Fused attention takes the sum in this formula from its rounded result.
                largest = self.exact(args[0]).abs().amax(args[2], keepdim=True)
                error += self.exact(args[1]) * self._coarsest * largest * self._steps(largest)
            if (error := error.nan_to_num(0, 0, 0)).any():
                super().__torch_dispatch__(_aten.copy_.default, (), (x, exact + error))
        return result

    def _steps(self, like: Tensor) -> Tensor:
        """Between a half and 1, with either sign."""
        draws = torch.rand(like.shape, generator=self._generator, dtype=torch.float64).to(like.device) - 0.5
        return draws + draws.sign() / 2


def _may_round(func: Any, args: Any) -> bool:
    """False for a view, a magnitude or an extreme. The backward of an extreme looks for the elements that equal it."""
    if getattr(func, "is_view", True):
        return False
    if func is _aten.linalg_vector_norm.default:
        return math.inf not in map(abs, args[1:2])
    return func.overloadpacket not in _EXACT


def _named(kind: str, values: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{kind} {index}": x for index, x in enumerate(values)}
