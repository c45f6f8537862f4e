"""What the functions and operators of `triton.language` compute, and the types of their results.

A type is given only where every supported Triton agrees on it, since a repair writes these types into the source.
"""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from fixed_inductor.patterns.kernels.values import HALF, WIDE, Constant, Op, Value


@dataclass(frozen=True)
class Builtin:
    """A function of Triton's, or a method of its tensors."""

    name: str


@dataclass(frozen=True)
class Signature:
    op: Op
    #: The leading parameters, by Triton's names.
    parameters: list[str]
    #: Those among them that carry data.
    operands: list[str]


def _define(names: str, op: Op, parameters: str, operands: str | None = None) -> dict[str, Signature]:
    signature = Signature(op, parameters.split(), (parameters if operands is None else operands).split())
    return dict.fromkeys(names.split(), signature)


SIGNATURES = {
    **_define("cast to", Op.CAST, "input dtype fp_downcast_rounding bitcast", "input"),
    **_define("full", Op.CAST, "shape value dtype", "value"),
    **_define("zeros", Op.CAST, "shape dtype", ""),
    **_define("broadcast_to expand_dims flip permute ravel reshape trans view", Op.VIEW, "input"),
    **_define("advance max_constancy max_contiguous multiple_of", Op.VIEW, "input"),
    **_define("arange", Op.RANGE, "start end"),
    **_define("make_block_ptr make_tensor_descriptor", Op.RANGE, "base"),
    **_define("load", Op.LOAD, "pointer"),
    **_define("add", Op.ADD, "x y"),
    **_define("sub", Op.SUB, "x y"),
    **_define("mul", Op.MUL, "x y"),
    **_define("div_rn fast_dividef fdiv", Op.DIV, "x y"),
    **_define("exp exp2 fast_expf", Op.EXP, "x"),
    **_define("where", Op.WHERE, "condition x y"),
    **_define("sum", Op.SUM, "input axis keep_dims dtype", "input"),
    **_define("cumsum", Op.SUM, "input axis reverse dtype", "input"),
    **_define("reduce associative_scan", Op.SUM, "input axis combine_fn", "input"),
    **_define("max min", Op.EXTREMUM, "input"),
    **_define("dot dot_scaled", Op.DOT, "input other"),
}

MATH = frozenset(
    {"abs", "ceil", "clamp", "cos", "erf", "expm1", "floor", "fma", "log", "log1p", "log2", "maximum"}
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


def rounds_to_nearest(arguments: Mapping[str, Value]) -> bool:
    """False for a cast that reinterprets bits, or for which another rounding was chosen."""
    ordinary = (Constant(None), Constant(False), Constant("rtne"))
    return all(
        arguments[name].constant in ordinary for name in ("bitcast", "fp_downcast_rounding") if name in arguments
    )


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
        case Op.EXP | Op.EXTREMUM:
            return first if first == tl.float32 else None
        case Op.MATH:
            return dtype if (dtype := promote(inputs)) in WIDE else None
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
