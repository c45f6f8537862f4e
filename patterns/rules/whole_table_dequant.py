from typing import Any

import torch
from torch import Tensor

from fixed_inductor.patterns import (
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    RowLookup,
    Rule,
    Value,
    Var,
    Verdict,
    cast,
    insert,
    ops,
    paths,
    substitute,
)

_UNNESTED = Op(ops.DEQUANTIZE_BLOCKWISE, name="decoded", direct=True) + Var("offset")


class WholeTableDequant(Rule):
    """A whole 4-bit table is dequantized to look up a few of its rows.

    bitsandbytes 0.50.2 does this in `Embedding4bit` when the width is not a multiple of the block size.

    ```python
    table = dequantize_4bit(weight.data, weight.quant_state)
    return F.embedding(ids, table)
    ```

    **Repair.** Only the rows that are asked for are dequantized; on CUDA, by one Triton kernel. Of nested
    statistics, only the scales of those rows are decoded. Code that already gathers bytes and scales before it
    dequantizes gets the same kernel, and no warning. The bits stay as they were, except on AVX-512 CPUs, where
    bitsandbytes takes the wrong scale for a block that straddles rows and the repair takes the right one.

    **Left alone.** A table that something else reads too, such as a tied output layer.
    """

    name = "whole-table-dequant"
    advice = "gather the rows' bytes and scales first, and dequantize those"
    pattern = Op(ops.DEQUANTIZE_4BIT, Var("packed"), Var("absmax"))

    def judge(self, match: Match, facts: Facts) -> Verdict:
        table = match.root
        if not isinstance(table.option("blocksize"), int):
            return None
        byte_rows, scale_rows = (RowLookup.of(paths.origin(operand, _keeps_order)) for operand in table.operands)
        if byte_rows and scale_rows:
            return _fusion(table, byte_rows, scale_rows)

        packed, absmax = table.operands
        sizes = -(-table.numel // 2), -(-table.numel // table.option("blocksize"))
        if (packed.numel * packed.example.itemsize, absmax.numel) != sizes:
            return LeftAlone("the bytes and scales are not those of exactly this table")
        uses = []
        for reader, steps in paths.readers(table, _keeps_order):
            if (lookup := RowLookup.of(reader)) is None or lookup.table is not steps[-1] or reader.shape[-1] < 2:
                return LeftAlone(f"the whole table is read, by {reader.op}")
            uses.append((lookup, steps))

        def repair() -> None:
            for lookup, steps in uses:
                rows = _dequantize_rows(table, lookup.value, lookup, *table.operands, width=lookup.value.shape[-1])
                for step in steps:
                    rows = cast(lookup.value, rows, step.dtype)
                substitute(lookup.value, rows)

        problem = f"a whole 4-bit table of shape {list(table.shape)} is dequantized for a lookup"
        outcome = "only the rows that are looked up are dequantized"
        return Defect(uses[0][0].value, problem, Repair(outcome, repair)) if uses else None


def _fusion(dequantized: Value, byte_rows: RowLookup, scale_rows: RowLookup) -> Repair | None:
    packed, absmax = byte_rows.table, scale_rows.table
    width = 2 * packed.shape[1]
    is_shaped = str(dequantized.example.shape) == str(torch.Size((*byte_rows.ids.example.shape, width)))
    sizes = dequantized.option("shape")
    fits = (
        byte_rows.has_kernels
        and (is_shaped or not isinstance(sizes, Value))
        and paths.same_elements(byte_rows.ids, scale_rows.ids, exactly=True)
        and packed.dtype == torch.uint8
        and absmax.dtype == dequantized.operands[1].dtype
        and absmax.shape == (packed.shape[0], width / dequantized.option("blocksize"))
        and dequantized.numel == byte_rows.ids.numel * width
    )

    def fuse() -> None:
        strictest = scale_rows if byte_rows.takes_negative_ids else byte_rows
        rows = _dequantize_rows(dequantized, dequantized, strictest, packed, absmax, width=width)
        if not is_shaped:
            rows = insert(dequantized, lambda x, *sizes: x.reshape(sizes), rows, *map(rows.read, sizes))
        substitute(dequantized, rows)

    return Repair("the gather and the dequantization run as one kernel", fuse) if fits else None


def _dequantize_rows(
    dequantized: Value, at: Value, lookup: RowLookup, packed: Value, absmax: Value, *, width: int
) -> Value:
    # Late, for the time that registering takes.
    from fixed_inductor.lowering.embedding_4bit import NestedStatistics, embedding_4bit

    form = {name: dequantized.option(name) for name in ("blocksize", "quant_type", "dtype")}

    def rows(ids: Tensor, packed: Tensor, absmax: Tensor, *nesting: Any) -> Tensor:
        nested = NestedStatistics(*nesting) if nesting else None
        return embedding_4bit(ids, packed.view(torch.uint8), absmax, width=width, nested=nested, **form)

    ids = insert(lookup.value, lookup.rows, lookup.ids, lookup.table)
    return insert(at, rows, ids, packed, *(_nested_statistics(absmax) or [absmax]))


def _nested_statistics(absmax: Value) -> list[Value] | None:
    """If `absmax` was just decoded from 8 bits: those bytes, and then the fields of `NestedStatistics`."""
    if (match := _UNNESTED.match(absmax)) is None:
        return None
    decoded, offset = match["decoded"], match["offset"]
    scales, nested_absmax, code = decoded.operands
    fits = (
        match.root is absmax
        and {value.dtype for value in (*match.inner, nested_absmax, code, offset)} == {torch.float32}
        and scales.device == offset.device == absmax.device
        and (code.shape, offset.shape) in (((256,), ()), ((256,), (1,)))
    )
    return [scales, nested_absmax, code, offset, decoded.read(decoded.option("blocksize"))] if fits else None


def _keeps_order(value: Value) -> bool:
    return paths.keeps_order(value) and value.device == value.operand.device
