"""The kernel stage: shows users' Triton kernels to the rules, and swaps repaired copies into one graph.

A graph names a kernel by its index in a process-wide table. A repaired copy gets a new index, so the user's kernel, and
every other graph that launches it, stay as they are. Inductor's and AOTAutograd's cache keys hold the source that an
index leads to, so a cached graph is never shared between the two.
"""

import copy
import hashlib
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch.fx import GraphModule, Node
from triton._utils import type_canonicalisation_dict
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from fixed_inductor.passes.review import Gap, Review
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.rule import Rule
from fixed_inductor.patterns.kernels import Kernel, KernelDefect
from fixed_inductor.patterns.kernels.language import scalar_type
from fixed_inductor.patterns.kernels.rewrite import Rewritten, rewrite
from fixed_inductor.patterns.kernels.source import Function, UnreadableKernel
from fixed_inductor.patterns.kernels.values import Constant

_REPAIRED = "<repaired by fixed-inductor"
_JIT_OPTIONS = (
    "version",
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)
_SYMBOLIC_TYPES = {torch.SymBool: tl.int1, torch.SymInt: tl.int64, torch.SymFloat: tl.float32}


def run(gm: GraphModule, review: Review) -> None:
    """Reviews each kernel that `gm` or a graph inside it launches. Takes Dynamo's graph or the joint one."""
    rules = [rule for rule in review.policy.rules if type(rule).check_kernel is not Rule.check_kernel]
    repairs: dict[tuple[int, str], KernelInterface | None] = {}
    for module, node in _launches(gm) if rules else ():
        launcher = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
        launched_at = user_frames(node.stack_trace)
        try:
            kernel = describe(launcher, _arguments(node))
        except UnreadableKernel as error:
            _skip(review, launched_at[0], error)
            continue
        # The joint graph holds the copies that were made for Dynamo's.
        if kernel.function.location.filename.startswith(_REPAIRED):
            continue
        active = [rule for rule in rules if not review.is_silenced(rule, launched_at)]
        key = (id(kernel.function.jitted), repr((kernel.arguments, [rule.name for rule in active])))
        if key not in repairs:
            repairs[key] = _review(kernel, active, review)
        if repaired := repairs[key]:
            node.update_kwarg("kernel_idx", kernel_side_table.add_kernel(_rewrap(launcher, repaired)))
            module.recompile()


def _launches(gm: GraphModule) -> Iterator[tuple[GraphModule, Node]]:
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for target in (triton_kernel_wrapper_mutation, triton_kernel_wrapper_functional):
                yield from ((module, node) for node in module.graph.find_nodes(op="call_function", target=target))


def _review(kernel: Kernel, rules: list[Rule], review: Review) -> KernelInterface | None:
    """Records what the rules find, and returns the repaired function if there is one."""
    at = kernel.function.location
    repaired = None
    applied: list[KernelDefect] = []
    for rule in rules:
        try:
            defects = [
                d for d in rule.check_kernel(kernel) if not review.is_silenced(rule, [d.location, *d.related, at])
            ]
            fixes = [defect for defect in defects if review.may_fix(rule) and not defect.doubt]
            diffs = [rewrite(defect.edits).diff if defect.edits else "" for defect in defects]
            if fixes:
                repaired = build(rewrite(edit for defect in applied + fixes for edit in defect.edits))
        except UnreadableKernel as error:
            _skip(review, at, error)
        except Exception as error:
            review.failed(rule, at, error)
        else:
            applied += fixes
            for defect, diff in zip(defects, diffs, strict=True):
                _record(review, rule, defect, defect in fixes, diff)
    return repaired


def _record(review: Review, rule: Rule, defect: KernelDefect, fixed: bool, diff: str) -> None:
    """Reports a line once, however many launches, calls and stages lead to it."""
    at = defect.location
    if (rule.name, fixed, at) not in [(f.rule, f.fixed, Location(f.filename, f.lineno)) for f in review.findings]:
        review.found(rule, at, defect.problem, done=defect.repair if fixed else None, doubt=defect.doubt, diff=diff)


def _skip(review: Review, at: Location, error: UnreadableKernel) -> None:
    if Gap("unreadable kernel", at.filename, at.lineno, str(error)) not in review.gaps:
        review.skipped("unreadable kernel", at, str(error))


# Reading a launch.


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

    known = {}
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
    return Kernel(function, {name: fact for name, fact in known.items() if fact is not None}, read)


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


def _arguments(node: Node) -> dict[str, Any]:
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


# Building the copy.


def build(rewritten: Rewritten) -> KernelInterface:
    """A `@triton.jit` function with the new source, and the options of the original."""
    original: Any = rewritten.original.jitted
    helpers = {helper.name: build(helper) for helper in rewritten.helpers}

    # Triton asks `inspect` for the source, which asks `linecache`. No file is written.
    source = rewritten.source
    filename = f"{_REPAIRED} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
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


def _rewrap(launcher: KernelInterface, jitted: KernelInterface) -> KernelInterface:
    """Copies the autotuner and heuristics around a kernel, to go around `jitted`."""
    if not isinstance(launcher, Autotuner | Heuristics):
        return jitted
    wrapper = copy.copy(launcher)
    wrapper.fn = _rewrap(launcher.fn, jitted)
    if isinstance(wrapper, Autotuner):
        wrapper.base_fn, wrapper.cache = jitted.fn, {}
    return wrapper
