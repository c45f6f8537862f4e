"""Lookups of whole rows by id, which the fused embedding kernels stand in for."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.value import Value


@dataclass(frozen=True)
class RowLookup:
    """Rows of a matrix, taken with no option that changes the table or the form of its gradient."""

    value: Value
    table: Value
    ids: Value

    @classmethod
    def of(cls, value: Value) -> RowLookup | None:
        takes_rows = value.op is ops.GATHER and value.spelling in ("embedding", "index_select", "index")
        if not takes_rows or len(value.operands) != 2:
            return None
        table, ids = value.operands
        is_plain = value.option("max_norm") is None and not any(map(value.option, ("scale_grad_by_freq", "sparse")))
        index = value.option("index")
        is_first_dim = value.option("dim", 0) in (0, -2) and (index is None or index[0] is ids)
        is_by_row = is_first_dim and value.shape == (*ids.shape, *table.shape[1:]) and len(table.shape) == 2
        return cls(value, table, ids) if is_plain and is_by_row and ids.dtype in (torch.int32, torch.int64) else None

    @property
    def takes_negative_ids(self) -> bool:
        """Indexing counts them from the end, and an embedding raises."""
        return self.value.spelling == "index"

    def rows(self, ids: Tensor, table: Tensor) -> Tensor:
        """For a repair: the ids, counted from the start."""
        return torch.where(ids < 0, ids + table.size(0), ids) if self.takes_negative_ids else ids

    @property
    def padding_row(self) -> int | None:
        index: int | None = self.value.option("padding_idx")
        is_aten = self.value.call.operands[0].slot == (0,)  # Only there does the table come first.
        return None if is_aten and index == -1 else index  # In Python, -1 is the last row.

    @property
    def has_kernels(self) -> bool:
        """Fusing pays only where there is a kernel."""
        return bool(self.value.example.is_cuda)
