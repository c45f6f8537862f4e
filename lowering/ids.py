"""The check of ids that the embedding operators share."""

import torch
from torch import Tensor


def check_ids(ids: Tensor, **tables: Tensor) -> None:
    """Raise unless `ids` can index `tables`."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    for name, table in tables.items():
        if table.device != ids.device:
            raise ValueError(f"{name} is on {table.device}, but ids are on {ids.device}")
