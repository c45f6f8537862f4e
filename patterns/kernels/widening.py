"""Spells out, as edits of the source, that some values are computed in fp32 or int64 and all others as they were."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.rewrite import Edit, in_scope, wrap
from fixed_inductor.patterns.kernels.source import Site
from fixed_inductor.patterns.kernels.value import KernelValue, in_kernel
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import HALF, CannotRepair, Value, reach

if TYPE_CHECKING:
    from fixed_inductor.patterns.kernels.kernel import Kernel

#: The type that each narrow one is widened to.
WIDER: dict[torch.dtype | None, torch.dtype] = {**dict.fromkeys(HALF, torch.float32), torch.int32: torch.int64}
TYPES_CHANGE = "the types that later code sees could not be kept as they are"

_WIDE = (torch.float32, torch.float64, torch.int64)
_MERGES = (ops.BRANCH, ops.LOOP)


class Widening:
    """A variable has one type on all paths. So whatever shares one with a wide value is converted once it is computed.

    Any reader that a wider operand would change gets that operand narrowed again.
    """

    def __init__(self, values: Sequence[KernelValue], variants: Sequence[Kernel]) -> None:
        self._twins: dict[tuple[Site, str], list[KernelValue]] = defaultdict(list)
        for value in (value for variant in variants for value in variant) if values else ():
            if value.site:
                self._twins[value.site, value.op].append(value)
        self._variants = {id(variant): variant for variant in variants}
        self.computed = set(reach(values, self._same_expression))
        self._wide = dict.fromkeys(in_kernel(reach(values, self._same_variable)))

    def edits(self) -> list[Edit]:
        if any(value.dtype not in WIDER for value in self._wide):
            raise CannotRepair(TYPES_CHANGE)
        return [edit for step in (self._widen, self._narrow_again) for value in self._wide for edit in step(value)]

    def _same_expression(self, value: Value) -> list[KernelValue]:
        """The value under the other configurations of an autotuner."""
        (own,) = in_kernel([value])
        return self._twins[own.site, own.op] if own.site else []

    def _same_variable(self, value: Value) -> list[Value]:
        # An unrolled loop may give a variable another type, which matters only if the next turn reads it.
        merges = [user for user in value.users if user.op in _MERGES and (user.dtype or user.users)]
        return [*self._same_expression(value), *merges, *(value.operands if value.op in _MERGES else ())]

    def _widen(self, value: KernelValue) -> Iterator[Edit]:
        wide = WIDER[value.dtype]
        operands = [x for x in in_kernel(value.data) if not x.constant and not x.is_constexpr]
        if value.op in _MERGES:
            return
        if value in self.computed and value.dtype_site:
            yield Edit(value.dtype_site, in_scope(_name(wide), value.dtype_site))
        elif value not in self.computed or value.op is ops.LOAD or not operands:
            if value.site is None or value.op is ops.LOOP_INDEX:
                raise CannotRepair(TYPES_CHANGE)
            yield _conversion(value.site, value, _name(wide))
        elif not any(operand in self._wide for operand in operands):
            choices = [(site, x) for x in operands for site in self._sites(value, x) if _is_read(site)]
            if not choices or value.op is ops.CAST:
                raise CannotRepair(TYPES_CHANGE)
            # Triton promotes the other operands. The smallest block is the cheapest to convert.
            yield _conversion(*min(choices, key=lambda x: (len(x[1].shape), _may_be_a_number(x[1]))), _name(wide))

    def _narrow_again(self, value: KernelValue) -> Iterator[Edit]:
        for reader in value.readers:
            if reader not in self.computed and _minds_the_type(reader):
                sites = self._sites(reader, value)
                if not sites or not all(map(_is_read, sites)):
                    raise CannotRepair(TYPES_CHANGE)
                yield from (_conversion(site, value, self._narrow_name(value, site)) for site in sites)
        for site in (reader.site for reader in value.type_readers if reader.site):
            yield Edit(site, in_scope(self._narrow_name(value, site), site), is_neutral=True)

    def _sites(self, reader: KernelValue, operand: KernelValue) -> list[Site]:
        return self._variants[id(reader.flow)].operand_sites(reader, operand)

    def _narrow_name(self, value: KernelValue, site: Site) -> str:
        """A type that is only supposed is named by the pointer that it comes from."""
        if not (value.is_float and value.flow.is_supposed):
            return _name(value.dtype)
        sources = in_kernel(reach([value], lambda x: () if x.op is ops.CAST else x.data))
        if not (origins := [x for x in sources if x.dtype in HALF and (x.dtype_site or x.op is ops.LOAD)]):
            raise CannotRepair(TYPES_CHANGE)
        if (named := origins[0].dtype_site) and ast.unparse(named.node).endswith("float16"):
            return ast.unparse(named.node)
        pointers = [x for x in in_kernel(origins[0].ancestors()) if x.is_pointer and x.parameter]
        if named or site.frame.caller or not pointers:
            raise CannotRepair(TYPES_CHANGE)
        return f"{pointers[0].parameter}.dtype.element_ty"


def _minds_the_type(reader: KernelValue) -> bool:
    if reader.op is ops.CAST:  # A store converts its value, but not through a block pointer.
        return not reader.site and any(x.op is ops.BLOCK_POINTER for x in reader.readers[0].operand.ancestors())
    if reader.op in (ops.TUPLE, *_MERGES):
        return reader.op is ops.TUPLE and bool(reader.readers)
    if reader.has(Trait.COMPARES):  # A mask must see the offset that it stands for. A tie of floats must stay one.
        return any(operand.is_float for operand in reader.operands)
    is_arithmetic = reader.has(Trait.ELEMENTWISE) and not reader.has(Trait.MODULAR)
    return not (is_arithmetic and (reader.dtype in _WIDE or reader.is_pointer))


def _is_read(site: Site) -> bool:
    """False for the target of an augmented assignment."""
    return not isinstance(getattr(site.node, "ctx", None), ast.Store)


def _may_be_a_number(value: KernelValue) -> bool:
    """Triton makes a constexpr of an argument that is 1, and of the index of an unrolled loop. Neither has `.to`."""
    sources = reach([value], lambda x: x.operands if x.has(Trait.ELEMENTWISE | Trait.KEEPS_PLACE) else ())
    return not any(x.op in (ops.PROGRAM_ID, ops.ARANGE, ops.LOAD) or x.shape or x.has(Trait.REDUCES) for x in sources)


def _conversion(site: Site, value: KernelValue, dtype: str) -> Edit:
    return wrap(site, f"tl.cast({{}}, {dtype})" if _may_be_a_number(value) else f"{{}}.to({dtype})")


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).replace("torch.", "tl.")
