"""Wraps private functions of Dynamo. A wrapper does nothing unless the frame is compiled for one of our backends."""

import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

# The attributes by which torch's wrappers, DDP's optimizer and our own backend hold what they wrap.
_LINKS = (
    "_pipeline",
    "_torchdynamo_orig_backend",
    "compiler_fn",
    "backend_compile_fn",
    "__self__",
    "func",
    "__wrapped__",
)


T = TypeVar("T")


def backend_of(compiler_fn: Any, kind: type[T]) -> T | None:
    """The object of that kind which a backend is or wraps."""
    seen = set()
    while compiler_fn is not None and not isinstance(compiler_fn, kind) and id(compiler_fn) not in seen:
        seen.add(id(compiler_fn))
        compiler_fn = next((inner for link in _LINKS if (inner := getattr(compiler_fn, link, None)) is not None), None)
    return compiler_fn if isinstance(compiler_fn, kind) else None


def compiled_calls(frame: FrameType) -> list[FrameType]:
    """The frames in which a stack has entered `torch.compile`, innermost first."""
    frames = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "compile_wrapper")
    return [each for each in frames if each.f_globals["__name__"] == "torch._dynamo.eval_frame"]


class Hook:
    """`wrapper(original, *args, **kwargs)` stands in for `module:attribute` under `torch._dynamo`.

    `parameters` are the leading ones that the wrapper relies on. If they differ, the hook counts as moved.
    """

    def __init__(self, path: str, parameters: str, wrapper: Callable[..., Any]) -> None:
        self.path, self._wrapper = f"torch._dynamo.{path}", wrapper
        module, _, attribute = path.partition(":")
        *owners, self._name = attribute.split(".")
        try:
            self._owner = functools.reduce(getattr, owners, importlib.import_module(f"torch._dynamo.{module}"))
            found = list(inspect.signature(getattr(self._owner, self._name)).parameters)
        except (ImportError, AttributeError, TypeError):
            found = []
        self.is_in_place = found[: len(parameters.split())] == parameters.split()

    def install(self) -> None:
        original = getattr(self._owner, self._name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return self._wrapper(original, *args, **kwargs)

        setattr(self._owner, self._name, hooked)


def install_together(hooks: Sequence[Hook]) -> bool:
    """Installs all, or none if one has moved. Returns whether it did."""
    if are_in_place := all(hook.is_in_place for hook in hooks):
        for hook in hooks:
            hook.install()
    return are_in_place
