"""The kernel stage: shows users' Triton kernels to the rules, and swaps repaired copies into one graph."""

import dataclasses
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from torch.fx import GraphModule

from fixed_inductor.passes.adapters.launches import launches
from fixed_inductor.passes.driver import Driver
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.kernels import Kernel
from fixed_inductor.patterns.kernels.pinning import pin_sizes
from fixed_inductor.patterns.kernels.source import UnreadableKernel
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.rule import Rule

if TYPE_CHECKING:
    from triton.runtime.jit import KernelInterface


def run(gm: GraphModule, review: Review) -> None:
    """Reviews each kernel that `gm` or a graph inside it launches. Takes Dynamo's graph or the joint one."""
    if not any(rule.kernel_pattern or _reads_whole_kernels(rule) for rule in review.policy.rules) or not (
        found := launches(gm)
    ):
        return
    from fixed_inductor.passes.adapters import kernel_copy, kernel_launch  # They need Triton, as any launch does.

    reviewed: dict[Hashable, tuple[Kernel, Review]] = {}
    copies: dict[Hashable, KernelInterface] = {}
    for launch in found:
        at: Location = launch.frames[0]
        try:
            kernel = kernel_launch.describe(launch)
            at = kernel.function.location
            if at.filename.startswith(kernel_copy.REPAIRED):  # The joint graph holds the copies made for Dynamo's.
                continue
            silenced = sorted(name for frame in launch.frames for name in frame.ignored_rules)
            key = (id(kernel.function.jitted), repr((*map(_signature, kernel.variants), silenced)))
            if key not in reviewed:
                reviewed[key] = kernel, examine(kernel, Review(review.policy))
        except UnreadableKernel as error:
            review.skipped("unreadable kernel", at, str(error))
            continue

        kernel, own = reviewed[key]
        review.matches += [(dataclasses.replace(finding, layers=1), None) for finding in own.findings]
        review.gaps += [gap for gap in own.gaps if gap not in review.gaps]
        review.changes += own.changes
        if repaired := kernel.repaired:
            pinned = pin_sizes(repaired, kernel.integers)
            source = (id(kernel.function.jitted), pinned.source, pinned.diff)
            if source not in copies:
                copies[source] = kernel_copy.build(pinned)
            launch.swap(kernel_copy.rewrap(launch.launcher, copies[source]))
        for copy in kernel.copies:
            launch.pass_copy(copy.parameter, copy.dtype)


def _signature(kernel: Kernel) -> object:
    """All that a verdict on one launch may rest on, but for the source."""
    launch = kernel.launch
    tensors = [
        (x.tensor.shape, x.tensor.stride(), x.is_shared, x.is_temporary, x.is_shifted) for x in launch.memory.values()
    ]
    return launch.arguments, launch.integers, launch.grid, tensors


def _reads_whole_kernels(rule: Rule) -> bool:
    return type(rule).check_kernel is not Rule.check_kernel


def examine(kernel: Kernel, review: Review) -> Review:
    """Runs the rules on a kernel, under each of its configurations. The repairs stay recorded in it."""
    driver, rules = Driver(review), review.policy.rules
    checks = [(rule, rule.kernel_pattern.anchors, rule.check_kernel_value) for rule in rules if rule.kernel_pattern]
    for variant in kernel.variants:
        whole = variant.values[-1]
        driver.run(variant, checks)
        for rule in filter(_reads_whole_kernels, rules):
            try:
                defects = rule.check_kernel(variant)
            except Exception as error:
                driver.failed(rule, kernel.function.location, error)
                continue
            for defect in defects:
                driver.act(rule, whole, partial(defect.as_verdict, variant))
    return review
