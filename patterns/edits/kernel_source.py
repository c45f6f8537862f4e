"""The edits that repairs of a Triton kernel are made of."""

import ast
from collections.abc import Iterable

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.kernel import Kernel
from fixed_inductor.patterns.kernels.rewrite import Edit
from fixed_inductor.patterns.kernels.source import Site
from fixed_inductor.patterns.kernels.value import KernelValue, in_kernel
from fixed_inductor.patterns.value import HALF, CannotRepair, Value, reach

_WIDE = (torch.float32, torch.float64)
#: Triton promotes the operands of these, so one may be wider than the others.
_PROMOTING = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.NEG, ops.WHERE, ops.VIEW)
_TYPES_CHANGE = "the types that later code sees could not be kept as they are"


def rewrite_source(value: Value, template: str) -> None:
    """Rewrites the expression of a kernel's value. In `template`, `{}` is the old text, and `tl` Triton's language."""
    (own,) = in_kernel([value])
    if own.site is None:
        raise CannotRepair("the value has no expression of its own in the kernel")
    _record(own, _wrap(own.site, template))


def keep_in_fp32(exact: Iterable[Value], results: Iterable[Value]) -> None:
    """Edits a kernel so that no value in `exact` is rounded to half precision.

    `results` are all the other values that read those. Elementwise work on them stays in fp32 too, and is rounded once,
    before the first reader that depends on the type: a store, a dot, a reduction or the next turn of a loop.
    """
    kept = in_kernel(exact)
    for value in kept:
        if value.dtype in _WIDE or (value.dtype is None and not _reads_narrow(value, kept)):
            continue
        is_shared = value.op in (ops.BRANCH, ops.LOOP) and any(option not in kept for option in value.inputs)
        if value.dtype not in HALF or is_shared:
            raise CannotRepair(_TYPES_CHANGE)
        if value.dtype_site:
            _record(value, Edit(value.dtype_site, _in_scope("tl.float32", value.dtype_site)))
        elif value.operand_site:
            _record(value, _wrap(_first_factor(value.inputs[0], value.operand_site), "{}.to(tl.float32)"))
        elif value.op in (ops.CAST, ops.SUM):
            raise CannotRepair(_TYPES_CHANGE)
        for site in (reader.site for reader in value.type_readers if reader.site):
            _record(value, Edit(site, _in_scope(_name(value.dtype), site), is_neutral=True))

    for value in in_kernel(reach(list(results), lambda x: x.users if x.dtype in HALF and _may_stay_wide(x) else ())):
        if value.dtype is None and _reads_narrow(value, kept):
            raise CannotRepair(_TYPES_CHANGE)
        if value.dtype in HALF and value.site and value.op is not ops.CAST and not _may_stay_wide(value):
            _record(value, _wrap(value.site, f"{{}}.to({_name(value.dtype)})"))


def _record(value: KernelValue, edit: Edit) -> None:
    assert isinstance(value.flow, Kernel)
    value.flow.record(edit)


def _wrap(site: Site, template: str) -> Edit:
    """Applies a template to an expression, or to the result of an augmented assignment."""
    template = _in_scope(template, site)
    if isinstance(site.node, ast.AugAssign):
        variable = ast.unparse(site.node.target)
        return Edit(site, f"{{}}; {variable} = {template.replace('{}', variable)}")
    if not isinstance(site.node, ast.Name | ast.Call):
        template = template.replace("{}", "({})")
    is_primary = isinstance(
        ast.parse(template.replace("{}", "x"), mode="eval").body, ast.Call | ast.Name | ast.Attribute
    )
    return Edit(site, template if is_primary else f"({template})")


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).replace("torch.", "tl.")


def _in_scope(text: str, site: Site) -> str:
    """A kernel whose module has no name for `triton.language` is given `tl` when it is rebuilt."""
    scope = site.frame.function.scope
    aliases = [name for name, value in scope.items() if getattr(value, "__name__", None) == "triton.language"]
    return text.replace("tl.", f"{aliases[0]}.") if aliases and "tl" not in aliases else text


def _first_factor(operand: Value, site: Site) -> Site:
    """The products in a weighted sum are kept in fp32 too, where they are written inside the sum."""
    if operand.op is ops.MUL and isinstance(site.node, ast.BinOp) and operand.operand.dtype in HALF:
        return Site(site.frame, site.node.left)
    return site


def _reads_narrow(value: Value, exact: list[KernelValue]) -> bool:
    return any(operand in exact and operand.dtype not in _WIDE for operand in value.operands)


def _may_stay_wide(value: Value) -> bool:
    (own,) = in_kernel([value])
    return (
        own.op is not ops.CAST
        and not own.type_readers
        and all(
            (user.op is ops.CAST and user.dtype_site) or (user.op in _PROMOTING and user.dtype in HALF + _WIDE)
            for user in own.readers
        )
    )
