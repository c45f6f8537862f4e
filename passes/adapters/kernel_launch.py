"""Reads a launch of a user's Triton kernel: its source, and what is known of its arguments."""

import inspect
from functools import partial
from typing import Any

import torch
import triton.language as tl
from triton._utils import type_canonicalisation_dict
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from fixed_inductor.passes.adapters.kernel_copy import build
from fixed_inductor.passes.adapters.launches import LaunchNode
from fixed_inductor.passes.adapters.ttir import build_ttir
from fixed_inductor.patterns.kernels import Kernel
from fixed_inductor.patterns.kernels.language import scalar_type
from fixed_inductor.patterns.kernels.rewrite import Rewritten
from fixed_inductor.patterns.kernels.source import Function, UnreadableKernel
from fixed_inductor.patterns.kernels.value import Constant
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import hint


def describe(launch: LaunchNode) -> Kernel:
    """What can be known of a launch before it runs."""
    launcher, arguments = launch.launcher, launch.arguments
    tuned: list[dict[str, Any]] = [{}]
    computed: set[str] = set()
    while isinstance(launcher, Autotuner | Heuristics):
        if isinstance(launcher, Autotuner):
            tuned = [config.kwargs for config in launcher.configs]
        else:
            computed.update(launcher.values)
        launcher = launcher.fn
    if not (function := read(launcher)):
        raise UnreadableKernel(f"a {type(launcher).__name__} is not a plain @triton.jit function")

    known, integers = {}, {}
    for name, parameter in inspect.signature(launcher.fn).parameters.items():
        value, *others = (config.get(name, arguments.get(name, parameter.default)) for config in tuned)
        if name in computed or value is parameter.empty or any(other is not value for other in others):
            continue
        if isinstance(value, torch.Tensor):
            known[name] = _pointer_type(value)
        elif isinstance(value, torch.SymInt):  # Inductor passes one that fits in 32 bits as such.
            known[name] = scalar_type(hint(value)) or tl.int64
        elif isinstance(value, torch.SymFloat | torch.SymBool):
            known[name] = tl.float32 if isinstance(value, torch.SymFloat) else tl.int1
        elif value is None or "constexpr" in str(parameter.annotation) or isinstance(value, tl.dtype | tl.constexpr):
            known[name] = Constant(value)
        elif parameter.annotation is parameter.empty or not isinstance(value, float):
            known[name] = scalar_type(value)
            if type(value) is int:
                integers[name] = value
    known = {name: fact for name, fact in known.items() if fact is not None}
    validate = partial(_validate, launcher, known, {**arguments, **tuned[0]})
    return Kernel(function, known, integers, read, launch.grid, launch.frames, validate)


def _validate(original: KernelInterface, known: dict[str, Any], given: dict[str, Any], repaired: Rewritten) -> None:
    """Raises if Triton takes the kernel and refuses its repaired copy. Its interpreter has no such check."""
    copy = build(repaired)
    if not isinstance(original, JITFunction):
        return
    constants = {name: fact.value for name, fact in known.items() if isinstance(fact, Constant)}
    constants |= {
        p.name: given.get(p.name, p.default) for p in original.params if p.is_constexpr and p.name not in known
    }
    types = {name: _type_name(known.get(name, tl.float32)) for name in original.arg_names if name not in constants}

    def refusal(kernel: JITFunction) -> str | None:
        try:
            build_ttir(kernel, types, constants)
        except Exception as error:
            return (str(error.__cause__ or error).strip() or repr(error)).splitlines()[-1]
        return None

    # Too little may be known of the launch to build either.
    if (reason := refusal(copy)) and not refusal(original):
        raise RuntimeError(f"Triton refuses the repaired kernel: {reason}")


def _type_name(dtype: tl.dtype) -> str:
    return f"*{_type_name(dtype.element_ty)}" if dtype.is_ptr() else str(dtype).replace("uint", "u").replace("int", "i")


def read(jitted: object) -> Function | None:
    """The source of a `@triton.jit` function, or None for anything else."""
    if not isinstance(jitted, KernelInterface) or not inspect.isfunction(fn := getattr(jitted, "fn", None)):
        return None
    try:
        # Under the interpreter, `@triton.jit` returns an object that keeps no source.
        parsed = jitted if isinstance(jitted, JITFunction) else JITFunction(fn)
        scope = parsed.get_capture_scope()
    except ValueError as error:
        raise UnreadableKernel(f"the source of {fn.__name__} is not available") from error
    if parsed.is_gluon():
        return None
    decorators = next(index for index, line in enumerate(parsed.raw_src) if line.lstrip().startswith("def "))
    location = Location(fn.__code__.co_filename, parsed.starting_line_number + decorators)
    return Function(jitted, parsed.src, location, scope)


def _pointer_type(tensor: torch.Tensor) -> tl.dtype | None:
    element = type_canonicalisation_dict.get(str(tensor.dtype).removeprefix("torch."))
    return tl.str_to_ty(f"*{element}", None) if element else None
