"""Makes a launchable copy of a Triton kernel from its repaired source."""

import copy
import hashlib
import inspect
import linecache
import types
from typing import Any

import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from fixed_inductor.patterns.kernels.rewrite import Rewritten

#: How the file name of each copy starts.
REPAIRED = "<repaired by fixed-inductor"
_JIT_OPTIONS = (
    "version",
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)


def build(rewritten: Rewritten) -> KernelInterface:
    """A `@triton.jit` function with the new source, and the options of the original."""
    original: Any = rewritten.original.jitted
    helpers = {helper.name: build(helper) for helper in rewritten.helpers}

    # Triton asks `inspect` for the source, which asks `linecache`. No file is written.
    source = rewritten.source
    filename = f"{REPAIRED} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)

    # The `def` is not executed, since its defaults and annotations may name variables that no longer exist.
    constants = compile(source, filename, "exec").co_consts
    code = next(each for each in constants if inspect.iscode(each) and each.co_name == rewritten.name)
    fn = types.FunctionType(code, {"tl": tl, **rewritten.original.scope, **helpers}, argdefs=original.fn.__defaults__)
    fn.__annotations__, fn.__kwdefaults__ = original.fn.__annotations__, original.fn.__kwdefaults__
    # Triton registers functions by qualified name, and the copy must not displace the original there.
    fn.__qualname__ = f"repaired.{rewritten.name}"

    if isinstance(original, JITFunction):
        options = {name: getattr(original, name) for name in _JIT_OPTIONS} | {"repr": original._repr}
    else:
        options = original.kwargs
    jitted = type(original)(fn, **options)
    jitted.pre_run_hooks = list(original.pre_run_hooks)
    return jitted


def rewrap(launcher: KernelInterface, jitted: KernelInterface) -> KernelInterface:
    """Copies the autotuner and heuristics around a kernel, to go around `jitted`."""
    if not isinstance(launcher, Autotuner | Heuristics):
        return jitted
    wrapper = copy.copy(launcher)
    wrapper.fn = rewrap(launcher.fn, jitted)
    if isinstance(wrapper, Autotuner):
        wrapper.base_fn, wrapper.cache = jitted.fn, {}
    return wrapper
