"""Reads a launch of a user's Triton kernel: its source, and what is known of its arguments."""

import inspect
from typing import Any

import torch
import triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx import Node
from triton._utils import type_canonicalisation_dict
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from fixed_inductor.patterns.core.location import Location
from fixed_inductor.patterns.kernels import Kernel
from fixed_inductor.patterns.kernels.language import scalar_type
from fixed_inductor.patterns.kernels.source import Function, UnreadableKernel
from fixed_inductor.patterns.kernels.values import Constant

_SYMBOLIC_TYPES = {torch.SymBool: tl.int1, torch.SymInt: tl.int64, torch.SymFloat: tl.float32}


def describe(launcher: KernelInterface, arguments: dict[str, Any]) -> Kernel:
    """What can be known of a launch of `launcher`, a `@triton.jit` function or a wrapper of one, before it runs."""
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
        elif type(value) in _SYMBOLIC_TYPES:
            known[name] = _SYMBOLIC_TYPES[type(value)]
        elif value is None or "constexpr" in str(parameter.annotation) or isinstance(value, tl.dtype | tl.constexpr):
            known[name] = Constant(value)
        elif parameter.annotation is parameter.empty or not isinstance(value, float):
            known[name] = scalar_type(value)
            if type(value) is int:
                integers[name] = value
    return Kernel(function, {name: fact for name, fact in known.items() if fact is not None}, integers, read)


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


def arguments_of(node: Node) -> dict[str, Any]:
    """The launch's arguments, with example values for those that the graph computes."""
    launch: dict[str, Any] = dict(node.kwargs)
    arguments = {**kernel_side_table.get_constant_args(launch["constant_args_idx"]), **launch["kwargs"]}
    for name, value in arguments.items():
        if name in launch["tma_descriptor_metadata"]:
            arguments[name] = inspect.Parameter.empty
        elif isinstance(value, Node):
            arguments[name] = value.meta.get("example_value", value.meta.get("val", inspect.Parameter.empty))
    return arguments


def _pointer_type(tensor: torch.Tensor) -> tl.dtype | None:
    element = type_canonicalisation_dict.get(str(tensor.dtype).removeprefix("torch."))
    return tl.str_to_ty(f"*{element}", None) if element else None
