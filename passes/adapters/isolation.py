"""Compiles a model once, apart from whatever the user compiles before, afterwards, or meanwhile in another thread.

Dynamo keeps its state on code objects, for all backends together: compiled entries, which count towards the recompile
limit, marks on the frames that it gave up on, and the sizes that it has seen.
"""

import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as code_state
from torch._dynamo import config, convert_frame, eval_frame, pgo
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import config as inductor_config

from fixed_inductor.passes.adapters.dynamo_hooks import compiled_calls

Model = Callable[..., Any]

_LOCK = threading.RLock()


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """For work that saves and restores what all threads share: Dynamo's state, the random state, or a model's."""
    with _LOCK:
        yield


@contextlib.contextmanager
def compiled_apart(model: Model, backend: str | Callable[..., Any] | None) -> Iterator[Model]:
    """Yields `model` compiled by `backend`, which in this thread also takes over any part that was compiled already.

    With None, all of it runs eagerly. The stance "force_eager" would do that too, but breaks `torch.cond`.
    """
    while isinstance(model, eval_frame.OptimizedModule):
        model = model._orig_mod
    with one_at_a_time(), contextlib.closing(_Compiler(backend or "eager")) as compiler, _forced(compiler):
        yield model if backend is None else torch.compile(model, backend=backend)


def eager_randomness() -> contextlib.AbstractContextManager[None]:
    """Makes Inductor draw the random numbers that eager mode draws from the same state."""
    return inductor_config.patch(fallback_random=True)


class _Compiler:
    """Dynamo's callback for each frame, with counters and sizes of its own. Closing it forgets what it compiled."""

    def __init__(self, backend: str | Callable[..., Any]) -> None:
        # Dynamo follows this attribute to tell whose an entry is.
        self._torchdynamo_orig_backend = eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn(backend))
        self._counts: collections.Counter[Any] = collections.Counter()
        self._sizes: dict[Any, Any] = collections.defaultdict(pgo.CodeState)
        #: By its id, each code object that was compiled, and the guards of our entries on it.
        self._entries: dict[int, tuple[CodeType, list[Any]]] = {}
        with convert_frame.compile_lock:
            for reference in convert_frame.input_codes.seen:
                if (code := reference()) is not None:
                    _unmark(code)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        code = frame.f_code
        ours = self._entries.setdefault(id(code), (code, []))[1]
        with (
            convert_frame.compile_lock,
            _replaced(convert_frame, "FRAME_COMPILE_COUNTER", self._counts),
            _replaced(pgo, "_CODE_STATE", self._sizes),
            config.patch(
                recompile_limit=config.recompile_limit + (theirs := len(_guards(code)) - len(ours)),
                accumulated_recompile_limit=config.accumulated_recompile_limit + theirs,
                error_on_recompile=False,
                suppress_errors=False,
            ),
        ):
            result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
        if result.guarded_code is not None:
            ours.append(result.guarded_code.guard_manager)
        return result

    def close(self) -> None:
        with convert_frame.compile_lock:
            for code, ours in self._entries.values():
                if code in convert_frame.input_codes:
                    _forget(code, ours)


@contextlib.contextmanager
def _forced(compiler: _Compiler) -> Iterator[None]:
    """As `set_stance(force_backend=...)`, which would hold for every thread."""
    original, thread = eval_frame._callback_from_stance, threading.get_ident()

    def choose(callback: Any) -> Any:
        if threading.get_ident() != thread:
            return original(callback)
        return callback if callback in (False, None) else compiler

    with _replaced(eval_frame, "_callback_from_stance", choose):
        yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _forget(code: CodeType, ours: list[Any]) -> None:
    if set(map(id, _guards(code))) <= set(map(id, ours)) and not _is_dynamo_busy_elsewhere():
        code_state.reset_code(code)
        return
    _unmark(code)
    # One entry cannot be deleted alone. One that was made for another object does not count towards the limit.
    for guards in ours:
        guards.id_matched_objs = {"<another object>": weakref.ref(compiled_apart)}


def _is_dynamo_busy_elsewhere() -> bool:
    """A thread in a compiled call may hold a pointer to the state that `reset_code` frees."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(map(compiled_calls, others))


def _unmark(code: CodeType) -> None:
    code_state.set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def _guards(code: CodeType) -> list[Any]:
    return [entry.guard_manager for entry in code_state._debug_get_cache_entry_list(code)]
