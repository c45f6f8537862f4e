"""Keeps our backends out of Dynamo's precompile cache, whose entries do not say which backend made them.

An entry replaces a whole compilation. Through it, stock Inductor's code would reach us unread, and repairs would reach
stock Inductor unreported. Inductor's own caches are not affected.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch._dynamo import config

from fixed_inductor.passes.adapters.capture_hooks import Listener
from fixed_inductor.passes.adapters.dynamo_hooks import Hook, backend_of, install_together

_LOADED = "Dynamo's precompile cache has loaded code for another backend, which may run in this one's place too"

#: Those who have been given something to compile while the cache was on, and whether it has loaded any code.
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_has_loaded = False


def is_on() -> bool:
    return bool(getattr(config, "caching_precompile", False))


def _optimize(original: Callable[..., Any], rebuild_ctx: Any, backend: Any = "inductor", **settings: Any) -> Any:
    if not is_on() or (listener := backend_of(backend, Listener)) is None:
        return original(rebuild_ctx, backend, **settings)
    _listeners.add(listener)
    if _has_loaded:
        listener.is_bypassed(_LOADED)
    with config.patch(caching_precompile=False):
        return original(rebuild_ctx, backend, **settings)


def _install_package(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _has_loaded
    result = original(*args, **kwargs)
    _has_loaded = True
    for listener in list(_listeners):
        listener.is_bypassed(_LOADED)
    return result


HOOKS = [
    Hook("eval_frame:_optimize", "rebuild_ctx backend", _optimize),
    Hook("package:CompilePackage.install", "self", _install_package),
]


@cache
def install() -> None:
    install_together(HOOKS)
