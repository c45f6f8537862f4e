"""Reads a launch of a user's Triton kernel: its source, and what is known of its arguments."""

import inspect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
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
from fixed_inductor.patterns.kernels.source import Constant, Function, Grid, UnreadableKernel
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import hint


def describe(launch: LaunchNode) -> Kernel:
    """What can be known of a launch before it runs. Its `variants` have one kernel for each configuration."""
    return of_arguments(
        launch.launcher, launch.arguments, launch.grids, memory=launch.memory, launched_at=launch.frames
    )


def of_arguments(launcher: Any, given: dict[str, Any], grids: Sequence[Grid] = ((),), **settings: Any) -> Kernel:
    """`settings` go to each `Kernel`."""
    tuned: list[dict[str, Any]] = [{}]
    while isinstance(launcher, Autotuner | Heuristics):
        if isinstance(launcher, Autotuner):
            tuned = [config.kwargs for config in launcher.configs]
        else:
            given = given | dict.fromkeys(launcher.values, inspect.Parameter.empty)
        launcher = launcher.fn
    if not (function := read(launcher)):
        raise UnreadableKernel(f"a {type(launcher).__name__} is not a plain @triton.jit function")

    kernel = None
    for config, grid in {repr(each): each for each in zip(tuned, itertools.cycle(grids))}.values():
        known, integers = _known(inspect.signature(launcher.fn), given | config)
        validate = partial(_validate, launcher, known, given | config)
        kernel = Kernel(function, known, integers, read, grid, validate=validate, variant_of=kernel, **settings)
    assert kernel is not None
    return kernel


def _known(signature: inspect.Signature, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, int | torch.SymInt]]:
    """The type or constant of each argument, and the value of each integer."""
    known: dict[str, Any] = {}
    integers: dict[str, int | torch.SymInt] = {}
    for name, parameter in signature.parameters.items():
        value, annotation = given.get(name, parameter.default), parameter.annotation
        if value is parameter.empty:
            continue
        if isinstance(value, torch.Tensor):
            known[name] = _pointer_type(value)
        elif isinstance(value, torch.SymFloat | torch.SymBool):
            known[name] = tl.float32 if isinstance(value, torch.SymFloat) else tl.int1
        elif value is None or "constexpr" in str(annotation) or isinstance(value, tl.dtype | tl.constexpr):
            known[name] = Constant(value)
        elif type(value) in (int, torch.SymInt):  # Inductor passes a symbolic one that fits in 32 bits as such.
            is_narrow = scalar_type(hint(value)) == tl.int32 and "64" not in str(annotation)
            known[name], integers[name] = tl.int32 if is_narrow else tl.int64, value
        elif annotation is parameter.empty or not isinstance(value, float):
            known[name] = scalar_type(value)
    return {name: fact for name, fact in known.items() if fact is not None}, integers


def _validate(original: KernelInterface, known: dict[str, Any], given: dict[str, Any], repaired: Rewritten) -> None:
    """Raises if Triton takes the kernel and refuses its repaired copy. Its interpreter has no such check."""
    copy = build(repaired)
    if not isinstance(original, JITFunction) or triton.knobs.runtime.interpret:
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
