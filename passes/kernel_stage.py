"""The kernel stage: shows users' Triton kernels to the rules, and swaps repaired copies into one graph.

A graph names a kernel by its index in a process-wide table. A repaired copy gets a new index, so the user's kernel, and
every other graph that launches it, stay as they are. Inductor's and AOTAutograd's cache keys hold the source that an
index leads to, so a cached graph is never shared between the two.
"""

from collections.abc import Iterator

from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch.fx import GraphModule, Node
from triton.runtime.jit import KernelInterface

from fixed_inductor.passes.kernel_copy import REPAIRED, build, rewrap
from fixed_inductor.passes.kernel_launch import arguments_of, describe
from fixed_inductor.passes.review import Gap, Review
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.rule import Rule
from fixed_inductor.patterns.kernels import Kernel, KernelDefect
from fixed_inductor.patterns.kernels.loop_bounds import pin_loop_bounds
from fixed_inductor.patterns.kernels.rewrite import Rewritten, rewrite
from fixed_inductor.patterns.kernels.source import UnreadableKernel


def run(gm: GraphModule, review: Review) -> None:
    """Reviews each kernel that `gm` or a graph inside it launches. Takes Dynamo's graph or the joint one."""
    rules = [rule for rule in review.policy.rules if type(rule).check_kernel is not Rule.check_kernel]
    repairs: dict[tuple[int, str], Rewritten | None] = {}
    copies: dict[tuple[tuple[int, str], str], KernelInterface] = {}
    for module, node in _launches(gm) if rules else ():
        launcher = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
        launched_at = user_frames(node.stack_trace)
        try:
            kernel = describe(launcher, arguments_of(node))
        except UnreadableKernel as error:
            _skip(review, launched_at[0], error)
            continue
        # The joint graph holds the copies that were made for Dynamo's.
        if kernel.function.location.filename.startswith(REPAIRED):
            continue
        active = [rule for rule in rules if not review.is_silenced(rule, launched_at)]
        key = (id(kernel.function.jitted), repr((kernel.arguments, [rule.name for rule in active])))
        if key not in repairs:
            repairs[key] = _review(kernel, active, review)
        if repaired := repairs[key]:
            pinned = pin_loop_bounds(repaired, kernel.integers)
            if (key, pinned.source) not in copies:
                copies[key, pinned.source] = build(pinned)
            node.update_kwarg("kernel_idx", kernel_side_table.add_kernel(rewrap(launcher, copies[key, pinned.source])))
            module.recompile()


def _launches(gm: GraphModule) -> Iterator[tuple[GraphModule, Node]]:
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for target in (triton_kernel_wrapper_mutation, triton_kernel_wrapper_functional):
                yield from ((module, node) for node in module.graph.find_nodes(op="call_function", target=target))


def _review(kernel: Kernel, rules: list[Rule], review: Review) -> Rewritten | None:
    """Records what the rules find, and returns the repaired source if there is one."""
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
                rewritten = rewrite(edit for defect in applied + fixes for edit in defect.edits)
                build(rewritten)  # Edits that give no kernel are this rule's failure.
                repaired = rewritten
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
