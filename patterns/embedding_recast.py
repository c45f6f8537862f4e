from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from fixed_inductor.patterns.core.listing import excerpt
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import Call, op_of
from fixed_inductor.patterns.core.walk import origin
from fixed_inductor.patterns.core.writes import pure_spelling
from fixed_inductor.patterns.embeddings import lookup
from fixed_inductor.patterns.embeddings.lora import fuse_lora

#: Marks the node that stands where a cast was skipped.
KEEPS_FLOAT = "fixed_inductor_keeps_float"

#: Where a value comes from, if it is the result of a subgraph or an input of one.
Across = Callable[[Value], list[Value]]

_RING = {"view", "cast", "gather", "cat", "stack", "add", "sub", "neg", "mul", "matmul", "sum", "where", "pad"}
_SMOOTH = _RING | {"div", "mean", "addmm", "baddbmm", "addcmul", "scaled_add", "lerp", "dropout", "normalize"}
_SMOOTH |= {"layer_norm", "rms_norm", "tanh", "gelu", "silu", "setitem", "copy", "to_local", "redistribute"}
_ON_INTEGERS = {"and", "or", "xor", "invert", "bitwise_not", "lshift", "rshift", "floordiv", "floor_divide"}
_ON_INTEGERS |= {"remainder", "eq", "ne", "one_hot", "bincount", "unique", "item", "tolist"}
#: Where ops other than gathers take their indices, among their tensor operands.
_INDICES = {"scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_put"}
_INDICES |= {"setitem", "cross_entropy", "nll_loss", "repeat_interleave"}


@dataclass(frozen=True)
class Recast:
    problem: str
    doubt: str | None
    diff: str
    description = "the cast is skipped, and later code sees the floating-point dtype"


class EmbeddingRecast(Rule):
    """An embedding is cast back to the integer dtype of its ids.

    A wrapper saves the dtype of its input and restores it on its output. That suits a linear layer, but the input of
    an embedding holds ids: `[0.25, 0.5, 0.75]` becomes `[0, 0, 0]`, and no gradient reaches the table or its adapter.

    ```python
    previous_dtype = ids.dtype
    out = base(ids) + F.embedding(ids, lora_a) @ lora_b
    return out.to(previous_dtype)
    ```

    **Repair.** The cast is skipped while Dynamo traces, so all later code sees the floating-point dtype. On CUDA, a
    repaired lookup plus its LoRA delta becomes one Triton kernel. Sinusoidal embeddings that are cast to the dtype of
    their positions are repaired too.

    **Left alone.** `.long()` and literal dtypes; a value that is rounded, clamped or compared first; a table of whole
    numbers; a result that later code uses as integers, such as an index. A lookup of single numbers in a table that
    is not trained is only reported.
    """

    name = "embedding-recast"
    advice = "drop the cast, or take the dtype from the embedding's weight"
    anchors = ("cast",)

    def check_cast(self, cast: Value, dtype_owner: Value | None, across: Across) -> Recast | None:
        """Judges a cast to the dtype of the integer tensor `dtype_owner`, in a graph that is still being captured.

        The owner is None if it lies before a graph break. It may then be any ids of that dtype.
        """
        result = cast.operand
        if _op(result) == "add" and 0.5 in map(literal, result.operands):  # Rounding, spelled as truncation.
            return None
        path = list(_smooth_ancestors(result, across))
        owners = [dtype_owner] if dtype_owner else [x for x in result.ancestors() if x.dtype == cast.dtype]
        ids = {source for owner in owners for source in _integer_sources(owner)}
        lookups = [(table, index) for table, index in filter(None, map(_lookup, path)) if ids & _integer_sources(index)]
        waves = [v for v in path if _op(v) in ("sin", "cos") and ids & _integer_sources(v)]
        is_mixed = any(value.op == "matmul" for value in path)
        if not waves and (not lookups or all(_is_whole(result if is_mixed else table) for table, _ in lookups)):
            return None
        tables = [origin(table).input for table, _ in lookups]
        has_features = any(len(result.shape) > len(index.shape) for _, index in lookups) and result.shape[-1] > 1
        is_embedding = waves or has_features or any(table and table.is_parameter for table in tables)
        return Recast(
            problem=f"an embedding is cast to {cast.dtype}, the dtype of its ids, which drops fractions and gradients",
            doubt=None if is_embedding else "the table holds one number for each id, so integers may be intended",
            diff=excerpt([result], dropped=[cast]),
        )

    @staticmethod
    def keeps_integers(call: Call) -> bool:
        """Whether the result would be an integer tensor, were the operands."""
        op = _op(call)
        return op in _RING - {"cast"} or op in ("clamp", "abs", "amax", "amin", "maximum", "minimum", "cumsum")

    @staticmethod
    def needed_cast(call: Call, floated: Mapping[Node, Node]) -> Node | None:
        """The skipped cast that a call shows to be intended. `floated` maps nodes to the cast that they come from."""
        op = _op(call)
        operands = [argument for argument, _ in call.operands]
        suspects = operands if op in _ON_INTEGERS else operands[1:] if op == "gather" else []
        if op in _INDICES and not (op == "setitem" and len(operands) > 1 and call.operands[1][1] == (2,)):
            suspects = operands[1:2]
        if op == "sub":  # The fractional part.
            suspects = [x for x in operands if x in floated and floated[x].args[0] in operands]
        return next((floated[x] for x in suspects if isinstance(x, Node) and x in floated), None)

    def check(self, value: Value) -> Repair | None:
        is_repaired = KEEPS_FLOAT in value.node.meta
        return fuse_lora(value.operand) if is_repaired and lookup.has_kernels(value) else None


def _op(value: Value | Call) -> str:
    """The op, whether or not it ran in place."""
    return op_of(pure_spelling(value.op))


def _lookup(value: Value) -> tuple[Value, Value] | None:
    """The table and the ids."""
    if (
        value.op == "matmul"
        and (hot := origin(value.operand, lambda step: step.op in ("view", "cast"))).op == "one_hot"
    ):
        return value.operands[1], hot.operand
    return (value.operand, value.operands[1]) if value.op == "gather" else None


def _smooth_ancestors(result: Value, across: Across) -> Iterator[Value]:
    """The floating-point values that reach `result` with no rounding, clamping or comparison on the way."""
    pending, seen = [result], {result}
    while pending and len(seen) < 256:
        yield (value := pending.pop())
        if value.op == "mutated":
            sources = [value.writer]
        else:
            sources = [x for x in (value.operands if _op(value) in _SMOOTH else across(value)) if x.is_float]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)


def _integer_sources(value: Value) -> set[int]:
    """Identifies the integer tensors that a value comes from, also across the boundary of a subgraph."""
    return {id(source.example) for source in value.ancestors(24) if source.is_integer}


def _is_whole(value: Value, depth: int = 12) -> bool:
    if value.op == "number":
        return float(value.example).is_integer() if isinstance(value.example, float) else True
    if not value.is_float or _op(value) == "round":
        return True
    if value.input is not None and value.input.data is not None:
        rows = torch.atleast_1d(value.input.data).split(1024)  # An embedding gives itself away in its first rows.
        return not any(bool(chunk.float().frac().any()) for chunk in rows)
    is_closed = _op(value) in _RING or value.op in ("full", "arange", "eye")
    whole_steps = value.op != "arange" or all(isinstance(argument, int | Node) for argument in value.node.args)
    return bool(depth) and is_closed and whole_steps and all(_is_whole(x, depth - 1) for x in value.operands)
