from collections.abc import Callable
from functools import partial

import torch

from fixed_inductor.patterns import (
    Defect,
    Facts,
    LeftAlone,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    events,
    facts,
    ops,
    paths,
    reach,
)
from fixed_inductor.patterns.rules.embedding_recast.lora import fuse_lora
from fixed_inductor.patterns.rules.embedding_recast.tables import Lookup, is_whole

#: Boxes and points have no more numbers than this.
_COORDINATES = 7
#: Pixels, samples and fixed-point numbers are scaled by this or more; an embedding only by the root of its width.
_FIXED_POINT = 127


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
    repaired lookup plus its LoRA delta becomes one Triton kernel, at the sizes where that is faster. Sinusoidal
    embeddings that are cast to the dtype of their positions are repaired too.

    **Left alone.** `.long()` and literal dtypes; a value that is rounded, clamped or compared first; a table of whole
    numbers; 8-bit and 16-bit indices, such as pixels, into a table that is not a parameter; a result that later code
    in the same graph uses as integers: to index, to compare, as bits, or beside other integers. Single numbers or
    coordinates that are picked from a table that is not a parameter are only reported, as are values scaled by 127 or
    more, and a cast without which later code fails. What a table holds is asked again whenever it is replaced or
    written.
    """

    name = "embedding-recast"
    advice = "drop the cast, or take the dtype from the embedding's weight"
    subscribes = (events.BorrowedCast, events.SkippedCast)

    def judge_event(self, event: events.Event, facts: Facts) -> Verdict:
        if isinstance(event, events.SkippedCast):
            return next(filter(None, map(fuse_lora, paths.upstream(event.value))), None)
        assert isinstance(event, events.BorrowedCast)
        cast, result = event.value, event.value.operand
        path = list(reach([result], partial(_features_behind, event.across)))
        # An owner that lies before a graph break may be any ids of that dtype.
        owners = [event.owner] if event.owner else [x for x in result.ancestors() if x.dtype == cast.dtype]
        ids = {source for owner in owners for source in _integer_sources(owner)}
        lookups = [lookup for lookup in map(Lookup.of, path) if lookup and ids & _integer_sources(lookup.ids)]
        is_sinusoidal, is_learned = _is_sinusoidal(path, ids), any(lookup.is_learned for lookup in lookups)
        if not lookups and not is_sinusoidal:
            return None
        if event.is_used_as_integers:
            return LeftAlone("later code uses the result as integers")
        if _is_rounding(paths.origin(result)):
            return LeftAlone("the value is rounded first")
        if not is_learned and cast.dtype not in (torch.int32, torch.int64):
            return LeftAlone("narrow indices into a table that is not a parameter are pixels, and not ids")
        if not is_sinusoidal and not _has_fractions(result, path, lookups):
            return LeftAlone("the table holds whole numbers")

        problem = f"an embedding is cast to {cast.dtype}, the dtype of its ids, which drops fractions and gradients"
        doubt = None if is_sinusoidal or is_learned else _doubt(result, path, lookups)
        if _is_fixed_point(result):
            doubt = "the values are scaled up first, so fixed-point numbers may be intended"
        repair = Repair("the cast is skipped, and later code sees the floating-point dtype", event.skip)
        return Defect(cast, problem, doubt or repair)


def _features_behind(across: Callable[[Value], list[Value]], value: Value) -> list[Value]:
    """The floats and int8 codes that reach `value` with no rounding, clamping or comparison on the way."""
    keeps = Trait.MOVES | Trait.ADDS | Trait.SCALES | Trait.CONTRACTS | Trait.AVERAGES | Trait.KEEPS_FEATURES
    is_step = value.computes.traits & keeps and Trait.MAKES_WHOLE not in value.computes.traits
    if is_step or value.op is ops.MUTATED or (value.op is ops.GETITEM and value.operand.op is ops.EMBEDDING_BAG):
        return [x for x in value.data if x.is_float or x.dtype == torch.int8 or x.op is ops.SETITEM]
    return [source for source in across(value) if source.is_float]


def _integer_sources(value: Value) -> set[int]:
    """Identifies the integer tensors that a value comes from, also across the boundary of a subgraph."""
    return {id(source.example) for source in paths.upstream(value) if source.is_integer}


def _is_rounding(value: Value) -> bool:
    """Whether a half, a signed half or uniform noise is added, so that truncation rounds."""

    def rescales(step: Value) -> bool:
        return step.has(Trait.SCALES) or step.op is ops.SUB or paths.is_transparent(step)

    terms = value.operands if value.computes is ops.ADD else []
    sources = {source.op for term in terms for source in paths.upstream(term, rescales)}
    return 0.5 in map(facts.literal, terms) or not sources.isdisjoint((ops.SIGN, ops.COPYSIGN, ops.RAND, ops.RAND_LIKE))


def _is_fixed_point(value: Value) -> bool:
    gain, width = abs(facts.product(value).coefficient), value.shape[-1] if value.shape else 1
    return gain >= _FIXED_POINT and gain > 1.01 * width**0.5


def _is_sinusoidal(path: list[Value], positions: set[int]) -> bool:
    """A wave of one frequency that is then scaled is a signal or a coordinate, which integers can hold."""
    is_scaled = any(value.computes is ops.MUL for value in path)
    for wave in (value for value in path if Trait.PERIODIC in value.computes.traits):
        counts = [source.numel for source in wave.ancestors() if id(source.example) in positions]
        if counts and (not is_scaled or wave.numel > min(counts)):
            return True
    return False


def _has_fractions(result: Value, path: list[Value], lookups: list[Lookup]) -> bool:
    """A table of whole numbers still gives an embedding if it is projected, or if it holds int8 codes to be scaled."""
    is_projected = any(value.op is ops.MATMUL for value in path)
    return not all(is_whole(result if is_projected or x.table.dtype == torch.int8 else x.table) for x in lookups)


def _doubt(result: Value, path: list[Value], lookups: list[Lookup]) -> str | None:
    """Why integers may be meant, for a table that is not a parameter."""
    width = result.shape[-1] if result.shape else 1
    is_pooled = any(x.table.shape[1:] == (width,) and result.shape != x.ids.shape for x in lookups)
    if width == 1 or not (is_pooled or any(len(result.shape) > len(x.ids.shape) for x in lookups)):
        return "the table holds one number for each id, so integers may be intended"
    if any(lookup.is_embedding_op for lookup in lookups) or any(value.op is ops.MATMUL for value in path):
        return None
    is_scaled = any(value.computes.traits & Trait.SCALES and value.operand.dtype != torch.int8 for value in path)
    is_narrow = width <= _COORDINATES
    if (is_narrow and is_scaled) or all(lookup.may_hold_coordinates(is_narrow) for lookup in lookups):
        return "the rows may be coordinates, so integers may be intended"
    return None
