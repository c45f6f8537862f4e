"""Sends to another backend whatever a program asks Inductor to compile."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def inductor_replaced_by(replacement: Callable[..., Any]) -> Iterator[None]:
    """Wraps the function that every spelling of `torch.compile` ends in, once its defaults and mode are resolved."""
    original = torch._dynamo.optimize

    @functools.wraps(original)
    def optimize(backend: Any = "inductor", **settings: Any) -> Any:
        if type(backend) is torch._TorchCompileInductorWrapper:
            stock, backend = backend, torch._TorchCompileWrapper(replacement, None, backend.config, backend.dynamic)
            if name := getattr(stock, "name", None):
                backend.kwargs["name"] = name
        elif backend == "inductor":
            backend = replacement
        return original(backend, **settings)

    torch._dynamo.optimize = optimize
    try:
        yield
    finally:
        torch._dynamo.optimize = original
