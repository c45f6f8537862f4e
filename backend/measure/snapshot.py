"""Saves what a call of a model could change, and puts it back."""

import contextlib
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
_STATEFUL = (Tensor, nn.Module, torch.optim.Optimizer, types.SimpleNamespace)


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
            *_save_random_state([item for item in objects if isinstance(item, torch.Generator)]),
            *(_save_items(item) for item in objects if isinstance(item, dict | list)),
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
    if isinstance(item, dict):
        return list(dict.values(item))
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        return _captured(item)
    if isinstance(item, type | types.ModuleType) or not hasattr(item, "__dict__"):
        return []
    if isinstance(item, Tensor) and item.is_leaf:
        return [vars(item), item.grad]
    return [vars(item)] if isinstance(item, _STATEFUL) or not _is_machinery(type(item).__module__) else []


def _captured(function: types.FunctionType) -> list[object]:
    """What `function` wraps, its defaults, and the variables and globals that it names."""
    found: list[object] = [getattr(function, "__wrapped__", None)]
    if _is_machinery(function.__globals__.get("__name__")):
        return found
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            found.append(cell.cell_contents)
    return [*found, function.__defaults__, *map(function.__globals__.get, function.__code__.co_names)]


def _is_machinery(module: object) -> bool:
    return str(module).partition(".")[0] in _MACHINERY


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor with no memory of its own. That of a wrapper subclass is found through its attributes."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return None if is_wrapper or tensor.is_meta or tensor.layout != torch.strided else tensor.untyped_storage()


def _save_random_state(generators: list[torch.Generator]) -> list[Callable[[], object]]:
    generators = [*generators, torch.default_generator, *torch.cuda.default_generators]
    undo: list[Callable[[], object]] = [functools.partial(each.set_state, each.get_state()) for each in generators]
    undo.append(functools.partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy"):
        undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))
    return undo


def _save_items(container: dict[Any, Any] | list[Any]) -> Callable[[], None]:
    def contents() -> list[Any]:
        return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)

    def undo() -> None:
        if list(map(id, contents())) == list(map(id, saved)):
            return
        container.clear()
        if isinstance(container, list):
            container.extend(saved)
        else:
            for key, value in zip(saved[::2], saved[1::2], strict=True):
                container[key] = value

    saved = contents()
    return undo


def _save_bytes(storage: torch.UntypedStorage) -> Callable[[], None]:
    def contents() -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def undo() -> None:
        # Only changed memory is written to: weights may be mapped from a file, read-only.
        if not torch.equal(current := contents()[: len(saved)], original := saved.to(storage.device)):
            current.resize_(len(saved)).copy_(original)

    saved = contents().to("cpu", copy=True)
    return undo


def _save_tensor(tensor: Tensor) -> Callable[[], None]:
    def undo() -> None:
        if view is not None and _placement(tensor) != _placement(view):
            tensor.data = view
        if tensor.is_leaf:
            tensor.grad = grad

    view = None if _storage(tensor) is None else tensor.data
    grad = tensor.grad if tensor.is_leaf else None
    return undo


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
