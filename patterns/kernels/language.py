"""What the operators of `triton.language` compute, and the types and shapes of results.

A type is given only where every supported Triton agrees on it, since a repair writes these types into the source.
"""

import ast
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.value import UNKNOWN_SHAPE, KernelValue
from fixed_inductor.patterns.ops import Operator, Trait

_HALF, _WIDE = (tl.float16, tl.bfloat16), (tl.float32, tl.float64)
#: Triton types these by the promotion of their operands, and any other function by rules of its own.
_PROMOTING = (ops.ADD, ops.SUB, ops.MUL, ops.AND, ops.OR, ops.XOR, ops.LSHIFT, ops.RSHIFT, ops.WHERE)


@dataclass(frozen=True)
class Builtin:
    """A function of Triton's, or a method of its tensors."""

    name: str


#: Each operator's op, and what it gives on constants.
OPERATORS: dict[type[ast.AST], tuple[Operator, Callable[..., Any]]] = {
    ast.Add: (ops.ADD, operator.add),
    ast.Sub: (ops.SUB, operator.sub),
    ast.Mult: (ops.MUL, operator.mul),
    ast.Div: (ops.DIV, operator.truediv),
    ast.FloorDiv: (ops.FLOORDIV, operator.floordiv),
    ast.Mod: (ops.REMAINDER, operator.mod),
    ast.Pow: (ops.POW, operator.pow),
    ast.BitAnd: (ops.AND, operator.and_),
    ast.BitOr: (ops.OR, operator.or_),
    ast.BitXor: (ops.XOR, operator.xor),
    ast.LShift: (ops.LSHIFT, operator.lshift),
    ast.RShift: (ops.RSHIFT, operator.rshift),
    ast.USub: (ops.NEG, operator.neg),
    ast.UAdd: (ops.VIEW, operator.pos),
    ast.Invert: (ops.INVERT, operator.invert),
    ast.Not: (ops.INVERT, operator.not_),
    ast.Eq: (ops.EQ, operator.eq),
    ast.NotEq: (ops.NE, operator.ne),
    ast.Lt: (ops.LT, operator.lt),
    ast.LtE: (ops.LE, operator.le),
    ast.Gt: (ops.GT, operator.gt),
    ast.GtE: (ops.GE, operator.ge),
    ast.Is: (ops.EQ, operator.is_),
    ast.IsNot: (ops.NE, operator.is_not),
}
_FOLDED = {op for op, _ in OPERATORS.values()} - {ops.VIEW}


def scalar_type(number: object) -> tl.dtype | None:
    """The type that a Python number takes when it is assigned to a variable or passed to a kernel."""
    if type(number) is int:
        return tl.int32 if -(2**31) <= number < 2**31 else tl.int64 if 2**32 <= abs(number) < 2**63 else None
    return tl.int1 if type(number) is bool else tl.float32 if type(number) is float else None


def is_constexpr(value: KernelValue) -> bool:
    return value.op in _FOLDED and all(each.constant or each.is_constexpr for each in value.inputs)


def result_type(value: KernelValue) -> tl.dtype | None:
    op, inputs = value.op, value.inputs
    first = inputs[0].type if inputs else None
    if value.is_constexpr:
        return None
    if op in (ops.VIEW, ops.NEG, ops.INVERT, ops.ABS):
        return first
    if op is ops.BLOCK_POINTER:
        return None if value.spelling == "make_tensor_descriptor" else first
    if op in (ops.LOAD, ops.ATOMIC):
        return first.element_ty if first is not None and first.is_ptr() else None
    if op in (ops.ARANGE, ops.PROGRAM_ID, ops.NUM_PROGRAMS):
        return tl.int32
    if op is ops.BRANCH:
        return first if all(each.type == first for each in inputs) else None
    if op is ops.LOOP_INDEX:
        return _promote([tl.int32 if x.is_constexpr else x.type or scalar_type(x.known) for x in inputs], [])
    if value.has(Trait.COMPARES):
        return tl.int1
    if value.has(Trait.REDUCES):
        if first in _HALF and (op in (ops.AMAX, ops.AMIN) or (value.spelling, first) == ("cumsum", tl.bfloat16)):
            return tl.float32
        is_kept = first is not None and (first.primitive_bitwidth >= 32 or (value.has(Trait.ADDS) and first in _HALF))
        return first if is_kept else tl.int32 if first is not None and first.is_int_signed() and op is ops.SUM else None
    if op is ops.MATMUL and value.option("out_dtype") is None and first is not None and first.is_floating():
        return tl.float64 if first == tl.float64 else tl.float32
    if not value.has(Trait.ELEMENTWISE) or op is ops.CAST:
        return None
    data = inputs[1:] if op is ops.WHERE else inputs
    if op is ops.WHERE and all(each.constant for each in data):
        return _promote([scalar_type(each.known) for each in data], [])
    blocks = [each for each in data if not each.constant and not each.is_constexpr]
    common = _promote([each.type for each in blocks], [each.known for each in data if each.constant])
    if op is ops.DIV:
        return tl.float64 if common == tl.float64 else tl.float32
    return common if op in _PROMOTING or common is None or common in _WIDE or common.is_int() else None


def _promote(types: Sequence[tl.dtype | None], constants: Sequence[object]) -> tl.dtype | None:
    """The type of arithmetic on blocks of `types`. A constant takes the type of the blocks, if it is of their kind."""
    known = [each for each in types if each is not None]
    for wins in (lambda each: each.is_ptr(), lambda each: each == tl.float64, lambda each: each == tl.float32):
        if winner := next(filter(wins, known), None):
            return winner
    if not known or len(known) < len(types):
        return None
    if any(each.is_floating() for each in known):
        return known[0] if all(each == known[0] for each in known) and known[0].primitive_bitwidth == 16 else None
    if any(isinstance(each, float) for each in constants):
        return tl.float32
    widest = max(known, key=lambda each: (each.primitive_bitwidth, each.is_int_unsigned()))
    return tl.int32 if widest == tl.int1 and any(type(each) is int for each in constants) else widest


def result_shape(value: KernelValue) -> tuple[int, ...]:
    op, shapes = value.op, [each.block for each in value.inputs]
    if (given := _sizes(value.option("shape"))) is not None and op is not ops.BLOCK_POINTER:
        return given
    if op is ops.ARANGE:
        start, end = (each.known for each in value.inputs[:2])
        return (end - start if isinstance(start, int) and isinstance(end, int) else -1,)
    if op in (ops.NUMBER, ops.PROGRAM_ID, ops.NUM_PROGRAMS, ops.LOOP_INDEX):
        return ()
    if not shapes or UNKNOWN_SHAPE in shapes or op is ops.BLOCK_POINTER:
        return UNKNOWN_SHAPE
    if op is ops.CUMSUM or value.has(Trait.KEEPS_PLACE):
        return shapes[0]
    if value.has(Trait.REDUCES) and value.spelling != "associative_scan":
        return _reduced(shapes[0], value.option("dim"), bool(value.option("keep_dims")))
    if value.spelling == "slice":
        sizes = iter(shapes[0])
        return (*(1 if part is None else next(sizes, -1) for part in value.option("index")), *sizes)
    if value.spelling == "expand_dims" and (dims := _sizes(value.option("dim"))) and len(dims) == 1:
        at = dims[0] % (len(shapes[0]) + 1)
        return (*shapes[0][:at], 1, *shapes[0][at:])
    if value.spelling in ("T", "trans") and len(shapes[0]) == 2 and not value.options:
        return shapes[0][::-1]
    if op is ops.MATMUL:
        return (*shapes[0][:-1], *shapes[1][-1:])
    if value.has(Trait.ELEMENTWISE) or op in (ops.LOAD, ops.STORE, ops.ATOMIC, ops.BRANCH, ops.LOOP):
        columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
        return tuple(max(sizes) if max(sizes) > 1 else min(sizes) for sizes in columns)[::-1]
    return UNKNOWN_SHAPE


def _sizes(shape: object) -> tuple[int, ...] | None:
    if not isinstance(shape, tuple):
        return None
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return tuple(size if isinstance(size, int) else -1 for size in sizes)


def _reduced(shape: tuple[int, ...], dim: object, keeps_dims: bool) -> tuple[int, ...]:
    if dim is not None and not isinstance(dim, int):
        return UNKNOWN_SHAPE
    dims = range(len(shape)) if dim is None or not shape else [dim % len(shape)]
    return tuple(1 if each in dims else size for each, size in enumerate(shape) if keeps_dims or each not in dims)
