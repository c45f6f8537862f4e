"""What the dispatch modes that compute in float64 share: reading a call, and a float64 twin of a storage."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload


def is_wrapper(kind: type[Tensor]) -> bool:
    """A mode leaves the ops of such a subclass to it, and then sees those that it runs on its plain tensors."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def named_arguments(func: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in func._schema.arguments), args, strict=False)) | kwargs


def written_names(func: OpOverload) -> list[str]:
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


def storage_length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def view_like(twin: Tensor, tensor: Tensor) -> Tensor:
    """The elements of `twin`, which has one for each of the storage of `tensor`, that stand for `tensor`."""
    return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def can_be_twin(values: Tensor, tensor: Tensor) -> bool:
    """Whether both fill their storages in the same order, so that the twin needs no copy."""
    return values.stride() == tensor.stride() and tensor.numel() == storage_length(tensor) == storage_length(values)


def whole_storage(tensor: Tensor) -> Tensor:
    return torch.as_strided(tensor, (storage_length(tensor),), (1,), 0)
