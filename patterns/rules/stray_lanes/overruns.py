"""A load or a store whose block passes the end of a row or of the tensor."""

import torch

from fixed_inductor.patterns import (
    Access,
    CannotRepair,
    Defect,
    LeftAlone,
    Repair,
    Trait,
    Value,
    Verdict,
    add_argument,
    ops,
    paths,
    reach,
    source_of,
)
from fixed_inductor.patterns.rules.stray_lanes.padding import padding, sources


def judge_access(value: Value) -> Verdict:
    access = Access.of(value)
    pointer, layout = access.pointer, access.layout
    if pointer is None or pointer.input is None or layout is None or not (strays := count_strays(access)):
        return None
    if access.ignores_strides:
        return LeftAlone("it takes the wrong steps, which is another defect")
    if value.op is ops.LOAD and _stays_in_storage(access):
        if access.steps and access.reached <= layout.numel:
            return LeftAlone("it reads the neighbours of a view, as a stencil does")
        if _fitting_mask(access):
            return LeftAlone("it reads the padding of a view, and discards it")

    verb = "reads" if value.op is ops.LOAD else "writes"
    problem = (
        f"a block {verb} {strays} elements outside `{pointer.input.name}`, "
        f"which has shape {layout.shape} and strides {layout.strides}"
    )
    return Defect(
        value, problem, Repair("this graph launches a copy of the kernel that masks them", lambda: _mask(access))
    )


def count_strays(access: Access) -> int:
    """The most lanes that one block has outside its tensor."""
    if (layout := access.layout) is None or not access.value.shape:
        return 0
    blocks = [(used & layout.holds(offsets), used) for offsets, used in access.blocks()]
    # A block that lies outside as a whole may use the tensor only as a base, to reach more of its storage.
    return max((int(used.sum() - inside.sum()) for inside, used in blocks if inside.any()), default=0)


def _stays_in_storage(access: Access) -> bool:
    assert access.layout is not None
    storage, blocks = access.layout.storage, (offsets[used] for offsets, used in access.blocks())
    return all(torch.all((offsets >= storage.start) & (offsets < storage.stop)) for offsets in blocks)


def _fitting_mask(access: Access) -> Value | None:
    """A mask of the kernel's that would change nothing about the access, but for its stray lanes."""
    masks = [other.mask for other in Access.all_in(access.value) if other.mask is not None]
    masks += [x.operand for x in access.value.descendants() if x.op is ops.WHERE and x.operand.dtype == torch.bool]
    return next((x for x in masks if _hides_the_strays(x, access) and _is_all_that_counts(x, access.value)), None)


def _mask(access: Access) -> None:
    if access.mask is not None or (mask := _fitting_mask(access)) is None:
        raise CannotRepair("the kernel does not say where the data ends")
    if access.value.op is ops.STORE and _stays_in_storage(access) and _may_fill_padding(access.value.operands[1]):
        raise CannotRepair("the kernel may mean to fill the padding around a view")
    add_argument(access.value, f"mask={source_of(mask, access.value)}")


def _may_fill_padding(data: Value) -> bool:
    """Whether the lanes past a bound are selected, or hold zeros."""
    bounds = ((axis, bound) for axis in range(-len(data.shape), 0) for bound in sources(data, axis))
    return paths.origin(data).op is ops.WHERE or any(padding(data, axis, bound.test) == 0 for axis, bound in bounds)


def _hides_the_strays(mask: Value, access: Access) -> bool:
    """Whether the mask hides all that lies outside, and leaves each element of the tensor to some block."""
    layout, lanes = access.layout, [x for x in access.value.operand.ancestors() if x.op is ops.ARANGE]
    assert layout is not None
    if mask.shape != access.value.shape or any(x.op is ops.ARANGE and x not in lanes for x in mask.ancestors()):
        return False
    masked = Access(access.value, mask)
    blocks = list(masked.blocks())
    is_inside = bool(blocks) and all(torch.all(layout.holds(offsets[used])) for offsets, used in blocks)
    return is_inside and masked.reached == layout.numel and masked.is_box


def _is_all_that_counts(mask: Value, value: Value) -> bool:
    """Whether a load is only stored or selected under that mask, so that it does not matter what pads its lanes."""
    if value.op is not ops.LOAD:
        return value.op is ops.STORE or not value.users

    def readers(step: Value) -> list[Value]:
        users = step.users if step is value or step.has(Trait.ELEMENTWISE) else []
        return [x for x in users if not (x.op is ops.WHERE and x.operand is mask and x.data[1] is not step)]

    steps = reach([value], readers)
    ends = [step for step in steps if step is not value and not step.has(Trait.ELEMENTWISE)]
    return all(end.op is ops.STORE and (own := Access.of(end).mask) and own.is_computed_like(mask) for end in ends)
