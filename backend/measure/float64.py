"""Runs a program in float64, while its tensors keep the dtypes that it gave them.

Converting a model to float64 would make another program: it could take other branches, read other `finfo` limits, and
still cast to half precision. Here each floating-point storage has a float64 shadow instead. Ops compute on the shadows,
and the tensor that the program sees is the rounded result. Integers and FP8 have no shadow, so casts to them quantize.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from fixed_inductor.measure.dispatch import (
    can_be_twin,
    is_wrapper,
    named_arguments,
    storage_length,
    view_like,
    whole_storage,
    written_names,
)

_PROMOTED = (torch.float16, torch.bfloat16, torch.float32)


class Float64Mode(TorchDispatchMode):
    """While it is active, forward and backward passes are computed in float64. `exact` reads their results."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        #: The ops that have no float64 form, and ran in the program's own dtypes.
        self.unpromoted: set[str] = set()
        self._shadows = WeakIdKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with sdpa_kernel(SDPBackend.MATH), self:  # The fused attention kernels have no float64 form.
            yield

    def exact(self, tensor: Tensor) -> Tensor:
        """The unrounded values of `tensor`. They may be its shadow itself, which the next write changes."""
        tensor = tensor.detach()
        if not _is_promoted(tensor):
            return tensor.clone()
        if tensor.untyped_storage() not in self._shadows:
            return tensor.double()
        # Where the two disagree, something that this mode cannot see into has written to the tensor.
        shadow = self._shadow(tensor)
        agrees = shadow.to(tensor.dtype) == tensor
        return shadow if agrees.all() else torch.where(agrees, shadow, tensor.double())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or func.namespace not in ("aten", "prims"):
            result = func(*args, **kwargs)
            if any(map(_is_promoted, tree_leaves((args, kwargs, result)))):
                self.unpromoted.add(func.name())
            return result
        if any(map(is_wrapper, types)):
            return NotImplemented  # A tensor subclass comes back here with its plain tensors.
        if func is torch.ops.aten.native_dropout.default:
            return self._dropout(*args, **kwargs)
        if (
            func.is_view
            or func is torch.ops.aten._unsafe_view.default
            or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & {*func.tags}
        ):
            return func(*args, **kwargs)
        return self._compute(func, args, kwargs)

    def _compute(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        wide_args, wide_kwargs = tree_map(self._widen, (args, kwargs))
        result = func(*args, **kwargs)  # Gives the results' dtypes and strides.
        if not any(map(_is_promoted, tree_leaves((args, kwargs, result)))):
            return result
        try:
            with _default_dtype(torch.float64):
                wide_result = func(*wide_args, **wide_kwargs)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self.unpromoted.add(func.name())
            return result
        targets = tree_leaves((result, _written(func, args, kwargs)))
        values = tree_leaves((wide_result, _written(func, wide_args, wide_kwargs)))
        for target, value in zip(targets, values, strict=True):
            if isinstance(target, Tensor) and isinstance(value, Tensor) and target.shape == value.shape:
                self._store(target, value)
        return wide_result if isinstance(result, float) else result

    def _dropout(self, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        """The mask is drawn in the program's dtype, so that it is the one that eager mode draws."""
        result, mask = torch.ops.aten.native_dropout(x, p, train)
        if p < 1:
            self._store(result, self.exact(x) * mask / (1 if train is False else 1 - p))
        return result, mask

    def _widen(self, argument: Any) -> Any:
        if isinstance(argument, torch.dtype) and argument in _PROMOTED:
            return torch.float64
        return self.exact(argument) if isinstance(argument, Tensor) else argument

    def _store(self, tensor: Tensor, values: Tensor) -> None:
        if tensor._is_zerotensor():  # A tangent that forward-mode autograd knows to be zero has no memory.
            return
        tensor.data.copy_(values)
        if not _is_promoted(tensor):
            return
        storage = tensor.untyped_storage()
        if storage not in self._shadows and values.dtype == torch.float64 and can_be_twin(values, tensor):
            self._shadows[storage] = whole_storage(values.detach())
        else:
            self._shadow(tensor).copy_(values)

    def _shadow(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        length = storage_length(tensor)
        if len(self._shadows.get(storage, ())) < length or storage not in self._shadows:
            self._shadows[storage] = torch.zeros(length, dtype=torch.float64, device=tensor.device)
        return view_like(self._shadows[storage], tensor)


def _is_promoted(x: object) -> bool:
    return isinstance(x, Tensor) and not is_wrapper(type(x)) and x.dtype in _PROMOTED and x.layout == torch.strided


def _written(func: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    return [*map(named_arguments(func, args, kwargs).get, written_names(func))]


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
