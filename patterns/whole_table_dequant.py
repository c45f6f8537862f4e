import math
from typing import Any

import torch
from torch import Tensor

from fixed_inductor.patterns.core.edit import cast, insert, rerun, substitute
from fixed_inductor.patterns.core.pattern import Op, Var
from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_transparent, origin, readers
from fixed_inductor.patterns.embeddings import lookup

_KEEP_ORDER = ("view", "reshape", "flatten", "contiguous", "clone", "detach", "squeeze", "unsqueeze")
_UNNESTED = Op("bitsandbytes::dequantize_blockwise", name="decoded", direct=True) + Var("offset")


class WholeTableDequant(Rule):
    """A whole 4-bit table is dequantized to look up a few of its rows.

    bitsandbytes 0.50.2 does this in `Embedding4bit` when the width is not a multiple of the block size.

    ```python
    table = dequantize_4bit(weight.data, weight.quant_state)
    return F.embedding(ids, table)
    ```

    **Repair.** Only the rows that are asked for are dequantized, to the same bits; on CUDA, by one Triton kernel.
    Of nested statistics, only the scales of those rows are decoded. Code that already gathers bytes and scales before
    it dequantizes gets the same kernel, and no warning.

    **Left alone.** A table that something else reads too, such as a tied output layer.
    """

    name = "whole-table-dequant"
    advice = "gather the rows' bytes and scales first, and dequantize those"
    anchors = ("bitsandbytes::dequantize_4bit",)

    def check(self, value: Value) -> Defect | Repair | None:
        if len(value.operands) != 2 or not isinstance(value.option("blocksize"), int):
            return None
        gathers = [origin(operand, _keeps_order) for operand in value.operands]
        if all(map(lookup.is_row_lookup, gathers)):
            return _fusion(value, *gathers)

        uses = list(readers(value, _keeps_order))
        if not uses or not all(lookup.is_row_lookup(use) and use.operand is steps[-1] for use, steps in uses):
            return None
        if any(use.shape[-1] < 2 for use, _ in uses):
            return None

        def repair() -> None:
            for use, steps in uses:
                rows = _dequantize_rows(value, use, lookup.row_ids(use), *value.operands, width=use.shape[-1])
                for step in steps:
                    rows = cast(use, rows, step.dtype)
                substitute(use, rows)

        problem = f"a whole 4-bit table of shape {list(value.shape)} is dequantized for a lookup"
        return Defect(uses[0][0], problem, Repair("only the rows that are looked up are dequantized", repair))


def _fusion(dequantized: Value, byte_rows: Value, scale_rows: Value) -> Repair | None:
    (packed, ids), (absmax, scale_ids) = byte_rows.operands, scale_rows.operands
    width = 2 * packed.shape[1]
    fits = (
        lookup.has_kernels(dequantized)
        and lookup.same_ids(ids, scale_ids)
        and packed.dtype == torch.uint8
        and absmax.dtype == dequantized.operands[1].dtype
        and absmax.shape == (packed.shape[0], width / dequantized.option("blocksize"))
        and math.prod(dequantized.shape) == math.prod(ids.shape) * width
    )

    def fuse() -> None:
        strictest = scale_rows if byte_rows.spelling == "index" else byte_rows
        rows = _dequantize_rows(dequantized, dequantized, lookup.row_ids(strictest), packed, absmax, width=width)
        substitute(dequantized, rerun(dequantized, torch.reshape, (rows.node, dequantized.option("shape")), {}))

    return Repair("the gather and the dequantization run as one kernel", fuse) if fits else None


def _dequantize_rows(dequantized: Value, at: Value, ids: Value, packed: Value, absmax: Value, *, width: int) -> Value:
    # Late, for the time that registering takes.
    from fixed_inductor.lowering.embedding_4bit import NestedStatistics, embedding_4bit

    form = {name: dequantized.option(name) for name in ("blocksize", "quant_type", "dtype")}

    def rows(ids: Tensor, packed: Tensor, absmax: Tensor, *nesting: Any) -> Tensor:
        nested = NestedStatistics(*nesting) if nesting else None
        return embedding_4bit(ids, packed.view(torch.uint8), absmax, width=width, nested=nested, **form)

    return insert(at, rows, ids, packed, *(_nested_statistics(absmax) or [absmax]))


def _nested_statistics(absmax: Value) -> list[Value] | None:
    """If `absmax` was just decoded from 8 bits: those bytes, and then the fields of `NestedStatistics`."""
    match = _UNNESTED.match(absmax)
    if match is None or len(match["decoded"].node.args) != 5:
        return None
    decoded, offset = match["decoded"], match["offset"]
    scales, nested_absmax, code, blocksize = map(decoded.read, decoded.node.args[:4])
    fits = (
        match.inner[0] is absmax
        and {value.dtype for value in (*match.inner, nested_absmax, code, offset)} == {torch.float32}
        and {value.example.device for value in (scales, offset)} == {absmax.example.device}
        and (code.shape, offset.shape) in (((256,), ()), ((256,), (1,)))
    )
    return [scales, nested_absmax, code, offset, blocksize] if fits else None


def _keeps_order(value: Value) -> bool:
    if value.op == "cast":
        return is_transparent(value) and value.example.device == value.operand.example.device
    return value.op == "view" and value.spelling in _KEEP_ORDER
