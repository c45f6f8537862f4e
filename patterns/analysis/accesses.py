"""Which tensor does a kernel's load, store or atomic reach, and how does it walk through it?"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.probes import Counter, Moment, count, evaluate
from fixed_inductor.patterns.analysis.ranges import increment
from fixed_inductor.patterns.analysis.stored import stored
from fixed_inductor.patterns.kernels.value import in_kernel
from fixed_inductor.patterns.value import Value, hint, reach

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Step(NamedTuple):
    """The address moves by `size` elements, and takes `places` places."""

    size: int
    places: int
    #: Whether the lanes of one block take this step, and not only programs or turns of a loop.
    is_lanes: bool


@dataclass(frozen=True)
class Layout:
    """The sizes and strides of a tensor in the launch being compiled."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: The offset of the last element, which is symbolic if the sizes are.
    last: Any
    #: The offsets that its storage has. A view may have more of it on either side.
    storage: range

    @staticmethod
    def of(pointer: Value) -> Layout | None:
        """For an argument of a kernel, if its tensor is known and not empty."""
        (own,) = in_kernel([pointer])
        if own.memory is None:
            return None
        tensor = own.memory.tensor
        shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
        if None in shape + strides or 0 in shape:
            return None
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        start, length = hint(tensor.storage_offset()) or 0, hint(tensor.untyped_storage().nbytes()) or 0
        return Layout(shape, strides, last, range(-start, length // tensor.element_size() - start))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> list[tuple[int, int]]:
        """The stride and size of each dimension that has several elements, innermost first."""
        return [(stride, size) for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True) if size > 1]

    @property
    def is_contiguous(self) -> bool:
        return _merged(self.dims) in ([], [(1, self.numel)])

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in some order of its dimensions."""
        return _merged(sorted(self.dims)) in ([], [(1, self.numel)])

    @property
    def is_square(self) -> bool:
        """Whether it has the same shape with its dimensions in memory order."""
        return [size for _, size in sorted(self.dims)] == [size for _, size in self.dims]

    def has_step(self, step: Step) -> bool:
        """Whether that walks along a dimension, or along several that act as one."""
        dims = _merged(self.dims if self.is_dense else sorted(self.dims))
        return any(s and step.size % s == 0 and step.size // s * (step.places - 1) < size for s, size in dims)

    def holds(self, offsets: Tensor) -> Tensor:
        """Which offsets are those of elements. Where the dimensions overlap, all up to the last one count."""
        dims = sorted(dim for dim in self.dims if dim[0])
        inside = (offsets >= 0) & (offsets <= hint(self.last))
        if any(outer < stride * size for (stride, size), (outer, _) in pairwise(dims)):
            return inside
        for stride, size in reversed(dims):
            inside, offsets = inside & (offsets // stride < size), offsets % stride
        return inside & (offsets == 0)


def _merged(dims: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for stride, size in dims:
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0], merged[-1][1] * size
        else:
            merged.append((stride, size))
    return merged


@stored
def pointed_into(address: Value) -> Value | None:
    """The argument that an address is an offset from, if it is the same on all paths."""
    sources = reach([address], lambda x: () if x.op in (ops.LOAD, ops.CAST) else filter(_may_point, x.data))
    ends = [source for source in sources if source.op in (ops.INPUT, ops.LOAD, ops.CAST) and source.is_pointer]
    return ends[0] if len(ends) == 1 and ends[0].op is ops.INPUT else None


def _may_point(value: Value) -> bool:
    return value.is_pointer or value.op in (ops.BLOCK_POINTER, ops.BRANCH, ops.LOOP)


@stored
def _degree(value: Value) -> int:
    """0 if an integer or an address is the same everywhere, and 1 if it is linear in lanes, programs and turns."""
    op = value.op
    if op in (ops.ARANGE, ops.PROGRAM_ID):
        return 1
    if op is ops.LOOP:
        step = increment(value)
        is_even = step is not None and value not in step[0].ancestors() and not _degree(step[0])
        return max(_degree(value.operand), _degree(value.loops[-1])) if is_even else 2
    if op in (ops.LOAD, ops.BRANCH) or op.is_opaque:
        return 2
    degrees = [_degree(operand) for operand in value.operands]
    if op is ops.LOOP_INDEX:
        return 2 if any(degrees[1:]) else max(degrees[0], 1)
    if op is ops.MUL:
        return sum(degrees)
    is_linear = op in (ops.ADD, ops.SUB, ops.NEG, ops.CAST) or (op is ops.VIEW and _keeps_lines(value))
    return max(degrees) if is_linear else 2 * any(degrees)


def _keeps_lines(view: Value) -> bool:
    return set(view.operand.shape) - {1} <= set(view.shape)


@dataclass(frozen=True)
class Access:
    """A load, a store or an atomic, under its own mask or under one that it might be given."""

    value: Value
    mask: Value | None

    pointed_into = staticmethod(pointed_into)

    @staticmethod
    def all_in(value: Value) -> list[Access]:
        """Those of the kernel that `value` is in."""
        return [_access(each) for each in value.flow if each.op in (ops.LOAD, ops.STORE, ops.ATOMIC)]

    @staticmethod
    def of(value: Value) -> Access:
        return _access(value)

    @property
    def pointer(self) -> Value | None:
        """The argument that it reaches."""
        return pointed_into(self.value.operand)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.pointer is None else Layout.of(self.pointer)

    @property
    def is_shifted(self) -> bool:
        """Whether the graph may add something to what the kernel writes to that tensor."""
        return any(own.memory and own.memory.is_shifted for own in in_kernel(filter(None, [self.pointer])))

    @property
    def is_even(self) -> bool:
        """Whether `steps`, which looks at a few places, is certain to hold at all of them. A repair needs that."""
        ends = (self.block(Moment.of(self.value).moved(counter, -1)) for counter in self._counters)
        return _degree(self.value.operand) <= 1 and all(end is not None and end[1].flatten()[0] for end in ends)

    @property
    def is_box(self) -> bool:
        """Whether its mask only cuts indices of the address off at fixed limits, and so has no holes."""
        terms = list(self.value.operand.ancestors())

        def is_limit(test: Value) -> bool:
            if test.op not in (ops.LT, ops.LE, ops.GT, ops.GE):
                return False
            limit, index = sorted(test.operands, key=_degree)
            return not _degree(limit) and any(map(index.is_computed_like, terms))

        joins = (ops.AND, ops.VIEW)
        parts = reach([self.mask] if self.mask else [], lambda x: x.operands if x.op in joins else ())
        return self.is_even and all(part.op in joins or is_limit(part) for part in parts)

    def blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The offsets, and which of them are used, at the start and at the far ends of the launch."""
        first = Moment.of(self.value)
        ends = [first.moved(counter, -1) for counter in self._counters]
        for moment in dict.fromkeys([first, *ends, Moment.of(self.value, -1, -1)]):
            if (block := self.block(moment)) is not None:
                yield block

    def block(self, moment: Moment) -> tuple[Tensor, Tensor] | None:
        """The offsets, and which of them are used. None if either depends on data."""
        tests = [*self.value.conditions, *([(self.mask, True)] if self.mask else ())]
        offsets, used = evaluate(self.value.operand, moment), torch.tensor(True, device="cpu")
        if offsets is None or not all(count(loop, moment) for loop in self.value.loops):
            return None
        for test, outcome in tests:
            if (result := evaluate(test, moment)) is None:
                return None
            used = used & ((result != 0) == outcome)
        offsets, used = torch.broadcast_tensors(offsets, used)
        return offsets, used

    @cached_property
    def steps(self) -> list[Step]:
        """The even steps that the address takes. Blocks that follow each other count as one run of lanes."""
        first = Moment.of(self.value)
        if (block := self.block(first)) is None or not block[1].flatten()[0]:
            return []
        lanes = {dim: step for dim in range(block[0].dim()) if (step := _along(*block, dim))}
        others = []
        for counter, value in self._counters.items():
            places = count(value, first) or 0
            second, last = (self.block(first.moved(counter, place)) if places > 1 else None for place in (1, -1))
            if second is None or last is None or not last[1].flatten()[0]:
                continue
            size = int((second[0] - block[0]).flatten()[0])
            if not size or not all(self._has_moved(counter, place, size * place) for place in _spread(places)):
                continue
            tiled = [d for d, x in lanes.items() if x.size * x.places == size and x.places == block[0].shape[d]]
            if tiled and self.layout and lanes[tiled[0]].places != math.prod(self.layout.shape[-1:]):
                step, rest = lanes[tiled[0]], int(_line(last[1], tiled[0]).sum())
                lanes[tiled[0]] = step._replace(places=step.places * (places - 1) + rest)
            else:
                others.append(Step(abs(size), places, False))
        return [*lanes.values(), *others]

    def _has_moved(self, counter: Counter, place: int, distance: int) -> bool:
        """Whether all lanes are that far from their start when the counter is at that place."""
        first = Moment.of(self.value)
        start, end = (evaluate(self.value.operand, moment) for moment in (first, first.moved(counter, place)))
        return start is not None and end is not None and bool((end - start == distance).all())

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The size and places of each step, smallest first. Steps that continue each other count as one."""
        return _merged(sorted(step[:2] for step in self.steps))

    @property
    def reached(self) -> int:
        """How many places its even steps take together."""
        return math.prod(step.places for step in self.steps)

    @property
    def visits(self) -> int | None:
        """How many elements it touches in the whole launch, counting repeats. None if that is not known."""
        start, growth = Moment.of(self.value), 1.0
        if not (first := self._lanes(start)):
            return first
        for counter, value in self._counters.items():
            if not (places := count(value, start)):
                return places
            # The block in the middle stands for all but the first and the last.
            middle, last = (self._lanes(start.moved(counter, place)) or 0 for place in (places // 2, -1))
            growth *= (first + middle * (places - 2) + last) / first
        return round(first * growth)

    def _lanes(self, moment: Moment) -> int | None:
        """How many lanes are used. A mask that depends on data counts as hiding none."""
        mask = None if self.mask is None else evaluate(self.mask, moment)
        if self.value.conditions or min(self.value.shape, default=0) < 0:
            return None
        return self.value.numel if mask is None else int((mask != 0).expand(self.value.shape).sum())

    @property
    def repeats_a_step(self) -> bool:
        """Whether it is sized for all of a dense tensor, yet walks one dimension twice and another never."""
        layout, distinct = self.layout, {step[:2] for step in self.steps}
        return bool(layout and layout.is_dense and len(distinct) < len(self.steps) and self.reached == layout.numel)

    @property
    def ignores_strides(self) -> bool:
        """Whether it takes steps that its tensor has no room for, though a contiguous one might."""
        layout = self.layout
        if layout is None or layout.is_contiguous:
            return False
        if self.repeats_a_step:
            return True
        strays = [step for step in self.steps if not layout.has_step(step)]
        if [step[::2] for step in strays] == [(layout.dims[0][0], True)] and strays[0].places != layout.numel:
            return False  # The lanes start along a row, and only go too far.
        return any(step.size * (step.places - 1) < layout.numel for step in strays)

    @property
    def covers_densely(self) -> bool:
        """Whether it reaches each offset below the tensor's number of elements once, and no other."""
        start = self.block(Moment.of(self.value))
        is_one_run = self.layout is not None and self.runs == [(1, self.layout.numel)] and self.is_even
        return bool(is_one_run and start and start[0].flatten()[0] == 0)

    @property
    def _counters(self) -> dict[Counter, Value]:
        """Loops come first, innermost first, since they tile a row before programs do."""
        ids = {x.option("axis"): x for x in self.value.flow if x.op is ops.PROGRAM_ID}
        return {**{loop: loop for loop in reversed(self.value.loops)}, **ids}


@stored
def _access(value: Value) -> Access:
    return Access(value, next(iter(value.selectors[1:]), None))


def _spread(places: int) -> set[int]:
    """The last place, and others with no common period. A walk by strides may agree with an even one at both ends."""
    return {places - 1, *(int(turn * _GOLDEN_RATIO % 1 * places) for turn in range(1, 13))}


def _line(block: Tensor, dim: int) -> Tensor:
    return block[tuple(slice(None) if each == dim else 0 for each in range(block.dim()))]


def _along(offsets: Tensor, used: Tensor, dim: int) -> Step | None:
    line = _line(offsets, dim)[_line(used, dim)]
    sizes = line.diff().unique()
    return Step(int(sizes[0]), len(line), True) if len(sizes) == 1 and sizes[0] > 0 else None
