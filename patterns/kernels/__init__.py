"""A Triton kernel, read as values that flow from operands to users, and edited in its source."""

import importlib

from fixed_inductor.patterns.kernels.kernel import Kernel, KernelDefect
from fixed_inductor.patterns.value import CannotRepair
from fixed_inductor.patterns.verdicts import Defect, Repair

__all__ = ["Kernel", "KernelDefect", "narrowed_statistics"]


def narrowed_statistics(kernel: Kernel) -> list[KernelDefect]:
    """What `premature-downcast` finds in a kernel, in the form that `Rule.check_kernel` returns."""
    rules = importlib.import_module("fixed_inductor.patterns").builtin_rules()
    (rule,) = (rule for rule in rules if rule.name == "premature-downcast")
    verdicts = map(rule.check_kernel_value, kernel)
    return [_with_edits(kernel, verdict) for verdict in verdicts if isinstance(verdict, Defect)]


def _with_edits(kernel: Kernel, defect: Defect) -> KernelDefect:
    at, related = defect.at.frames[0], tuple(line for value in defect.involves for line in value.frames)
    try:
        if not isinstance(defect.remedy, Repair):
            raise CannotRepair(defect.remedy)
        with kernel.edit() as edits:
            defect.remedy.apply()
    except CannotRepair as doubt:
        return KernelDefect(at, defect.problem, "", (), str(doubt), related)
    kernel.revert(edits)
    return KernelDefect(at, defect.problem, defect.remedy.description, tuple(edits), None, related)
