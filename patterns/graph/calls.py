"""Reads an FX node as a call of the op table, whether it is a method, a function, an operator or an ATen overload."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.ops import SPELLINGS, Operator, Trait
from fixed_inductor.patterns.signature import Arguments, Operand, flatten
from fixed_inductor.patterns.value import Call

#: Gives the fake value of a node.
Examples = Callable[[Node], Any]

#: Augmented assignments, and the operators that compute the same into a new tensor.
AUGMENTED = {f"i{op}": op for op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")}
AUGMENTED |= {"iand": "and_", "ior": "or_", "ixor": "xor", "ilshift": "lshift", "irshift": "rshift"}
_LOOK_IN_PLACE = ("and_", "or_", "not_", "is_")

_KNOWN_PACKAGES = ("torch", "_operator", "operator", "math", "builtins", "einops")
# A Python function from elsewhere in torch may share an op's name and not its meaning, as `torch.masked.sum` does.
_HOMES_OF_OPS = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal")
_DTENSOR = (ops.TO_LOCAL, ops.REDISTRIBUTE)
_STRUCTURE = {"placeholder": ops.INPUT, "get_attr": ops.INPUT, "output": ops.OUTPUT}


@lru_cache(maxsize=4096)
def spelling_of(target: Any) -> str:
    """The bare name of a torch function, method or ATen op; `namespace::name` for a custom op."""
    if isinstance(target, str):
        name = target
    elif hasattr(target, "overloadpacket") or hasattr(target, "overloads"):
        namespace, _, name = str(getattr(target, "overloadpacket", target)).partition(".")
        if namespace not in ("aten", "prims"):
            return f"{namespace}::{name}"
    else:
        name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None) or "torch"
        is_namesake = hasattr(target, "__code__") and module.startswith("torch.") and module not in _HOMES_OF_OPS
        if module.partition(".")[0] not in _KNOWN_PACKAGES or (
            is_namesake and name in SPELLINGS and name not in _DTENSOR
        ):
            return f"{module}.{name}"
    if name.startswith("__"):
        name = "and_" if name == "__rand__" else name.strip("_")  # Not `torch.rand`.
    name = name.removeprefix("prim_")  # How Dynamo 2.11 names the methods of a DTensor.
    return name.removeprefix("special_").removeprefix("linalg_")


@lru_cache(maxsize=4096)
def pure_spelling(spelling: str) -> str:
    """The out-of-place name for an in-place one."""
    return AUGMENTED.get(spelling) or (spelling if spelling in _LOOK_IN_PLACE else spelling.removesuffix("_"))


def op_of(target: Any) -> Operator:
    """The op that a target usually stands for, whatever its arguments."""
    spelling = spelling_of(target)
    return SPELLINGS[spelling].op if spelling in SPELLINGS else ops.named(spelling)


def describe(node: Node, example: Examples) -> Call:
    if node.op not in ("call_function", "call_method"):
        op = _STRUCTURE.get(node.op) or ops.named(node.op)
        return Call(op, op, _unbound(node))
    if node.target is operator.getitem:
        return _subscript(node, example)
    is_attribute = node.target is getattr
    spelling = str(node.args[1]) if is_attribute else spelling_of(node.target)
    pure = pure_spelling(spelling)
    entry = SPELLINGS.get(_overload(node, pure, example))
    if entry is None:
        return Call(ops.NONZERO if pure == "where" else ops.named(spelling), spelling, _unbound(node))
    arguments = entry.signature.bind(node.args[:1] if is_attribute else node.args, node.kwargs)
    if arguments is None:
        return Call(ops.named(f"opaque {spelling}"), spelling, _unbound(node))
    _set_constant_indices_apart(arguments, example)

    op = _variant(entry.op, arguments.options)
    if pure != spelling or arguments.options.get("inplace"):
        return Call(ops.named(spelling if pure != spelling else f"{pure}_"), spelling, arguments, pure=op)
    return Call(op, spelling, arguments, entry.traits if op is entry.op else None)


def _overload(node: Node, spelling: str, example: Examples) -> str:
    """The key of the node's signature in the table."""
    args, kwargs = node.args, node.kwargs
    second = args[1] if len(args) > 1 else kwargs.get("other", kwargs.get("dtype"))
    if spelling in ("max", "min") and isinstance(second, Node) and isinstance(example(second), torch.Tensor):
        return f"{spelling}imum"
    if spelling == "view" and isinstance(second, torch.dtype):
        return "view.dtype"
    if spelling == "index_put" and (args[3] if len(args) > 3 else kwargs.get("accumulate")) is True:
        return "index_put.accumulate"
    if spelling == "arange" and len(args) == 1 and "end" not in kwargs:
        return "arange.end"
    if (spelling == "where" and len(args) + len(kwargs) < 3) or (spelling == "repeat_interleave" and _counts(node)):
        return ""
    prefix = "Tensor" if node.op == "call_method" else "F" if hasattr(node.target, "__code__") else ""
    return f"{prefix}.{spelling}" if f"{prefix}.{spelling}" in SPELLINGS else spelling


def _counts(node: Node) -> bool:
    """Whether a `repeat_interleave` is given only the counts, and so makes indices."""
    return len(node.args) < 2 and "repeats" not in node.kwargs


def _variant(op: Operator, options: dict[str, Any]) -> Operator:
    """The op that an option turns `op` into."""
    if op is ops.DIV and options.get("rounding_mode") is not None:
        return ops.FLOORDIV
    if op not in (ops.ADD, ops.SUB) or "alpha" not in options:
        return op
    if options["alpha"] not in (1, -1):
        return ops.SCALED_ADD if op is ops.ADD else ops.SCALED_SUB
    return ops.ADD if (options.pop("alpha") == 1) == (op is ops.ADD) else ops.SUB


def _set_constant_indices_apart(arguments: Arguments, example: Examples) -> None:
    """Slices and plain numbers among the indices of a write become the option "index"."""

    if all(operand.is_data for operand in arguments.operands):
        return

    def is_constant(operand: Operand) -> bool:
        is_tensor = isinstance(operand.argument, Node) and isinstance(example(operand.argument), torch.Tensor)
        return not operand.is_data and not is_tensor

    if constants := [operand.argument for operand in arguments.operands if is_constant(operand)]:
        arguments.operands = [operand for operand in arguments.operands if not is_constant(operand)]
        arguments.options["index"] = constants


def _unbound(node: Node) -> Arguments:
    """Every node among the arguments is an operand. The rest are options, by the schema's names if there is one."""
    arguments, names = Arguments(), _parameter_names(node.target)
    given: list[tuple[int | str, Any]] = [*enumerate(node.args), *node.kwargs.items()]
    for key, argument in given:
        if nodes := [Operand(*part) for part in flatten(argument, (key,)) if isinstance(part[0], Node)]:
            arguments.operands += nodes
        else:
            name = key if isinstance(key, str) else names[key] if key < len(names) else f"arg{key}"
            arguments.options[name], arguments.keys[name] = argument, key
    return arguments


def _parameter_names(target: Any) -> list[str]:
    if hasattr(target, "overloads") and len(overloads := target.overloads()) == 1:
        target = getattr(target, overloads[0])
    return [parameter.name for parameter in target._schema.arguments] if hasattr(target, "_schema") else []


def _subscript(node: Node, example: Examples) -> Call:
    source, index = node.args
    if not isinstance(source, Node):
        return Call(ops.GETITEM, "getitem", _unbound(node))
    arguments = Arguments([Operand(source, (0,))], {"index": index}, {"index": 1})
    if isinstance(example(source), torch.Tensor):
        parts = list(flatten(index, (1,)))
        tensors = [Operand(*x, False) for x in parts if isinstance(x[0], Node) and torch.is_tensor(example(x[0]))]
        if tensors:
            arguments.operands += tensors
            if len(parts) == len(tensors) == (len(index) if isinstance(index, tuple) else 1):
                arguments.options.clear()
            return Call(ops.GATHER, "index", arguments)
        only_adds_dimensions = all(part in (Ellipsis, slice(None)) for part, _ in parts)
        return Call(ops.VIEW, "slice", arguments, ops.VIEW.traits | Trait.KEEPS_ORDER if only_adds_dimensions else None)
    whole = describe(source, example).op
    if whole in ops.ELEMENTS and isinstance(index, int):
        op = ops.ELEMENTS[whole][index]
        return Call(op, "getitem", arguments, op.traits | Trait.KEEPS_ORDER if op is ops.VIEW else None)
    return Call(ops.VIEW if whole is ops.VIEW else ops.GETITEM, "getitem", arguments)
