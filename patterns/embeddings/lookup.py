"""Lookups of whole rows by id, which the fused embedding kernels stand in for."""

import torch

from fixed_inductor.patterns.core.edit import insert
from fixed_inductor.patterns.core.value import Value


def is_row_lookup(value: Value) -> bool:
    """Whether `value` is rows of a matrix, taken with no option that changes the table or the form of its gradient."""
    if value.op != "gather" or value.spelling not in ("embedding", "index_select", "index") or len(value.operands) != 2:
        return False
    table, ids = value.operands
    is_plain = (
        value.option("max_norm") is None and not value.option("scale_grad_by_freq") and not value.option("sparse")
    )
    by_row = value.call.options.get("dim", 0) in (0, -2) and value.shape == (*ids.shape, *table.shape[1:])
    return is_plain and by_row and len(table.shape) == 2 and ids.dtype in (torch.int32, torch.int64)


def same_ids(a: Value, b: Value) -> bool:
    """Whether two values hold the same ids. The same view or cast made twice counts."""
    if a is b or a.op not in ("view", "cast"):
        return a is b
    same_call = (a.node.target, a.node.args[1:], a.node.kwargs) == (b.node.target, b.node.args[1:], b.node.kwargs)
    return same_call and a.op == b.op and same_ids(a.operand, b.operand)


def row_ids(lookup: Value) -> Value:
    """The ids of a lookup, counted from the start: indexing takes negative ones, and an embedding does not."""
    table, ids = lookup.operands
    if lookup.spelling != "index":
        return ids
    return insert(lookup, lambda table, ids: torch.where(ids < 0, ids + table.size(0), ids), table, ids)


def padding_row(lookup: Value) -> int | None:
    index = lookup.option("padding_idx")
    means_none = hasattr(lookup.node.target, "overloadpacket") and index == -1  # In ATen; in Python it is the last row.
    return None if means_none else index


def has_kernels(value: Value) -> bool:
    """Fusing pays only where there is a kernel."""
    return value.example.is_cuda
