"""Saves what a call of a model could change, and puts it back."""

import argparse
import collections
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The objects of these packages are machinery, such as locks, loggers and compilers, and not the state of a model.
_MACHINERY = frozenset({*sys.stdlib_module_names, "fixed_inductor", "torch", "triton"})
#: Their classes that do hold such state.
_STATEFUL = (
    *(Tensor, nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap),
)
_MUTABLE = (dict, list, set, collections.deque)
_UNSET = object()

Undo = Callable[[], object]


class Snapshot:
    """The random state, and the tensors, attributes and containers that `roots` lead to.

    As a context manager it restores them on exit, and may be used any number of times.
    """

    def __init__(self, *roots: object) -> None:
        objects = list(_reachable(roots))
        self.tensors = [item for item in objects if isinstance(item, Tensor)]
        if any(map(nn.parameter.is_lazy, self.tensors)):
            raise ValueError("the model has lazy parameters: call it once first, to initialise them")
        storages = {id(storage): storage for storage in map(_storage, self.tensors) if storage is not None}
        self._undo = [
            *_save_random_state(objects),
            *(_save_items(item) for item in objects if isinstance(item, _MUTABLE)),
            *(_save_slot(item, slot) for item in objects for slot in _slots(item)),
            *map(_save_array, filter(_is_array, objects)),
            *map(_save_bytes, storages.values()),
            *map(_save_tensor, self.tensors),
        ]

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *error: object) -> None:
        for undo in self._undo:
            undo()


def _reachable(roots: tuple[object, ...]) -> Iterator[object]:
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending:
        if id(item := pending.pop()) not in seen:
            seen[id(item)] = item
            yield item
            pending += _parts(item)


def _parts(item: object) -> list[object]:
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        return _captured(item)
    parts = [_read_slot(item, slot) for slot in _slots(item)]
    if isinstance(item, (*_MUTABLE, tuple, frozenset)):
        parts += dict.values(item) if isinstance(item, dict) else item
    if isinstance(item, Tensor) and item.is_leaf:
        parts.append(item.grad)
    if _holds_state(item) and hasattr(item, "__dict__"):
        parts.append(vars(item))
    return parts


def _holds_state(item: object) -> bool:
    is_machinery = isinstance(item, type | types.ModuleType) or _is_machinery(type(item).__module__)
    return isinstance(item, _STATEFUL) or not is_machinery


def _slots(item: object) -> list[Any]:
    """The descriptors of the attributes that are not in its `__dict__`. A variable of a closure counts as one."""
    if isinstance(item, types.CellType):
        return [vars(types.CellType)["cell_contents"]]
    owners = (vars(cls) for cls in type(item).__mro__ if "__slots__" in vars(cls)) if _holds_state(item) else ()
    return [member for owner in owners for member in owner.values() if isinstance(member, types.MemberDescriptorType)]


def _read_slot(item: object, slot: Any) -> object:
    try:
        return slot.__get__(item)
    except (AttributeError, ValueError):  # A cell raises the second.
        return _UNSET


def _captured(function: types.FunctionType) -> list[object]:
    """What `function` wraps, its defaults, and the variables and globals that it names."""
    found: list[object] = [getattr(function, "__wrapped__", None)]
    if _is_machinery(function.__globals__.get("__name__")):
        return found
    named = map(function.__globals__.get, _names(function.__code__))
    return [*found, function.__closure__, function.__defaults__, function.__kwdefaults__, *named]


def _names(code: types.CodeType) -> Iterator[str]:
    """Also those in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_machinery(module: object) -> bool:
    return str(module).partition(".")[0] in _MACHINERY


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor with no memory of its own. That of a wrapper subclass is found through its attributes."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return None if is_wrapper or tensor.is_meta or tensor.layout != torch.strided else tensor.untyped_storage()


def _save_random_state(objects: list[Any]) -> Iterator[Undo]:
    """Of the global generators, and of those among `objects`."""
    numpy = sys.modules.get("numpy")
    for item in (*objects, torch.default_generator, *torch.cuda.default_generators, random, numpy and numpy.random):
        if item is random or type(item) is random.Random:
            yield functools.partial(item.setstate, item.getstate())
        elif numpy and isinstance(item, numpy.random.Generator):
            yield functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif isinstance(item, torch.Generator) or (
            numpy and (item is numpy.random or isinstance(item, numpy.random.RandomState))
        ):
            yield functools.partial(item.set_state, item.get_state())


def _save_slot(item: object, slot: Any) -> Undo:
    def undo() -> None:
        if _read_slot(item, slot) is saved:
            return
        if saved is _UNSET:
            slot.__delete__(item)
        else:
            slot.__set__(item, saved)

    saved = _read_slot(item, slot)
    return undo


def _is_array(item: Any) -> bool:
    """Not one that is mapped from a file, which may be a whole data set."""
    return "numpy" in sys.modules and type(item) is sys.modules["numpy"].ndarray and item.flags.writeable


def _save_array(array: Any) -> Undo:
    return functools.partial(array.__setitem__, ..., array.copy())


def _save_items(container: Any) -> Undo:
    def contents() -> list[Any]:
        return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)

    def undo() -> None:
        if list(map(id, contents())) == list(map(id, saved)):
            return
        container.clear()
        if isinstance(container, set):
            container.update(saved)
        elif not isinstance(container, dict):
            container.extend(saved)
        else:
            for key, value in zip(saved[::2], saved[1::2], strict=True):
                container[key] = value

    saved = contents()
    return undo


def _save_bytes(storage: torch.UntypedStorage) -> Undo:
    def contents() -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def undo() -> None:
        # Only changed memory is written to: weights may be mapped from a file, read-only.
        if not torch.equal(current := contents()[: len(saved)], original := saved.to(storage.device)):
            current.resize_(len(saved)).copy_(original)

    saved = contents().to("cpu", copy=True)
    return undo


def _save_tensor(tensor: Tensor) -> Undo:
    def undo() -> None:
        if view is not None and _placement(tensor) != _placement(view):
            tensor.data = view
        if tensor.is_leaf:
            tensor.grad = grad

    view = None if _storage(tensor) is None or tensor.is_nested else tensor.data
    grad = tensor.grad if tensor.is_leaf else None
    return undo


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
