import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fixed_inductor.patterns.core.listing import excerpt
from fixed_inductor.patterns.core.numbers import literal
from fixed_inductor.patterns.core.rule import Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import origin
from fixed_inductor.patterns.embeddings import lookup
from fixed_inductor.patterns.embeddings.integer_use import KEEP_WHOLE, pure_op
from fixed_inductor.patterns.embeddings.lora import fuse_lora

#: Marks the node that stands where a cast was skipped.
KEEPS_FLOAT = "fixed_inductor_keeps_float"

#: Where a value comes from, if it is the result of a subgraph or an input of one.
Across = Callable[[Value], list[Value]]

_SMOOTH = {"view", "cast", "gather", "cat", "stack", "pad", "where", "setitem", "copy", "index_add", "masked_scatter"}
_SMOOTH |= {"add", "sub", "neg", "mul", "div", "matmul", "addmm", "baddbmm", "addcmul", "scaled_add", "lerp", "conv1d"}
_SMOOTH |= {"sum", "mean", "dropout", "normalize", "layer_norm", "rms_norm", "group_norm", "nan_to_num"}
_SMOOTH |= {"tanh", "gelu", "silu", "leaky_relu", "to_local", "redistribute", "bitsandbytes::dequantize_4bit"}


class _Lookup(NamedTuple):
    table: Value
    ids: Value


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
    numbers; 8-bit and 16-bit indices, such as pixels, into a table that is not a parameter; a result that later code
    in the same graph uses as integers: to index, to compare, as bits, or beside other integers. A lookup of single
    numbers in a table that is not a parameter is only reported, as is a cast without which later code fails.
    """

    name = "embedding-recast"
    advice = "drop the cast, or take the dtype from the embedding's weight"
    anchors = ("cast",)

    def check_cast(self, cast: Value, dtype_owner: Value | None, across: Across) -> Recast | None:
        """Judges a cast to the dtype of the integer tensor `dtype_owner`, in a graph that is still being captured.

        The owner is None if it lies before a graph break. It may then be any ids of that dtype.
        """
        result = cast.operand
        if _is_rounding(origin(result)):
            return None
        path = list(_smooth_ancestors(result, across))
        owners = [dtype_owner] if dtype_owner else [x for x in result.ancestors() if x.dtype == cast.dtype]
        ids = {source for owner in owners for source in _integer_sources(owner)}
        lookups = [found for found in map(_lookup, path) if found and ids & _integer_sources(found.ids)]
        is_learned = any((table := origin(found.table).input) and table.is_parameter for found in lookups)
        is_sinusoidal = _is_sinusoidal(path, ids)
        if not is_sinusoidal and not _has_fractions(result, path, lookups):
            return None
        if not is_learned and cast.dtype not in (torch.int32, torch.int64):
            return None
        is_embedding = is_sinusoidal or is_learned or any(_has_features(result, found) for found in lookups)
        return Recast(
            problem=f"an embedding is cast to {cast.dtype}, the dtype of its ids, which drops fractions and gradients",
            doubt=None if is_embedding else "the table holds one number for each id, so integers may be intended",
            diff=excerpt([result], dropped=[cast]),
        )

    def check(self, value: Value) -> Repair | None:
        if KEEPS_FLOAT not in value.node.meta or not lookup.has_kernels(value):
            return None
        return next(filter(None, map(fuse_lora, value.ancestors(32))), None)


def _is_rounding(value: Value) -> bool:
    """Whether a half, a signed half or uniform noise is added, so that truncation rounds."""
    terms = value.operands if pure_op(value.op) == "add" else []
    steps = (step for term in terms if term.op != "number" for step in term.ancestors(2))
    return 0.5 in map(literal, terms) or any(step.op in ("sign", "copysign", "rand", "rand_like") for step in steps)


def _lookup(value: Value) -> _Lookup | None:
    if value.op == "matmul":
        hot = origin(value.operand, lambda step: step.op in ("view", "cast"))
        return _Lookup(value.operands[1], hot.operand) if hot.op == "one_hot" else None
    if value.op == "embedding_bag":
        return _Lookup(*sorted(value.operands[:2], key=lambda operand: operand.is_integer))
    return _Lookup(*value.operands[:2]) if value.op == "gather" else None


def _has_fractions(result: Value, path: list[Value], lookups: list[_Lookup]) -> bool:
    """A table of whole numbers still gives an embedding if it is projected, or if it holds int8 codes to be scaled."""
    is_projected = any(value.op == "matmul" for value in path)
    return any(not _is_whole(result if is_projected or table.dtype == torch.int8 else table) for table, _ in lookups)


def _has_features(result: Value, found: _Lookup) -> bool:
    """Whether the result holds a vector for each id, or for each bag of ids."""
    width = result.shape[-1] if result.shape else 1
    is_pooled = found.table.shape[1:] == (width,) and result.shape != found.ids.shape
    return width > 1 and (len(result.shape) > len(found.ids.shape) or is_pooled)


def _is_sinusoidal(path: list[Value], positions: set[int]) -> bool:
    """A wave of one frequency that is then scaled is a signal or a coordinate, which integers can hold."""
    is_scaled = any(pure_op(value.op) == "mul" for value in path)
    for wave in (value for value in path if pure_op(value.op) in ("sin", "cos")):
        counts = [math.prod(source.shape) for source in wave.ancestors(24) if id(source.example) in positions]
        if counts and (not is_scaled or math.prod(wave.shape) > min(counts)):
            return True
    return False


def _smooth_ancestors(result: Value, across: Across) -> Iterator[Value]:
    """The floats and int8 codes that reach `result` with no rounding, clamping or comparison on the way."""
    pending, seen = [result], {result}
    while pending and len(seen) < 256:
        yield (value := pending.pop())
        if value.op == "mutated":
            sources = [value.writer]
        elif pure_op(value.op) in _SMOOTH or (value.op == "getitem" and value.operand.op == "embedding_bag"):
            sources = [operand for operand in value.operands if operand.is_float or operand.dtype == torch.int8]
        else:
            sources = [source for source in across(value) if source.is_float]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)


def _integer_sources(value: Value) -> set[int]:
    """Identifies the integer tensors that a value comes from, also across the boundary of a subgraph."""
    return {id(source.example) for source in value.ancestors(24) if source.is_integer}


def _is_whole(value: Value, depth: int = 12) -> bool:
    if value.op == "number":
        return float(value.example).is_integer() if isinstance(value.example, float) else True
    op = pure_op(value.op)
    if not value.is_float or op in ("round", "sign", "randint", "randperm", "eye"):
        return True
    if value.input is not None and value.input.data is not None:
        rows = torch.atleast_1d(value.input.data).split(1024)  # An embedding gives itself away in its first rows.
        if any(chunk.float().frac().any() for chunk in rows):
            return False
        is_untrained = value.input.is_parameter and value.example.requires_grad and not value.input.data.any()
        return not is_untrained
    if op == "arange":
        return all(_is_whole(value.read(argument)) for argument in value.node.args)
    is_closed = op in KEEP_WHOLE or op in ("cast", "full")
    return bool(depth) and is_closed and all(_is_whole(operand, depth - 1) for operand in value.operands)
