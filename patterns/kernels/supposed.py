"""Supposes a launch for a kernel that has none: 16-bit data and 32-bit sizes, unless the source says otherwise."""

import ast
import re
from collections.abc import Iterable
from typing import Any

import torch
import triton.language as tl

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.files import SourceFile, read
from fixed_inductor.patterns.kernels.kernel import Kernel
from fixed_inductor.patterns.kernels.source import Constant, Function
from fixed_inductor.patterns.kernels.value import KernelValue, in_kernel
from fixed_inductor.patterns.ops import Trait
from fixed_inductor.patterns.value import Value, reach

_ACCESSES = (ops.LOAD, ops.STORE, ops.ATOMIC)
_CARRIES = (ops.VIEW, ops.LOOP, ops.BRANCH)
#: In the host code that makes a tensor.
_NOT_16_BITS = re.compile(
    r"torch\.(float|float32|float64|double|u?int\d*|long|bool|float8\w+)\b|\.(float|int|long)\(\)"
)


def supposed(function: Function, file: SourceFile) -> Kernel:
    """The file's launches may show that a tensor is not 16 bits wide."""
    untyped = Kernel(function, {}, {}, read)
    values = untyped.values
    accesses = {value: _base(value) for value in values if value.op in _ACCESSES}
    addresses = _sources([value.operand for value in accesses])
    loads = [value for value in accesses if value.op is ops.LOAD]

    types = dict.fromkeys(accesses.values(), tl.float16)
    # An author who converts some loads knows the others to be wide already.
    if converted := {accesses[load] for load in loads if _is_known_to_be_narrow(load)}:
        types |= {accesses[load]: tl.float32 for load in loads if accesses[load] not in converted}
    types |= dict.fromkeys(_wide_in_launches(untyped.launch.frame(function).tree, file) & types.keys(), tl.float32)
    types |= {accesses[load]: tl.int64 for load in loads if load in addresses or _is_counted(load)}

    sizes = [value for value in in_kernel(addresses) if value.parameter and not value.is_constexpr]
    exponents = _sources([value.operand for value in values if value.op in (ops.EXP, ops.EXP2)])
    arguments: dict[Any, Any] = {x.parameter: tl.float32 for x in in_kernel(exponents) if not x.is_constexpr}
    arguments |= {value.parameter: tl.int32 for value in sizes}
    arguments |= {name: tl.pointer_type(element) for name, element in types.items() if name}
    arguments |= {ast.unparse(x.dtype_site.node): Constant(tl.float16) for x in values if x.dtype_site}
    arguments.pop(None, None)
    kernel = Kernel(function, arguments, {}, read, is_supposed=True)
    kernel.launch.frames.update(untyped.launch.frames)  # Each call of a helper is parsed once.
    return kernel


def _sources(values: list[Value]) -> set[Value]:
    return set(reach(values, lambda x: () if x.op is ops.LOAD else x.data))


def _base(access: KernelValue) -> str | None:
    """The argument that an address starts from, which is by custom its first term."""
    steps = reach([access.operand], lambda x: x.operands[:1] if x.op in (ops.ADD, ops.BLOCK_POINTER, *_CARRIES) else ())
    return in_kernel(steps)[-1].parameter


def _is_known_to_be_narrow(load: Value) -> bool:
    readers = (user for step in reach([load], lambda x: _only(x.users, _CARRIES)) for user in step.users)
    return any((x.op is ops.CAST and x.dtype == torch.float32) or x.has(Trait.CONTRACTS) for x in readers)


def _is_counted(load: Value) -> bool:
    """Whether it is added to a variable that starts as an integer, and so must stay one."""
    sums = reach([load], lambda x: _only(x.users, (ops.ADD, ops.SUB, ops.SUM, ops.CUMSUM, *_CARRIES)))
    return any(x.op is ops.LOOP and x.operand.is_integer for x in sums)


def _only(values: Iterable[Value], kinds: tuple[str, ...]) -> list[Value]:
    return [value for value in values if value.op in kinds]


def _wide_in_launches(kernel: ast.FunctionDef, file: SourceFile) -> set[str]:
    """The parameters that are given a variable which the file makes, anywhere, with a wide or an integer dtype."""
    parameters = [parameter.arg for parameter in kernel.args.args]
    given: dict[str | None, ast.expr] = {}
    for node in file.statements:
        match node:
            case ast.Expr(value=ast.Call(func=ast.Subscript(value=ast.Name(id=kernel.name))) as call):
                given |= [*zip(parameters, call.args, strict=False), *((x.arg, x.value) for x in call.keywords)]
    makers = ((name, maker) for name, argument in given.items() for maker in file.origins(argument))
    return {name for name, maker in makers if name and _NOT_16_BITS.search(ast.unparse(maker))}
