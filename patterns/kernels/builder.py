"""Makes the values of a kernel, each with its type, its shape and its number."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import triton.language as tl

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels import language
from fixed_inductor.patterns.kernels.language import Builtin
from fixed_inductor.patterns.kernels.source import Constant, Function, Launch, Site
from fixed_inductor.patterns.kernels.value import UNKNOWN_SHAPE, Expression, KernelValue
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.signature import Arguments, Operand
from fixed_inductor.patterns.value import Call, Program

#: Whatever is not understood. It reads all of its operands, so no use of a value is ever lost.
OPAQUE = ops.named("opaque")
_NUMBER = Call(ops.NUMBER, ops.NUMBER)


def is_tritons(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "triton"


class Builder:
    def __init__(self, kernel: Program) -> None:
        self.values: list[KernelValue] = []
        self.expressions: dict[Site, Expression] = {}
        #: The tests and loops around the statement that is being traced.
        self.conditions: tuple[tuple[KernelValue, bool], ...] = ()
        self.loops: tuple[KernelValue, ...] = ()
        self._kernel = kernel
        self._numbers: dict[object, int] = {}

    def add(self, call: Call, site: Site | None = None, *, type: Any = ..., label: object = None) -> KernelValue:
        """`label` tells apart values that have the same op and operands, yet differ."""
        value = KernelValue(self._kernel, call, len(self.values), site)
        value.conditions, value.loops = self.conditions, self.loops
        value.is_constexpr = language.is_constexpr(value)
        value.type = language.result_type(value) if type is ... else type
        value.block = language.result_shape(value)
        if call.op is ops.VIEW or (call.op is ops.CAST and value.type and value.type == value.inputs[0].type):
            value.number = value.inputs[0].number
        else:
            key = (call.spelling, label, str(value.type), *(operand.number for operand in value.inputs))
            value.number = self._numbers.setdefault(key, len(self._numbers))
        self.values.append(value)
        return value

    def emit(
        self,
        op: Operator,
        operands: Sequence[KernelValue],
        site: Site | None = None,
        *,
        spelling: str | None = None,
        options: Mapping[str, Any] | None = None,
        traits: Trait | None = None,
        **settings: Any,
    ) -> KernelValue:
        arguments = Arguments([Operand(operand, None) for operand in operands], dict(options or {}))
        return self.add(Call(op, spelling or op, arguments, traits), site, **settings)

    def argument(self, name: str, launch: Launch, is_constexpr: bool) -> KernelValue:
        if isinstance(known := launch.arguments.get(name), Constant):
            return self.constant(known.value)
        value = self.emit(ops.INPUT, [], type=known, label=name)
        value.parameter, value.integer, value.memory = name, launch.integers.get(name), launch.memory.get(name)
        value.block, value.is_constexpr = (), is_constexpr
        return value

    def constant(self, known: object) -> KernelValue:
        if isinstance(known, tl.constexpr):
            known = known.value
        plain = getattr(known, "fn", known)
        if known is range or (callable(plain) and is_tritons(getattr(plain, "__module__", None))):
            known = Builtin(getattr(plain, "__name__", ""))
        value = KernelValue(self._kernel, _NUMBER, len(self.values))
        value.constant = Constant(known)
        label = id(known) if isinstance(known, ModuleType | Function) else repr(known)
        value.number = self._numbers.setdefault(label, len(self._numbers))
        self.values.append(value)
        return value

    def merge(self, options: Sequence[KernelValue]) -> KernelValue:
        """The value of a variable that different paths have set."""
        first = options[0]
        if all(option is first or (first.constant and option.constant == first.constant) for option in options):
            return first
        if all(option.op is ops.TUPLE and len(option.inputs) == len(first.inputs) for option in options):
            columns = zip(*(option.inputs for option in options), strict=True)
            return self.emit(ops.TUPLE, [self.merge(column) for column in columns])
        return self.emit(ops.BRANCH, options, label=object())

    def option(self, value: KernelValue) -> Any:
        """An argument as an option: a constant is unwrapped, and a tuple taken apart."""
        if value.op is ops.TUPLE:
            return tuple(map(self.option, value.inputs))
        return value.known if value.constant else value

    def finish(self) -> list[KernelValue]:
        """Links each value to those that read it."""
        for value in self.values:
            options = [option for option in value.options.values() if isinstance(option, KernelValue)]
            for operand in dict.fromkeys((*value.inputs, *options)):
                (operand.type_readers if value.op is ops.DTYPE else operand.readers).append(value)
            if value.op is ops.LOOP and len({each.block for each in value.inputs}) > 1:
                value.block = UNKNOWN_SHAPE
        return self.values
