"""Keeps values of a kernel in fp32, without changing the types that the rest of it sees."""

import ast
from collections.abc import Iterable

import triton.language as tl

from fixed_inductor.patterns.kernels.rewrite import Edit, convert, name_dtype
from fixed_inductor.patterns.kernels.source import Site
from fixed_inductor.patterns.kernels.values import HALF, WIDE, Op, Value, reach

_ELEMENTWISE = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.WHERE, Op.VIEW)


def keep_in_fp32(exact: list[Value], results: Iterable[Value]) -> list[Edit] | None:
    """Edits after which no value in `exact` is rounded to half precision, or None if the types cannot be kept valid.

    `results` are all the other values that read those. Elementwise work on them stays in fp32 too, and is rounded once,
    before the first reader that depends on the type: a store, a dot, a reduction or the next turn of a loop.
    """
    region = reach(results, lambda value: value.users if value.dtype in HALF and _may_stay_wide(value) else [])
    edits = []
    for value in exact:
        if value.dtype in WIDE or (value.dtype is None and not _reads_narrow(value, exact)):
            continue
        if value.dtype not in HALF:
            return None
        if value.op in (Op.BRANCH, Op.LOOP) and any(option not in exact for option in value.inputs):
            return None
        if value.dtype_site:
            edits.append(name_dtype(value.dtype_site, tl.float32))
        elif value.operand_site:
            edits.append(convert(_first_factor(value.inputs[0], value.operand_site), tl.float32))
        elif value.op in (Op.CAST, Op.SUM):
            return None
        edits += [name_dtype(user.site, value.dtype) for user in value.users if user.op is Op.DTYPE and user.site]
    for value in region:
        if value.dtype is None and _reads_narrow(value, exact):
            return None
        if value.dtype in HALF and value.site and value.op is not Op.CAST and not _may_stay_wide(value):
            edits.append(convert(value.site, value.dtype))
    return edits


def _first_factor(operand: Value, site: Site) -> Site:
    """The products in a weighted sum are kept in fp32 too, where they are written inside the sum."""
    if operand.op is Op.MUL and isinstance(site.node, ast.BinOp) and operand.inputs[0].dtype in HALF:
        return Site(site.frame, site.node.left)
    return site


def _reads_narrow(value: Value, exact: list[Value]) -> bool:
    return any(operand in exact and operand.dtype not in WIDE for operand in value.inputs)


def _may_stay_wide(value: Value) -> bool:
    return value.op is not Op.CAST and all(
        (user.op is Op.CAST and user.dtype_site) or (user.op in _ELEMENTWISE and user.dtype in HALF + WIDE)
        for user in value.users
    )
