"""Reads a call of one of Triton's functions by its signature in the op table."""

import ast
from collections.abc import Mapping

import torch
import triton.language as tl

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels.builder import Builder
from fixed_inductor.patterns.kernels.source import Launch, Site
from fixed_inductor.patterns.kernels.value import KernelValue
from fixed_inductor.patterns.ops import SPELLINGS, Operator, Trait
from fixed_inductor.patterns.signature import Arguments, Operand
from fixed_inductor.patterns.value import Call

#: Arguments by position or by keyword.
Key = int | str


class Builtins:
    def __init__(self, builder: Builder, launch: Launch) -> None:
        self._builder, self._read, self._grid = builder, launch.read, launch.grid

    def call(
        self, name: str, values: Mapping[Key, KernelValue], sites: Mapping[Key, Site], site: Site
    ) -> KernelValue | None:
        """None if the table has no such function, or does not list one of the arguments."""
        if name == "constexpr":
            return values.get(0)
        if (entry := SPELLINGS.get(f"tl.{name}")) is None:
            return None
        args = [value for key, value in values.items() if isinstance(key, int)]
        if entry.op is ops.LOOP_INDEX and len(args) == 1:
            args.insert(0, self._builder.constant(0))
        bound = entry.signature.bind(args, {key: x for key, x in values.items() if isinstance(key, str)})
        if bound is None:
            return None
        self._resolve(bound)
        if (op := self._variant(entry.op, name, bound)) is None:
            return None

        call = Call(op, name, bound, entry.traits if op is entry.op else None)
        if op is ops.SUM and bound.operands[0].argument.op is ops.TUPLE:
            return self._for_each(call, site)
        if op in (ops.STORE, ops.ATOMIC):
            self._imply_cast(bound)
        label = site if op in (ops.STORE, ops.ATOMIC, ops.LOOP_INDEX) else repr(bound.options.get("axis"))
        key = "out_dtype" if op is ops.MATMUL else "dtype"
        if (requested := bound.options.get(key)) is None:
            value = self._builder.add(call, site, label=label)
        else:
            value = self._builder.add(
                call, site, label=label, type=requested if isinstance(requested, tl.dtype) else None
            )
            value.dtype_site = sites[bound.keys[key]]
        return value

    def _resolve(self, bound: Arguments) -> None:
        """Makes values of implied operands, drops those that are None, and unwraps the options."""
        builder = self._builder
        operands = [x if x.slot else x._replace(argument=builder.constant(x.argument)) for x in bound.operands]
        bound.operands = [x for x in operands if not (x.argument.constant and x.argument.known is None)]
        for name, option in bound.options.items():
            bound.options[name] = (
                tuple(map(builder.option, option)) if isinstance(option, tuple) else builder.option(option)
            )

    def _variant(self, op: Operator, name: str, bound: Arguments) -> Operator | None:
        """The op that the options turn `op` into."""
        options = bound.options
        if op is ops.CAST and options.get("bitcast"):
            return ops.BITCAST
        if op is ops.CAST and options.get("fp_downcast_rounding") not in (None, "rtne"):
            return None
        if Trait.REDUCES in op.traits and isinstance(options.get("dim"), KernelValue):
            return None
        if op in (ops.PROGRAM_ID, ops.NUM_PROGRAMS) and isinstance(axis := options.get("axis"), int):
            count = self._grid[axis] if axis < len(self._grid) else None
            options["count"] = self._builder.constant(count) if isinstance(count, torch.SymInt) else count
        if op is ops.REDUCE and self._only_adds(options.get("combine_fn")):
            return ops.SUM if name == "reduce" else ops.CUMSUM
        return op if bound.operands or op in (ops.PROGRAM_ID, ops.NUM_PROGRAMS) else None

    def _only_adds(self, combine: object) -> bool:
        function = self._read(combine)
        nodes = list(ast.walk(function.parse().body[-1])) if function and len(function.parse().body) == 1 else []
        arithmetic = [node for node in nodes if isinstance(node, ast.operator | ast.unaryop | ast.Call | ast.Constant)]
        return bool(arithmetic) and all(isinstance(node, ast.Add) for node in arithmetic)

    def _for_each(self, call: Call, site: Site) -> KernelValue:
        parts = call.operands[0].argument.inputs
        sums = [
            Call(call.op, call.spelling, Arguments([Operand(part, None)], call.arguments.options)) for part in parts
        ]
        return self._builder.emit(ops.TUPLE, [self._builder.add(each, site) for each in sums], site)

    def _imply_cast(self, bound: Arguments) -> None:
        """A store converts to the type that its pointer has."""
        if len(bound.operands) > 1:
            pointer, value = (operand.argument for operand in bound.operands[:2])
            element = pointer.type.element_ty if pointer.is_pointer else None
            bound.operands[1] = bound.operands[1]._replace(argument=self._builder.emit(ops.CAST, [value], type=element))
