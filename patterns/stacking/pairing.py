"""Which scale belongs to which part, and whether the codes were rescaled after all."""

import math
from dataclasses import dataclass

import torch

from fixed_inductor.patterns.core.numbers import rounded
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_transparent, origin, share_data
from fixed_inductor.patterns.stacking.stack import Monomial, SharedScale, Stack, keeps_bits


@dataclass(frozen=True)
class Pairing:
    #: For each part, the position of its scale.
    order: list[int]
    evidence: str
    #: Whether codes are divided by their scales, if the graph shows how they were made.
    divides: bool | None = None
    doubt: str | None = None


def pair(stack: Stack, shared: SharedScale) -> Pairing | None:
    """None if the parts do have one scale in common, and the program is right."""
    roots = [Monomial.of(source).root for source in shared.sources]
    made_with = [_quantizer_step(part) for part in stack.parts]
    for part in stack.parts:
        history = set(part.ancestors(32))
        if shared.form.root in history or len(history & set(roots)) > 1:
            return None
    if len(set(roots)) < min(2, len(roots)) or (all(made_with) and len({m.root for m in made_with if m}) == 1):
        return None

    positions = list(range(len(stack.parts)))
    if len(roots) == 1:
        pairing = Pairing(positions, "position")
    else:
        pairing = _by_quantizer(shared, made_with) or _by_origin(stack, roots) or _by_name(stack, shared)
    return _against_values(stack, shared, pairing)


def _quantizer_step(part: Value) -> Monomial | None:
    """The size of one step of the codes, if the graph scales and casts them."""
    cast = origin(part, keeps_bits)
    scaled = origin(cast, lambda step: is_transparent(step) or step.op == "clamp")
    if cast.op != "cast" or scaled.op not in ("mul", "div"):
        return None
    scale = scaled.operands[1] if scaled.op == "div" else min(scaled.operands, key=lambda x: sum(origin(x).shape))
    step = Monomial.of(scale)
    return Monomial(step.root, power=step.power if scaled.op == "div" else -step.power)


def _by_quantizer(shared: SharedScale, made_with: list[Monomial | None]) -> Pairing | None:
    scales = [Monomial.of(source) for source in shared.sources]
    order = _one_to_one([[step is not None and step.root is s.root for s in scales] for step in made_with])
    if order is None or made_with[0] is None:
        return None
    return Pairing(order, "provenance", divides=made_with[0].power != scales[order[0]].power * shared.form.power)


def _by_origin(stack: Stack, roots: list[Value]) -> Pairing | None:
    """Two results of one call, or two values computed from one tensor."""
    codes = [origin(part, keeps_bits) for part in stack.parts]
    siblings = [[x.op == y.op == "getitem" and x.operand is y.operand for y in roots] for x in codes]
    relatives = [[share_data(x, y) for y in roots] for x in codes]
    if order := _one_to_one(siblings) or _one_to_one(relatives):
        return Pairing(order, "provenance")
    is_conflict = any(any(row) for row in relatives) and not all(
        row[i] or not any(row) for i, row in enumerate(relatives)
    )
    if is_conflict or any(sum(row) > 1 for row in relatives):
        return Pairing([], "none", doubt="it is not clear which scale belongs to which part")
    return None


def _by_name(stack: Stack, shared: SharedScale) -> Pairing:
    """`q.weight` goes with `q.scale`, and `codes[1]` with `scales[1]`: what is left of the names must agree."""
    codes = _distinctive([origin(part, lambda step: keeps_bits(step) or step.op == "cast") for part in stack.parts])
    scales = _distinctive([Monomial.of(source).root for source in shared.sources])
    if order := _one_to_one([[a == b for b in scales] for a in codes]):
        return Pairing(order, "names")
    doubt = "the parts and the scales have different owners" if set(codes) & set(scales) else None
    return Pairing(list(range(len(stack.parts))), "position", doubt=doubt)


def _distinctive(values: list[Value]) -> list[str]:
    """The names of inputs, less the beginning and the end that all share."""
    names = [value.input.name for value in values if value.input is not None]
    if len(set(names)) < len(values):
        return []
    start = _shared_length(names)
    end = _shared_length([name[start:][::-1] for name in names])
    return [name[start : len(name) - end].lower() for name in names]


def _shared_length(names: list[str]) -> int:
    columns = enumerate(zip(*names, strict=False))
    return next((index for index, letters in columns if len(set(letters)) > 1), min(map(len, names)))


def _one_to_one(table: list[list[bool]]) -> list[int] | None:
    order = [row.index(True) for row in table if sum(row) == 1]
    return order if table and len(set(order)) == len(table) else None


def _against_values(stack: Stack, shared: SharedScale, pairing: Pairing) -> Pairing | None:
    """A loader that rescales leaves the same graph as the defect. Only the values passed in tell them apart."""
    scales = [_data(source) for source in shared.sources]
    if pairing.doubt or any(data is None for data in scales):
        return pairing
    numbers = [number for data in scales if data is not None for number in data.flatten().tolist()]
    if min(numbers) < 0:
        return None
    tops = [_largest_code(part, stack.dtype) for part in stack.parts]
    if None in tops or not min(numbers):
        return pairing
    for power in (1, -1):
        steps = [numbers[index] ** power for index in pairing.order]
        if _were_rescaled([top or 0.0 for top in tops], steps, stack.dtype):
            doubt = "the codes' ranges show that they were rescaled to the largest scale at load time"
            return Pairing(pairing.order, pairing.evidence, doubt=doubt)
    return pairing


def _were_rescaled(tops: list[float], steps: list[float], dtype: torch.dtype) -> bool:
    """Whether each part's largest code has shrunk by the ratio of its scale to the largest."""
    full = tops[steps.index(max(steps))]
    expected = [rounded(full * step / max(steps), dtype) for step in steps]
    tolerance = torch.finfo(dtype).eps
    return min(tops) < full and all(
        abs(top - want) <= tolerance * want for top, want in zip(tops, expected, strict=True)
    )


def _data(value: Value) -> torch.Tensor | None:
    source = origin(value, lambda step: keeps_bits(step) or is_transparent(step))
    is_whole = source.input is not None and math.prod(source.shape) == math.prod(value.shape)
    return source.input.data if source.input is not None and is_whole else None


def _largest_code(part: Value, dtype: torch.dtype) -> float | None:
    data = _data(part)
    if data is None or data.element_size() != 1 or not data.numel():
        return None
    return (data.view(torch.uint8) & 0x7F).max().view(dtype).float().item()
