"""Which scale belongs to which part, and whether the codes were rescaled after all."""

import dataclasses
import math
from dataclasses import dataclass

from fixed_inductor.patterns import (
    FP8,
    Value,
    facts,
    ops,
    paths,
)
from fixed_inductor.patterns.rules.stacked_fp8_scale.sampled import Loaded, last_view, state_of
from fixed_inductor.patterns.rules.stacked_fp8_scale.stack import Monomial, SharedScale, Stack, keeps_codes

_UNCLEAR = "it is not clear which scale belongs to which part"


@dataclass(frozen=True)
class Pairing:
    #: For each part, the position of its scale.
    order: list[int]
    #: Infinite for provenance, the length of the owner's name for names, and 0 if only the order of the lists tells.
    certainty: float = 0
    #: 1 if the codes are to be multiplied by the scales, -1 if divided, and None if the graph did not make them.
    power: int | None = None
    doubt: str | None = None
    #: The parts have one real scale in common, as in a fused checkpoint.
    is_fused: bool = False


def pair(stack: Stack, shared: SharedScale) -> Pairing | None:
    """None if the graph shows that the parts have one scale in common, or another than these."""
    scales = [Monomial.of(source) for source in shared.sources]
    roots = [scale.root for scale in scales]
    codes = [paths.origin(part, keeps_codes) for part in stack.parts]
    if len(set(roots)) < min(2, len(roots)) or any(_is_brought_to_one_scale(q, roots) for q in codes):
        return None
    owners = [_related(q, roots) for q in codes]
    if any(q.op is ops.CAST and not own for q, own in zip(codes, owners, strict=True)):
        return None  # It was quantized with some other scale.

    if len(roots) == 1:
        pairing = _by_index(stack)
    elif any(owners):
        pairing = _by_provenance(owners)
    else:
        pairing = _by_name(stack, roots)
    if pairing.doubt:
        return pairing
    own_scales = [scales[index % len(scales)] for index in pairing.order]
    power = next(filter(None, map(_dequantizing_power, codes, own_scales)), None)
    if (state := state_of(stack, shared, pairing.order)) is Loaded.FUSED:
        return dataclasses.replace(pairing, is_fused=True)
    doubt = "the codes' ranges show that they were rescaled to one scale at load time"
    return dataclasses.replace(pairing, power=power, doubt=doubt if state is Loaded.RESCALED else None)


def _quantizer_factors(codes: Value) -> list[tuple[Value, int]]:
    """The factors of what was cast to FP8, if the graph made the codes."""
    if codes.op is not ops.CAST:
        return []
    scaled = paths.origin(codes.operand, lambda step: paths.is_transparent(step) or step.op in (ops.CLAMP, ops.ROUND))
    return list(facts.product(scaled).powers.items())


def _is_brought_to_one_scale(codes: Value, roots: list[Value]) -> bool:
    """Whether the graph requantized the codes, or quantized them with a scale that depends on all the others."""
    made_of = [factor for factor, _ in _quantizer_factors(codes)]
    history = list(paths.upstream(codes))
    if len(roots) == 1 and any(
        x.op in (ops.AMAX, ops.AMIN) and paths.is_computed_from(x.operand, roots[0]) for x in history
    ):
        return True
    return any(factor.dtype in FP8 for factor in made_of) or sum(root in history for root in roots) > 1


def _related(codes: Value, roots: list[Value]) -> list[int]:
    """The scales that the codes were made with, that came out of the same call, or that come from the same tensor."""
    history = set(paths.upstream(codes))
    used = [root in history for root in roots]
    siblings = [codes.op is root.op is ops.GETITEM and codes.operand is root.operand for root in roots]
    relatives = [codes.op is not ops.CAST and paths.shares_data(codes, root) for root in roots]
    return [index for index, is_related in enumerate(next(filter(any, (used, siblings)), relatives)) if is_related]


def _dequantizing_power(codes: Value, scale: Monomial) -> int | None:
    powers = [power for factor, power in _quantizer_factors(codes) if paths.is_computed_from(factor, scale.root)]
    return -powers[0] * scale.power if len(powers) == 1 else None


def _by_provenance(owners: list[list[int]]) -> Pairing:
    """One part that the graph did not make, such as a cache, gets the scale that is left over."""
    spare = [index for index in range(len(owners)) if not any(index in own for own in owners)]
    order = [index for own in owners for index in own or spare]
    return Pairing(order, math.inf, doubt=None if sorted(order) == list(range(len(owners))) else _UNCLEAR)


def _by_index(stack: Stack) -> Pairing:
    """One tensor holds the scales, so numbered parts must come in their order."""
    numbers = [int(name) for name in _distinctive(stack.parts) if name.isdecimal()]
    return Pairing(list(range(len(stack.parts))), doubt=None if numbers == sorted(numbers) else _UNCLEAR)


def _by_name(stack: Stack, roots: list[Value]) -> Pairing:
    """`q.weight` goes with `q.scale`, and `codes[1]` with `scales[1]`: what is left of the names must agree."""
    parts, scales = _distinctive(stack.parts), _distinctive(roots)
    if parts and sorted(parts) == sorted(scales):
        order = [scales.index(name) for name in parts]
        return Pairing(order, _shared_length([_name(stack.parts[0]) or "", _name(roots[order[0]]) or ""]))
    doubt = "the parts and the scales have different owners" if set(parts) & set(scales) else None
    return Pairing(list(range(len(roots))), doubt=doubt)


def _distinctive(values: list[Value]) -> list[str]:
    """The names of inputs, less the beginning and the end that all share."""
    names = [name.lower() for name in map(_name, values) if name is not None]
    if len(set(names)) < len(values):
        return []
    start = _shared_length(names)
    end = _shared_length([name[start:][::-1] for name in names])
    return [name[start : len(name) - end] for name in names]


def _name(value: Value) -> str | None:
    """A slice of an input is named as an element of a list would be."""
    whole = paths.origin(value, keeps_codes)
    if whole.input is None or whole.numel <= value.numel or not value.numel:
        return None if whole.input is None else whole.input.name
    return f"{whole.input.name}[{last_view(value).offset // value.numel}]"


def _shared_length(names: list[str]) -> int:
    columns = enumerate(zip(*names, strict=False))
    return next((index for index, letters in columns if len(set(letters)) > 1), min(map(len, names)))
