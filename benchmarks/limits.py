"""The regression check: what each figure may be at most, beside a peer or the floor."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.rows import EAGER, EARLIER, MENDED, SHIPPED, Row

FLOOR = "the floor"


class Limit(NamedTuple):
    #: A regular expression for the whole of a row's work.
    work: str
    peer: str
    ratio: float
    #: A difference that passes whatever the ratio, in the row's unit.
    slack: float = 0.0


LIMITS = [
    Limit("textbook .*", SHIPPED, 1.03),
    Limit("attention under .*", SHIPPED, 1.05),
    Limit("Llama, .*inference", SHIPPED, 1 / 1.4),
    Limit("Llama, .*inference, peak memory", SHIPPED, 0.4),
    Limit("Llama, .*backward", SHIPPED, 1 / 1.05),
    Limit("Llama, .*backward, peak memory", SHIPPED, 0.45),
    Limit("GPT-2, .*inference", SHIPPED, 1 / 1.8),
    Limit("(BERT|ViT), .*inference", SHIPPED, 1 / 1.2),
    Limit("training, .*", SHIPPED, 1.05),
    Limit("alone, .*", MENDED, 1.05),
    Limit("kernel, .*", MENDED, 1.05),
    Limit("watching .*1024", EAGER, 3),
    Limit("shadowing .*1024", EAGER, 30),
    Limit("shadowing .*peak memory", EAGER, 8),
    Limit("(watching|shadowing) .*peak memory", EARLIER, 1.01),
    Limit("LoRA grid, .*", MENDED, 1.05, slack=1),
    Limit("LoRA lookup, .*bf16", MENDED, 1 / 1.8),
    Limit("LoRA lookup, .*bf16", FLOOR, 1 / 0.85),
    Limit("LoRA lookup, .*backward", MENDED, 1),
    Limit("LoRA lookup, .*autocast", MENDED, 1 / 1.5),
    Limit("NF4 .*", MENDED, 1),
    Limit("NF4 .*8192 ids", MENDED, 1 / 2.1),
    Limit("NF4 .*8192 ids", FLOOR, 1 / 0.85),
    Limit("NF4 .*wall time", SHIPPED, 1 / 3),
    Limit("Liger .*", SHIPPED, 1.02),
    Limit("ATen .*", MENDED, 1.05),
    Limit("fused QKV .*split again", SHIPPED, 1),
    Limit("fused QKV .*left whole", SHIPPED, 1.05),
    Limit("stack and .*", MENDED, 1.05, slack=1),
    Limit("stack and .* x 4096", MENDED, 1 / 1.7),
    Limit("stack and .* x 4096", FLOOR, 1 / 0.85),
    Limit("column-wise .*4096", "stock Inductor, plain formula", 1.05, slack=1),
    Limit("column-wise .*peak memory", SHIPPED, 0.5),
    Limit("column-wise 1x128 .*16384 x 4096", "torchao", 1),
    Limit("column-wise mxfp8 .*16384 x 4096", FLOOR, 1 / 0.8),
    Limit("cold compile, .*", SHIPPED, 1.05),
    Limit("warm compile, .*", SHIPPED, 1.15),
    Limit("matching, .*", "5000 nodes", 12),
]


def misses(rows: Sequence[Row]) -> Iterator[str]:
    for limit in LIMITS:
        if not (own := [row for row in rows if re.fullmatch(limit.work, row.work)]):
            yield f"{limit.work}: nothing was measured"
        for row in own:
            peer = row.floor if limit.peer == FLOOR and row.floor else row.peers[limit.peer]
            if row.ours > max(peer * limit.ratio, peer + limit.slack if limit.slack else 0):
                yield f"{row.work}: {row.ours / peer:.3f} times {limit.peer}, and the limit is {limit.ratio:.3f}"
