"""Compiles a model once, apart from whatever the user has compiled before and will compile afterwards.

Dynamo keeps its state on code objects, for all backends together: compiled entries, which count towards the recompile
limit, marks on the frames that it gave up on, and the sizes that it has seen.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import config as inductor_config

Model = Callable[..., Any]


@contextlib.contextmanager
def compiled_apart(model: Model, backend: str | Callable[..., Any] | None) -> Iterator[Model]:
    """Yields `model` compiled by `backend`, which also takes over any part of it that was compiled already.

    With None, all of it runs eagerly. The stance "force_eager" would do that too, but breaks `torch.cond`.
    """
    while isinstance(model, OptimizedModule):
        model = model._orig_mod
    with _fresh_dynamo(), torch.compiler.set_stance("default", force_backend=backend or "eager"):
        yield model if backend is None else torch.compile(model, backend=backend)


def eager_randomness() -> contextlib.AbstractContextManager[None]:
    """Makes Inductor draw the random numbers that eager mode draws from the same state."""
    return inductor_config.patch(fallback_random=True)


@contextlib.contextmanager
def _fresh_dynamo() -> Iterator[None]:
    theirs = {id(code): _guards(code) for code in _seen_code()}
    counts, sizes = convert_frame.FRAME_COMPILE_COUNTER.copy(), pgo._CODE_STATE
    headroom = max([0, *map(len, theirs.values()), *counts.values()])
    for code in _seen_code():
        _unmark(code)
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(
            recompile_limit=config.recompile_limit + headroom,
            accumulated_recompile_limit=config.accumulated_recompile_limit + headroom,
            error_on_recompile=False,
            suppress_errors=False,
        ):
            yield
    finally:
        pgo._CODE_STATE = sizes
        for frame_id in convert_frame.FRAME_COMPILE_COUNTER:
            convert_frame.FRAME_COMPILE_COUNTER[frame_id] = counts[frame_id]
        for code in _seen_code():
            _forget(code, keep=theirs.get(id(code), []))


def _forget(code: CodeType, keep: list[Any]) -> None:
    if not keep:
        eval_frame.reset_code(code)
        return
    _unmark(code)
    # One entry cannot be deleted alone. One that was made for another object does not count towards the limit.
    for guards in _guards(code):
        if not any(guards is kept for kept in keep):
            guards.id_matched_objs = {"<another object>": weakref.ref(compiled_apart)}


def _unmark(code: CodeType) -> None:
    eval_frame.set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def _seen_code() -> list[CodeType]:
    return [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]


def _guards(code: CodeType) -> list[Any]:
    return [entry.guard_manager for entry in eval_frame._debug_get_cache_entry_list(code)]
