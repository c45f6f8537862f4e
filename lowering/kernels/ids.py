"""The check of ids that the embedding kernels share."""

import triton
import triton.language as tl


@triton.jit
def load_ids(pointers: tl.tensor, mask: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Ids as int64, and which of them name a row: loads from a table must be masked by that.

    The assertion needs `debug=True` on the calling kernel. Inductor sets that itself, as it does for its own kernels.
    """
    ids = tl.load(pointers, mask=mask, other=0).to(tl.int64)
    in_range = (ids >= 0) & (ids < rows)
    tl.device_assert(in_range | ~mask, "embedding id out of range")
    return ids, in_range & mask
