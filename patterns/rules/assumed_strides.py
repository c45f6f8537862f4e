from fixed_inductor.patterns import (
    Access,
    Defect,
    Facts,
    LeftAlone,
    Match,
    Op,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    facts,
    ops,
    pass_copy,
    paths,
)


class AssumedStrides(Rule):
    """A Triton kernel walks a tensor as if it were contiguous, and the launch passes one that is not.

    The kernel then reads or writes other elements than it was meant to. Transposes, slices of a fused projection and
    the expanded gradient of a `sum` all arrive that way.

    ```python
    x = tl.load(x_ptr + row * width + lanes)  # Launched with `weight.t()`.
    ```

    **Repair.** The graph passes a contiguous copy, if the kernel only reads the tensor and covers exactly the offsets
    that the copy has. Otherwise the rule reports: a stride that the kernel was given would not fit the copy. It also
    reports where the address is not linear in lanes, programs and turns, and where the memory order may be meant: for
    a square tensor, or beside a tensor of another shape.

    **Left alone.** Steps that each follow one of the tensor's strides; a dense tensor that is swept in memory order,
    with all that is matched to it stored in the same order; addresses that depend on data.
    """

    name = "assumed-strides"
    advice = "pass every stride to the kernel, or call .contiguous() before you read the strides"
    kernel_pattern = Op((ops.LOAD, ops.STORE, ops.ATOMIC))

    def judge_kernel(self, match: Match, facts: Facts) -> Verdict:
        access = Access.of(match.root)
        pointer, layout = access.pointer, access.layout
        if pointer is None or pointer.input is None or layout is None or not access.ignores_strides:
            return None
        everything = Access.all_in(match.root)
        minds_order = access.repeats_a_step or _is_out_of_step(access, everything) or _works_on_rows(access, everything)
        if layout.is_dense and not minds_order:
            return LeftAlone("the tensor is dense, and the order of its elements does not matter")
        own = [each for each in everything if each.pointer is pointer]
        if any(each.value < access.value and each.ignores_strides for each in own):
            return None

        steps = " and ".join(f"{step.places} times by {step.size}" for step in access.steps)
        problem = (
            f"a Triton kernel steps through `{pointer.input.name}` {steps}, "
            f"but the tensor has shape {layout.shape} and strides {layout.strides}"
        )
        # Tensors that are walked in step must stay so.
        together = [access, *(twin for twin in _twins(access, everything) if twin.ignores_strides)]

        def repair() -> None:
            for each in filter(None, (each.pointer for each in together)):
                pass_copy(each)

        doubt = next(filter(None, (_doubt(each, everything) for each in together)), None)
        return Defect(match.root, problem, doubt or Repair("this graph passes a contiguous copy", repair))


def _doubt(access: Access, everything: list[Access]) -> str | None:
    """Why a contiguous copy may be wrong."""
    layout, own = access.layout, [each for each in everything if each.pointer is access.pointer]
    assert layout is not None
    if any(each.value.op is not ops.LOAD for each in own):
        return "the kernel writes to the tensor"
    if not all(each.covers_densely for each in own):
        return "the kernel's addresses may not fit a contiguous copy either"
    if any(each.value.op is not ops.LOAD and not (each.layout and each.layout.is_contiguous) for each in everything):
        return "a result is not contiguous either"
    shapes = {twin.layout and twin.layout.shape for twin in _twins(access, everything)}
    if layout.is_dense and (layout.is_square or shapes != {layout.shape}):
        return "the other tensors may be meant to be in its memory order"
    return None


def _twins(access: Access, everything: list[Access]) -> list[Access]:
    """The accesses that reach the same offsets, and whose data meets its own."""
    later = set(access.value.descendants())
    return [x for x in everything if x.runs == access.runs and not later.isdisjoint(x.value.descendants())]


def _is_out_of_step(access: Access, everything: list[Access]) -> bool:
    """Whether a tensor of the same shape, in another order, is given the same offsets."""
    assert access.layout is not None
    shape, dims = access.layout.shape, access.layout.dims
    layouts = (twin.layout for twin in _twins(access, everything) if twin.steps == access.steps)
    return any(layout and layout.shape == shape and layout.dims != dims for layout in layouts)


def _works_on_rows(access: Access, everything: list[Access]) -> bool:
    """Whether its lanes are as many as a row has, and the kernel cares which elements those are."""
    layout = access.layout
    assert layout is not None
    sides = (x for test in access.mask.ancestors() for x in test.operands if test.op is ops.LT) if access.mask else ()
    if any(facts.sampled_range(side) == (layout.numel, layout.numel) for side in sides):
        return False  # It ends with the tensor and not with a row, whose length the block has by chance.
    rows = [step for step in access.steps if step == (1, layout.shape[-1], True)]
    reduces = any(x.has(Trait.REDUCES | Trait.CONTRACTS) and not _is_part_of_one_total(x) for x in access.value.flow)
    is_elementwise = not reduces and all(other.runs in ([], access.runs) for other in everything)
    return not is_elementwise and any(not layout.has_step(step) for step in rows)


def _is_part_of_one_total(reduction: Value) -> bool:
    """Whether all programs add it to one address, so that it does not matter which of them has which elements."""
    readers = [reader for reader, _ in paths.readers(reduction)]
    addresses = (source for reader in readers for source in reader.operand.ancestors())
    is_added = reduction.op is ops.SUM and all(reader.spelling == "atomic_add" for reader in readers)
    return is_added and all(source.op is ops.INPUT for source in addresses)
