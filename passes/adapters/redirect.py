"""Sends to another backend whatever a program asks Inductor to compile."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Backend = TypeVar("Backend", bound=Callable[..., Any])

#: The last one holds.
_active: list["Redirection[Any]"] = []


class Redirection(Generic[Backend]):
    """It holds from the moment it is made. Leaving it as a context manager ends it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        _wrap_optimize()
        _active.append(self)

    def __enter__(self) -> Backend:
        return self.backend

    def __exit__(self, *error: object) -> None:
        _active.remove(self)


@functools.cache
def _wrap_optimize() -> None:
    """Wraps the function that every spelling of `torch.compile` ends in, once its defaults and mode are resolved."""
    original = torch._dynamo.optimize

    @functools.wraps(original)
    def optimize(backend: Any = "inductor", **settings: Any) -> Any:
        return original(_redirected(backend, _active[-1].backend) if _active else backend, **settings)

    torch._dynamo.optimize = optimize


def _redirected(backend: Any, replacement: Callable[..., Any]) -> Any:
    if type(backend) is not torch._TorchCompileInductorWrapper:
        return replacement if backend == "inductor" else backend
    wrapper = torch._TorchCompileWrapper(replacement, None, backend.config, backend.dynamic)
    if name := getattr(backend, "name", None):
        wrapper.kwargs["name"] = name
    return wrapper
