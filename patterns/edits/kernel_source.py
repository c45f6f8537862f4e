"""The edits that repairs of a Triton kernel are made of."""

import ast
from collections.abc import Iterable

import torch

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.accesses import Layout, pointed_into
from fixed_inductor.patterns.analysis.constants import literal
from fixed_inductor.patterns.kernels.kernel import Copy, Kernel
from fixed_inductor.patterns.kernels.rewrite import Edit, wrap
from fixed_inductor.patterns.kernels.source import Site
from fixed_inductor.patterns.kernels.value import KernelValue, in_kernel
from fixed_inductor.patterns.kernels.widening import TYPES_CHANGE
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import HALF, CannotRepair, Value, reach

#: Triton promotes the operands of these, so one may be wider than the others.
_PROMOTING = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.WHERE, ops.VIEW, ops.ABS)
_NO_EXPRESSION = "the value has no expression of its own in the kernel"


def rewrite_source(value: Value, template: str, reader: Value | None = None) -> None:
    """Rewrites the expression of a kernel's value, or else only what `reader` is given for it.

    In `template`, `{}` is the old text, and `tl` Triton's language.
    """
    kernel, own = _located(value)
    sites = [own.site] if reader is None else [*kernel.operand_sites(_located(reader)[1], own)]
    for site in sites or [None]:
        if site is None or isinstance(getattr(site.node, "ctx", None), ast.Store):
            raise CannotRepair(_NO_EXPRESSION)
        kernel.record(wrap(site, template))


def add_argument(call: Value, text: str) -> None:
    """Appends a keyword argument, as in "mask=m", to a call in a kernel."""
    kernel, own = _located(call)
    if own.site is None or not isinstance(node := own.site.node, ast.Call) or not (node.args or node.keywords):
        raise CannotRepair(_NO_EXPRESSION)
    last = max([*node.args, *(keyword.value for keyword in node.keywords)], key=lambda x: (x.lineno, x.col_offset))
    kernel.record(Edit(Site(own.site.frame, last), f"{{}}, {text}", is_last=True))


def source_of(value: Value, at: Value) -> str:
    """Text that gives `value` at the place where a kernel computes `at`, to put in a template."""
    kernel, own = _located(value)
    if place := _located(at)[1].site:
        variables = kernel.expressions[place].variables
        if name := next((x for x, held in variables.items() if held is own and _is_shared(x, place, kernel)), None):
            return name
        if own.site and own.site.frame is place.frame and isinstance(node := own.site.node, ast.expr):
            before, parts = kernel.expressions[own.site].variables, list(ast.walk(node))
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            calls = [kernel.expressions.get(Site(place.frame, part)) for part in parts if isinstance(part, ast.Call)]
            rereads = node.lineno != place.node.lineno and any(x and x.value.has(Trait.UNREPEATABLE) for x in calls)
            if not rereads and all(before.get(x) is variables.get(x) and _is_shared(x, place, kernel) for x in names):
                return ast.unparse(node) if isinstance(node, ast.Call | ast.Subscript) else f"({ast.unparse(node)})"
    raise CannotRepair("a value that the repair needs has no name at that line")


def _is_shared(name: str, place: Site, kernel: Kernel) -> bool:
    """Whether a variable is set by one expression under all configurations of an autotuner, which share each edit."""
    held = (x.expressions[place].variables.get(name) for x in kernel.variants if place in x.expressions)
    return len({value and (value.op, value.site) for value in held}) == 1


def keep_in_fp32(exact: Iterable[Value], results: Iterable[Value] = ()) -> None:
    """Edits a kernel so that no value in `exact` or `results` is rounded to half precision.

    The products that they sum, and elementwise work on them, stay in fp32 too. That is rounded once, for a reader that
    depends on the type, such as a dot.
    """
    given = [*exact, *results]
    if any(value.dtype is None and any(x in given and x.dtype in HALF for x in value.operands) for value in given):
        raise CannotRepair(TYPES_CHANGE)
    totals = [value for value in given if value.dtype in HALF and value.has(Trait.REDUCES)]
    terms = reach(totals, lambda x: (y for y in x.data if y.dtype in HALF and y.op in (ops.MUL, ops.VIEW, ops.WHERE)))
    products = [x for x in terms if x.op is ops.MUL]
    narrow = [value for value in (*given, *products) if value.dtype in HALF]
    _widen(reach(narrow, lambda value: filter(_stays_wide, value.users)))


def _stays_wide(user: Value) -> bool:
    """A constant that is added and taken away again is there to round."""

    def shift(step: Value) -> float:
        numbers = (literal(x) or 0 for x in step.operands if step.op in (ops.ADD, ops.SUB))
        return abs(sum(numbers))

    rounds = shift(user) and any(shift(x) == shift(user) for x in user.users)
    return user.dtype in HALF and user.op in _PROMOTING and not rounds


def keep_in_int64(values: Iterable[Value]) -> None:
    """Edits a kernel so that these int32 values are computed in 64 bits. Other arithmetic wraps as it did."""
    _widen(value for value in values if value.dtype == torch.int32)


def pass_copy(pointer: Value, dtype: torch.dtype | None = None) -> None:
    """Makes the graph pass a copy for an argument: a contiguous one, or else one in `dtype` that it writes back."""
    kernel, own = _located(pointer)
    if own.parameter is None or own.memory is None:
        raise CannotRepair("that takes a change to the code which launches the kernel")
    if own.memory.is_shared:
        raise CannotRepair("another argument points into the same memory")
    if kernel.has_other_paths or _escapes(own):
        raise CannotRepair("the kernel may reach that tensor in another way")
    if dtype is not None and not own.memory.is_temporary:
        raise CannotRepair("the tensor is not the graph's own, so it cannot be swapped for a wider one")
    if dtype is not None and not ((layout := Layout.of(own)) and layout.is_dense):
        raise CannotRepair("a copy of the tensor would have other strides")
    if dtype is not None and _names_other_types(kernel, own):
        raise CannotRepair(TYPES_CHANGE)
    kernel.record(Copy(own.parameter, dtype))


def _escapes(pointer: Value) -> bool:
    """Whether an address in the tensor goes anywhere but to a plain load, store or atomic."""

    def is_address(value: Value) -> bool:
        return value.is_pointer and value.op is not ops.BLOCK_POINTER and pointed_into(value) is pointer

    users = (user for x in reach([pointer], lambda x: filter(is_address, x.users)) for user in x.users)
    ends = (user for user in users if not is_address(user) and (user.users or user.op.is_opaque))
    return any(end.op not in (ops.LOAD, ops.STORE, ops.ATOMIC) for end in ends)


def _names_other_types(kernel: Kernel, pointer: KernelValue) -> bool:
    """Whether the kernel reads the pointer's dtype for anything but a cast of what it writes."""
    casts = (x for x in kernel if x.op is ops.CAST and all(map(_is_written_out, x.readers)))
    harmless = {node for cast in casts if cast.dtype_site for node in ast.walk(cast.dtype_site.node)}
    reads = (x for x in kernel if x.op is ops.DTYPE and x.operand.is_pointer and pointed_into(x.operand) is pointer)
    return any(read.site is None or read.site.node not in harmless for read in reads)


def _is_written_out(reader: KernelValue) -> bool:
    return reader.op is ops.CAST and not reader.is_in_source


def _widen(values: Iterable[Value]) -> None:
    for value in in_kernel(values):
        _located(value)[0].record(value)


def _located(value: Value) -> tuple[Kernel, KernelValue]:
    (own,) = in_kernel([value])
    assert isinstance(own.flow, Kernel)
    return own.flow, own
