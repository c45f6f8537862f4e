"""Watches which modules run inside a compiled call, and whether Dynamo compiled them.

Module hooks and dispatch modes would change what Dynamo traces, so this is a profile function. It is on only from a
frame's compilation to the end of that compiled call: the calls that compile nothing run at full speed.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import nn
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.convert_frame import output_codes
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx import GraphModule

from fixed_inductor.passes.adapters.dynamo_hooks import Hook, backend_of, compiled_calls, install_together

# One compiled call may hold a whole training loop. The watch ends after this many events without a compilation.
_MAX_EVENTS = 2_000_000


class Audience(Protocol):
    """`callers` are the modules that are being called, outermost first."""

    def compiled(self, code: CodeType) -> None:
        """Dynamo has made `code` from the graphs that this thread's backend has just been given."""

    def runs_compiled(self, code: CodeType, callers: list[nn.Module]) -> None: ...

    def runs_eagerly(self, module: nn.Module, forward: CodeType, callers: list[nn.Module]) -> None: ...


#: Each with the class of the backends that it is about.
_audiences: list[tuple[Audience, type]] = []


@contextlib.contextmanager
def watched(audience: Audience, backends: type) -> Iterator[None]:
    """Nothing is seen in a thread that has a profiler of its own."""
    _install()
    _audiences.append((audience, backends))
    try:
        yield
    finally:
        _audiences.remove((audience, backends))


class _Watch:
    """The profile function, until the frame `entry` returns."""

    def __init__(self, audience: Audience, entry: FrameType) -> None:
        self._audience, self._entry, self._events = audience, entry, 0

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        self._events += 1
        if (event == "return" and frame is self._entry) or self._events > _MAX_EVENTS:
            sys.setprofile(None)
        elif event != "call":
            return
        elif (code := frame.f_code) in output_codes:
            self._audience.runs_compiled(code, _callers(frame))
        elif code.co_name == "forward" and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nn.Module) and not isinstance(module, GraphModule):
                self._audience.runs_eagerly(module, code, _callers(frame))


def _callers(frame: FrameType) -> list[nn.Module]:
    calls = (each for each, _ in traceback.walk_stack(frame) if each.f_code is nn.Module._call_impl.__code__)
    modules = [call.f_locals["self"] for call in calls]
    return [module for module in reversed(modules) if not isinstance(module, OptimizedModule)]


def _compile_frame(original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
    audience = next((each for each, kind in reversed(_audiences) if backend_of(args[4], kind) is not None), None)
    profile = sys.getprofile()
    if audience is None or not isinstance(profile, _Watch | None) or not (entries := compiled_calls(sys._getframe())):
        return original(code, *args, **kwargs)
    sys.setprofile(None)
    try:
        result = original(code, *args, **kwargs)
        if result.guarded_code is not None:
            audience.compiled(result.guarded_code.code)
        return result
    finally:
        sys.setprofile(_Watch(audience, entries[-1]))


HOOKS = [Hook("convert_frame:_compile", "code globals locals builtins closure compiler_fn", _compile_frame)]


@cache
def _install() -> None:
    set_code_exec_strategy(_Watch.__call__.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    install_together(HOOKS)
