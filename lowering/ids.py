"""What the embedding operators share: checking ids, on the host and in a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def check_ids(ids: Tensor, **tables: Tensor) -> None:
    """Raise unless `ids` can index `tables`."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    for name, table in tables.items():
        if table.device != ids.device:
            raise ValueError(f"{name} is on {table.device}, but ids are on {ids.device}")


@triton.jit
def load_ids(pointers: tl.tensor, mask: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Ids as int64, and which of them name a row: loads from a table must be masked by that.

    The assertion needs `debug=True` on the calling kernel. Inductor sets that itself, as it does for its own kernels.
    """
    ids = tl.load(pointers, mask=mask, other=0).to(tl.int64)
    in_range = (ids >= 0) & (ids < rows)
    tl.device_assert(in_range | ~mask, "embedding id out of range")
    return ids, in_range & mask
