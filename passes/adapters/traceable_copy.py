"""`copy.deepcopy`, in a form that Dynamo can trace."""

import copy
import copyreg
import enum
import types
from collections import OrderedDict
from typing import Any

import torch

_IMMUTABLE: tuple[type, ...] = (type(None), bool, int, float, str, bytes, enum.Enum, type, types.FunctionType)
_IMMUTABLE += (torch.dtype, torch.device, torch.Size)
_COPY_PROTOCOL: tuple[str, ...] = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_COPY_PROTOCOL += ("__new__", "__getattribute__")


def traceable_copy(state: Any) -> Any:
    """`copy.deepcopy`, for Dynamo to trace. What it cannot copy faithfully goes to the real one."""
    return _copy(state, [])


def _copy(item: Any, memo: list[tuple[Any, Any]]) -> Any:
    if isinstance(item, _IMMUTABLE):
        return item
    if type(item) is torch.Tensor and not item.requires_grad and item.is_contiguous():
        return item.clone()
    if type(item) is tuple:
        return tuple([_copy(element, memo) for element in item])
    if isinstance(item, tuple) and _is_plain_namedtuple(type(item)):
        return type(item)(*[_copy(element, memo) for element in item])
    is_container = type(item) in (list, dict, OrderedDict)
    if not is_container and not _has_default_copy(type(item)):
        return copy.deepcopy(item)
    for original, duplicate in memo:
        if original is item:
            return duplicate

    new: Any = type(item)() if is_container else object.__new__(type(item))
    memo.append((item, new))
    if type(item) is list:
        new.extend([_copy(element, memo) for element in item])
    elif is_container:
        new.update({_copy(key, memo): _copy(element, memo) for key, element in item.items()})
    else:
        slots = [name for name in _slot_names(type(item)) if hasattr(item, name)]
        for name in [*slots, *(attribute_names(item) if _has_dict(type(item)) else ())]:
            object.__setattr__(new, name, _copy(getattr(item, name), memo))
    return new


def attribute_names(item: object) -> list[str]:
    return list(item.__dict__)


@torch.compiler.assume_constant_result
def _has_default_copy(cls: type) -> bool:
    is_customised = any(name in vars(base) for base in cls.__mro__[:-1] for name in _COPY_PROTOCOL)
    return not is_customised and (_has_dict(cls) or bool(_slot_names(cls))) and cls not in copyreg.dispatch_table


@torch.compiler.assume_constant_result
def _is_plain_namedtuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and "_fields" in vars(cls) and not hasattr(cls, "__deepcopy__")


@torch.compiler.assume_constant_result
def _has_dict(cls: type) -> bool:
    return "__dict__" in dir(cls)


@torch.compiler.assume_constant_result
def _slot_names(cls: type) -> tuple[str, ...]:
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))
