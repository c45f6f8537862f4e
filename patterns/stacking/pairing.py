"""Which scale belongs to which part, and whether the codes were rescaled after all."""

import math
from dataclasses import dataclass, replace

import torch

from fixed_inductor.patterns.core.factors import factors, numel
from fixed_inductor.patterns.core.value import FP8, Value, hint
from fixed_inductor.patterns.core.walk import is_transparent, origin, share_data, trail
from fixed_inductor.patterns.stacking.stack import Monomial, SharedScale, Stack, keeps_codes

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


def pair(stack: Stack, shared: SharedScale) -> Pairing | None:
    """None if the parts do have one scale in common, and the program is right."""
    scales = [Monomial.of(source) for source in shared.sources]
    roots = [scale.root for scale in scales]
    codes = [origin(part, keeps_codes) for part in stack.parts]
    if len(set(roots)) < min(2, len(roots)) or any(_is_brought_to_one_scale(q, roots) for q in codes):
        return None
    owners = [_related(q, roots) for q in codes]
    if any(q.op == "cast" and not own for q, own in zip(codes, owners, strict=True)):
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
    return _against_values(stack, shared, replace(pairing, power=power))


def _quantizer_factors(codes: Value) -> list[tuple[Value, int]]:
    """The factors of what was cast to FP8, if the graph made the codes."""
    if codes.op != "cast":
        return []
    return list(factors(origin(codes.operand, lambda step: is_transparent(step) or step.op in ("clamp", "round"))))


def _is_brought_to_one_scale(codes: Value, roots: list[Value]) -> bool:
    """Whether the graph requantized the codes, or quantized them with a scale that depends on all the others."""
    made_of = [factor for factor, _ in _quantizer_factors(codes)]
    history = list(codes.ancestors(32))
    if len(roots) == 1 and any(x.op in ("amax", "amin") and roots[0] in x.operand.ancestors(3) for x in history):
        return True
    return any(factor.dtype in FP8 for factor in made_of) or sum(root in history for root in roots) > 1


def _related(codes: Value, roots: list[Value]) -> list[int]:
    """The scales that the codes were made with, that came out of the same call, or that come from the same tensor."""
    history = set(codes.ancestors(32))
    used = [root in history for root in roots]
    siblings = [codes.op == root.op == "getitem" and codes.operand is root.operand for root in roots]
    relatives = [codes.op != "cast" and share_data(codes, root) for root in roots]
    return [index for index, is_related in enumerate(next(filter(any, (used, siblings)), relatives)) if is_related]


def _dequantizing_power(codes: Value, scale: Monomial) -> int | None:
    powers = [power for factor, power in _quantizer_factors(codes) if scale.root in factor.ancestors(6)]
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
    whole = origin(value, keeps_codes)
    if whole.input is None or numel(whole) <= numel(value) or not numel(value):
        return None if whole.input is None else whole.input.name
    return f"{whole.input.name}[{hint(_last_view(value).example.storage_offset()) // numel(value)}]"


def _shared_length(names: list[str]) -> int:
    columns = enumerate(zip(*names, strict=False))
    return next((index for index, letters in columns if len(set(letters)) > 1), min(map(len, names)))


def _against_values(stack: Stack, shared: SharedScale, pairing: Pairing) -> Pairing | None:
    """A loader that rescales leaves the same graph as the defect. Only the values passed in tell them apart."""
    scales = scale_values(shared)
    if scales and min(scales) < 0:
        return None
    tops = [_largest_code(part, stack.dtype) for part in stack.parts]
    if not scales or None in tops:
        return pairing
    sizes = [(scales[index], top) for index, top in zip(pairing.order, tops, strict=True) if scales[index] and top]
    if sizes and _were_rescaled(sizes, shared.is_largest, stack.dtype):
        return replace(pairing, doubt="the codes' ranges show that they were rescaled to one scale at load time")
    return pairing


def _were_rescaled(sizes: list[tuple[float, float]], is_largest: bool, dtype: torch.dtype) -> bool:
    """Whether each part's largest code has shrunk by about the ratio of its scale to the shared one."""
    shared, full = max(sizes) if is_largest else min(sizes)
    expected = [abs(math.log(scale / shared)) for scale, _ in sizes]
    found = [math.log(full / top) for _, top in sizes]
    pairs = zip(expected, found, strict=True)
    return max(found) > 0 and all(abs(want - got) <= max(want / 2.5, torch.finfo(dtype).eps) for want, got in pairs)


def scale_values(shared: SharedScale) -> list[float]:
    """The scales in the call being compiled, if they are all inputs."""
    numbers = []
    for scale in map(Monomial.of, shared.sources):
        if (data := _data(scale.root)) is None:
            return []
        numbers += (data.cpu().double() ** scale.power * scale.factor).flatten().tolist()
    return numbers


def _largest_code(part: Value, dtype: torch.dtype) -> float | None:
    data = _data(part)
    if data is None or data.element_size() != 1:
        return None
    return (data.view(torch.uint8) & 0x7F).max().view(dtype).float().item() if data.numel() else 0.0


def _data(value: Value) -> torch.Tensor | None:
    """The elements of an input that `value` is a view or a copy of."""
    whole, view = origin(value, keeps_codes), _last_view(value)
    data = None if whole.input is None else whole.input.data
    if data is None or numel(view) == numel(whole):
        return data
    offset = hint(view.example.storage_offset()) - hint(whole.example.storage_offset()) + data.storage_offset()
    return data.as_strided(view.shape, [hint(stride) for stride in view.example.stride()], offset)


def _last_view(value: Value) -> Value:
    steps, storage = trail(value, keeps_codes), value.flow.dialect.storage
    return next(step for step in reversed(steps) if storage(step.node) == storage(steps[0].node))
