"""What the functions and operators of `triton.language` compute, and the types of their results.

A type is given only where every supported Triton agrees on it, since a repair writes these types into the source.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from fixed_inductor.patterns.kernels.values import HALF, Op, Value


@dataclass(frozen=True)
class Builtin:
    """A function of Triton's, or a method of its tensors."""

    name: str


@dataclass(frozen=True)
class Signature:
    op: Op
    #: The leading parameters, by Triton's names.
    parameters: tuple[str, ...]
    #: How many of those carry data.
    operands: int = 1


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


SIGNATURES = {
    **_each("cast to", Signature(Op.CAST, ("input", "dtype", "fp_downcast_rounding", "bitcast"))),
    "full": Signature(Op.CAST, ("shape", "value", "dtype")),
    "zeros": Signature(Op.CAST, ("shape", "dtype")),
    **_each("broadcast_to expand_dims flip permute ravel reshape trans view", Signature(Op.VIEW, ("input",))),
    **_each("advance max_constancy max_contiguous multiple_of", Signature(Op.VIEW, ("input",))),
    **_each("arange make_block_ptr make_tensor_descriptor", Signature(Op.RANGE, ("base",))),
    "load": Signature(Op.LOAD, ("pointer",)),
    "add": Signature(Op.ADD, ("x", "y"), 2),
    "sub": Signature(Op.SUB, ("x", "y"), 2),
    "mul": Signature(Op.MUL, ("x", "y"), 2),
    **_each("div_rn fast_dividef fdiv", Signature(Op.DIV, ("x", "y"), 2)),
    "where": Signature(Op.WHERE, ("condition", "x", "y"), 3),
    "sum": Signature(Op.SUM, ("input", "axis", "keep_dims", "dtype")),
    "cumsum": Signature(Op.SUM, ("input", "axis", "reverse", "dtype")),
    **_each("reduce associative_scan", Signature(Op.SUM, ("input", "axis", "combine_fn"))),
    **_each("argmax argmin max min", Signature(Op.EXTREMUM, ("input",))),
    **_each("dot dot_scaled", Signature(Op.DOT, ("input", "other"), 2)),
}

#: Elementwise functions whose result is fp32 if an operand is.
MATH = frozenset(
    {"abs", "ceil", "clamp", "cos", "erf", "exp", "exp2", "expm1", "floor", "fma", "log", "log1p", "log2", "maximum"}
    | {"minimum", "pow", "rsqrt", "sigmoid", "sin", "sqrt", "sqrt_rn", "tanh"}
)

OPERATORS: dict[type[ast.AST], tuple[Op, Callable[..., Any]]] = {
    ast.Add: (Op.ADD, operator.add),
    ast.Sub: (Op.SUB, operator.sub),
    ast.Mult: (Op.MUL, operator.mul),
    ast.Div: (Op.DIV, operator.truediv),
    ast.FloorDiv: (Op.OTHER, operator.floordiv),
    ast.Mod: (Op.OTHER, operator.mod),
    ast.BitAnd: (Op.OTHER, operator.and_),
    ast.BitOr: (Op.OTHER, operator.or_),
    ast.USub: (Op.NEG, operator.neg),
    ast.UAdd: (Op.VIEW, operator.pos),
    ast.Not: (Op.COMPARE, operator.not_),
    ast.Eq: (Op.COMPARE, operator.eq),
    ast.NotEq: (Op.COMPARE, operator.ne),
    ast.Lt: (Op.COMPARE, operator.lt),
    ast.LtE: (Op.COMPARE, operator.le),
    ast.Gt: (Op.COMPARE, operator.gt),
    ast.GtE: (Op.COMPARE, operator.ge),
    ast.Is: (Op.COMPARE, operator.is_),
    ast.IsNot: (Op.COMPARE, operator.is_not),
}


def scalar_type(number: object) -> tl.dtype | None:
    """The type that a Python number takes when it is assigned to a variable or passed to a kernel."""
    return {bool: tl.int1, int: tl.int32, float: tl.float32}.get(type(number))


def result_type(op: Op, inputs: Sequence[Value]) -> tl.dtype | None:
    first = inputs[0].dtype if inputs else None
    match op:
        case Op.VIEW | Op.NEG:
            return first
        case Op.RANGE:
            return first if isinstance(first, tl.pointer_type) else tl.int32
        case Op.LOAD:
            return first.element_ty if isinstance(first, tl.pointer_type) else None
        case Op.COMPARE:
            return tl.int1
        case Op.ADD | Op.SUB | Op.MUL:
            return promote(inputs)
        case Op.WHERE:
            return promote(inputs[1:])
        case Op.DIV:
            return tl.float64 if promote(inputs) == tl.float64 else tl.float32
        case Op.SUM:
            return first if first is not None and first.is_floating() else None
        case Op.EXTREMUM:
            return first if first == tl.float32 else None
        case Op.BRANCH:
            return first if all(value.dtype == first for value in inputs) else None
    return None


def promote(operands: Sequence[Value]) -> tl.dtype | None:
    """The type of arithmetic on `operands`. A constant takes the type of a floating-point tensor beside it."""
    types = [operand.dtype for operand in operands if not operand.constant]
    for dtype in types:
        if isinstance(dtype, tl.pointer_type):
            return dtype
    for dtype in (tl.float64, tl.float32):
        if dtype in types:
            return dtype
    if types and types[0] in HALF and all(dtype == types[0] for dtype in types):
        return types[0]
    return None
