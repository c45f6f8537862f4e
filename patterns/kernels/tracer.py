"""Runs a kernel's source symbolically, to get the graph of its data flow.

Helpers are inlined, and a branch on a known constexpr is resolved as Triton would resolve it.
"""

import ast
import builtins
import contextlib
import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import triton.language as tl

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.kernels import language
from fixed_inductor.patterns.kernels.builder import OPAQUE, Builder, is_tritons
from fixed_inductor.patterns.kernels.functions import Builtins, Key
from fixed_inductor.patterns.kernels.language import Builtin
from fixed_inductor.patterns.kernels.source import Constant, Frame, Function, Launch, Site, UnreadableKernel, assigned
from fixed_inductor.patterns.kernels.value import Expression, KernelValue
from fixed_inductor.patterns.ops import Operator, Trait
from fixed_inductor.patterns.signature import Operand
from fixed_inductor.patterns.value import Program, reach

#: Never changed in place, since each expression keeps the variables that it saw.
Variables = dict[str, KernelValue]

_KEEPS_ORDER = ops.VIEW.traits | Trait.KEEPS_ORDER
_KEEPS_PLACE = _KEEPS_ORDER | Trait.KEEPS_PLACE


def trace(kernel: Program, launch: Launch) -> tuple[list[KernelValue], dict[Site, Expression]]:
    """Every value that the kernel computes, in program order, and what each of its expressions gave."""
    graph, frame = Builder(kernel), launch.frame(launch.function)
    variables = {x.arg: graph.argument(x.arg, launch, _says_constexpr(x.annotation)) for x in _parameters(frame.tree)}
    graph.emit(ops.OUTPUT, [_Call(graph, launch, frame, variables).run()])
    return graph.finish(), graph.expressions


def _parameters(definition: ast.FunctionDef) -> list[ast.arg]:
    return [*definition.args.posonlyargs, *definition.args.args, *definition.args.kwonlyargs]


def _says_constexpr(annotation: ast.expr | None) -> bool:
    return annotation is not None and "constexpr" in ast.unparse(annotation)


def _is_whole_or_new_axis(index: ast.expr) -> bool:
    match index:
        case ast.Slice(lower=None, upper=None, step=None) | ast.Constant(value=None):
            return True
    return False


def _depends_on_an_integer_argument(value: KernelValue) -> bool:
    sources = reach([value], lambda step: () if step.op in (ops.LOAD, ops.CAST) else step.operands)
    return any(source.op is ops.INPUT for source in sources)


class _Call:
    """Traces one call of a function."""

    def __init__(self, graph: Builder, launch: Launch, frame: Frame, variables: Variables) -> None:
        self.graph = graph
        self.launch = launch
        self.frame = frame
        self.variables = variables
        self.returns: list[KernelValue] = []
        #: Variables that a loop defined. Only Triton's interpreter lets later code read them.
        self.expired: Variables = {}

    def run(self) -> KernelValue:
        conditions = self.graph.conditions
        if self.block(self.frame.tree.body) or not self.returns:
            self.returns.append(self.graph.constant(None))
        self.graph.conditions = conditions
        return self.graph.merge(self.returns)

    def emit(
        self, op: Operator, inputs: Sequence[KernelValue], node: ast.expr | ast.stmt, **settings: Any
    ) -> KernelValue:
        return self.graph.emit(op, inputs, Site(self.frame, node), **settings)

    # Statements. Each method that returns a bool says whether control can reach the next statement.

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(self.statement(statement) for statement in statements)

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result, value)
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as value):
                self.assign(target, self.evaluate(value), value, constexpr=_says_constexpr(annotation))
            case ast.AugAssign(target=target, op=operator, value=value):
                self.assign(target, self.note(node, self.operate(operator, [target, value], node)))
            case ast.Expr(value=value):
                self.evaluate(value)
            case ast.Assert(test=value):
                self.emit(OPAQUE, [self.evaluate(value)], node)
            case ast.Return(value=result_node):
                self.returns.append(self.evaluate(result_node) if result_node else self.graph.constant(None))
                return False
            case ast.Raise():
                return False
            case ast.If():
                return self.branch(node)
            case ast.For() | ast.While():
                self.loop(node)
            case ast.With(items=items, body=body):
                for item in items:
                    self.assign(item.optional_vars or item.context_expr, self.evaluate(item.context_expr))
                return self.block(body)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                line = Site(self.frame, node).location.lineno
                raise UnreadableKernel(f"the {type(node).__name__} statement on line {line} is not understood")
        return True

    def assign(
        self, target: ast.expr, value: KernelValue, source: ast.expr | None = None, constexpr: bool = False
    ) -> None:
        match target:
            case ast.Name(id=name):
                # Triton turns a number into a tensor when it is assigned.
                if not constexpr and (dtype := language.scalar_type(value.known)):
                    site = None if source is None else Site(self.frame, source)
                    value = self.graph.emit(ops.VIEW, [value], site, type=dtype, traits=_KEEPS_PLACE)
                self.variables = {**self.variables, name: value}
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for index, part in enumerate(parts):
                    if value.op is ops.TUPLE and len(value.inputs) == len(parts):
                        self.assign(
                            part, value.inputs[index], source.elts[index] if isinstance(source, ast.Tuple) else None
                        )
                    else:
                        self.assign(part, self.emit(OPAQUE, [value], part, label=index))
            case ast.Subscript(value=owner) | ast.Attribute(value=owner):
                self.assign(owner, self.emit(OPAQUE, [self.evaluate(owner), value], target, label=target))
            case _:
                self.emit(OPAQUE, [value], target)

    def branch(self, node: ast.If) -> bool:
        test = self.evaluate(node.test)
        if test.constant:
            return self.block(node.body if test.known else node.orelse)
        unknown = self.emit(OPAQUE, [test], node.test)
        before, outcomes = self.variables, []
        around, returns, survivors = self.graph.conditions, len(self.returns), []
        for body, outcome in ((node.body, True), (node.orelse, False)):
            self.variables, self.graph.conditions = before, (*around, (test, outcome))
            if self.block(body):
                outcomes.append(self.variables)
                survivors.append(self.graph.conditions)
            # Triton requires a variable to keep its type through a branch, even if nothing reads it afterwards.
            for name, value in before.items():
                if self.variables.get(name, value) is not value:
                    self.graph.merge([value, self.variables[name]])
        # After an early return, the rest of the function is conditional too.
        after_both = around if len(self.returns) == returns else (*around, (unknown, True))
        self.graph.conditions = survivors[0] if len(survivors) == 1 else after_both
        first, last = (outcomes[0], outcomes[-1]) if outcomes else ({}, {})
        merged = {name: self.graph.merge([x, last[name]]) for name, x in first.items() if last.get(name, x) is not x}
        self.variables = first | last | merged
        return bool(outcomes)

    def loop(self, node: ast.For | ast.While) -> None:
        """Traces the body once, with a "loop" for each variable that it carries."""
        before, values, returns = self.variables, len(self.graph.values), len(self.returns)
        types = {name: before[name].type for name in sorted(assigned(node) & before.keys())}
        around = self.graph.loops
        while True:
            carried = {
                name: self.graph.emit(ops.LOOP, [before[name]], type=types[name], label=object()) for name in types
            }
            self.variables = before | carried
            if isinstance(node, ast.For):
                index = self.evaluate(node.iter)
                index = index if index.op is ops.LOOP_INDEX else self.emit(OPAQUE, [index], node.iter, label=node)
                self.assign(node.target, index)
            else:
                index = self.emit(OPAQUE, [self.evaluate(node.test)], node.test)
            self.graph.loops = (*around, index)
            self.block(node.body)
            self.graph.loops = around
            after = before | self.variables
            # An unrolled loop may change a variable's type. The body is then traced again without that knowledge.
            changed = [name for name, dtype in types.items() if dtype and after[name].type != dtype]
            if not changed:
                break
            types.update(dict.fromkeys(changed))
            del self.graph.values[values:], self.returns[returns:]
        for name, variable in carried.items():
            variable.call.operands.append(Operand(after[name], None))
            variable.inputs.append(after[name])
            variable.loops = (*around, index)
        self.expired |= after
        self.variables = (after if index.spelling == "static_range" else before) | carried

    # Expressions.

    def evaluate(self, node: ast.expr) -> KernelValue:
        return self.note(node, self.compute(node))

    def note(self, node: ast.expr | ast.stmt, value: KernelValue) -> KernelValue:
        self.graph.expressions[Site(self.frame, node)] = Expression(value, self.variables)
        return value

    def compute(self, node: ast.expr) -> KernelValue:
        match node:
            case ast.Constant(value=known):
                return self.graph.constant(known)
            case ast.Name(id=name):
                return self.look_up(name)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node)
            case ast.Call():
                return self.call(node)
            case ast.BinOp(left=left, op=operator, right=right):
                return self.operate(operator, [left, right], node)
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return self.operate(comparison, [left, right], node)
            case ast.UnaryOp(op=unary, operand=operand):
                return self.operate(unary, [operand], node)
            case ast.BoolOp(op=connective, values=operands):
                values = []
                for operand in operands:
                    values.append(value := self.evaluate(operand))
                    if value.constant and bool(value.known) == isinstance(connective, ast.Or):
                        break
                if all(each.constant for each in values):
                    return value
                op = ops.OR if isinstance(connective, ast.Or) else ops.AND
                return functools.reduce(lambda a, b: self.emit(op, [a, b], node, type=tl.int1), values)
            case ast.IfExp(test=condition, body=body, orelse=orelse):
                test = self.evaluate(condition)
                if test.constant:
                    return self.evaluate(body if test.known else orelse)
                self.emit(OPAQUE, [test], condition)
                return self.graph.merge([self.evaluate(body), self.evaluate(orelse)])
            case ast.Tuple(elts=parts) | ast.List(elts=parts) if not any(isinstance(p, ast.Starred) for p in parts):
                return self.emit(ops.TUPLE, [self.evaluate(part) for part in parts], node)
            case ast.Subscript():
                return self.subscript(node)
        names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
        return self.emit(OPAQUE, [self.variables[name] for name in names if name in self.variables], node, label=node)

    def subscript(self, node: ast.Subscript) -> KernelValue:
        value = self.evaluate(node.value)
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if value.op is not ops.TUPLE and all(map(_is_whole_or_new_axis, parts)):
            index = tuple(slice(None) if isinstance(part, ast.Slice) else None for part in parts)
            return self.emit(ops.VIEW, [value], node, spelling="slice", options={"index": index}, traits=_KEEPS_ORDER)
        position = self.evaluate(node.slice)
        if value.op is ops.TUPLE and isinstance(position.known, int) and position.known < len(value.inputs):
            return value.inputs[position.known]
        return self.emit(OPAQUE, [value, position], node)

    def look_up(self, name: str) -> KernelValue:
        if value := self.variables.get(name) or self.expired.get(name):
            return value
        with contextlib.suppress(KeyError):
            return self.graph.constant(self.frame.function.scope[name])
        if name in ("range", "float", "int", "min", "max") and name not in self.frame.function.locals:
            return self.graph.constant(Builtin({"min": "minimum", "max": "maximum"}.get(name, name)))
        if name in self.frame.function.locals and not hasattr(builtins, name):
            raise UnreadableKernel(f"it reads {name!r} where that may not have been assigned")
        return self.graph.emit(OPAQUE, [], label=name)

    def operate(self, operator: ast.AST, operands: Sequence[ast.expr], node: ast.expr | ast.stmt) -> KernelValue:
        values = [self.evaluate(operand) for operand in operands]
        op, fold = language.OPERATORS.get(type(operator), (OPAQUE, None))
        if fold and all(value.constant for value in values):
            with contextlib.suppress(ArithmeticError, TypeError):
                return self.graph.constant(fold(*(value.known for value in values)))
        if fold and isinstance(operator, ast.Is | ast.IsNot) and values[0].type and values[1].constant:
            return self.graph.constant(fold(values[0], values[1].known))
        if op is ops.FLOORDIV or op is ops.REMAINDER:  # On blocks, these round towards zero.
            spelling = "fmod" if op is ops.REMAINDER else op
            return self.emit(op, values, node, spelling=spelling, options={"rounding_mode": "trunc"})
        return self.emit(op, values, node, label=type(operator))

    def attribute(self, owner: KernelValue, node: ast.Attribute) -> KernelValue:
        known, name = owner.known, node.attr
        if isinstance(known, ModuleType) and hasattr(known, name):
            member = getattr(known, name)
            # By name, because Triton's interpreter replaces the functions in its modules.
            is_builtin = is_tritons(known.__name__) and callable(member)
            return self.graph.constant(Builtin(name) if is_builtin else member)
        if isinstance(known, tl.dtype) and (name == "element_ty" or hasattr(known, name)):
            return self.graph.constant(getattr(known, name, known))
        if name == "shape":
            return self.emit(OPAQUE, [], node, label=node)
        if name == "T":
            return self.emit(ops.VIEW, [owner], node, spelling="T", traits=ops.VIEW.traits | Trait.PERMUTES)
        if name not in ("dtype", "type"):
            return self.emit(OPAQUE, [owner], node, label=name)
        value = self.emit(ops.DTYPE, [owner], node, label=name)
        # An integer argument is as wide as its value needs, which may change from call to call.
        if owner.type and not (owner.type.is_int() and _depends_on_an_integer_argument(owner)):
            value.constant = Constant(owner.type)
        return value

    # Calls.

    def call(self, node: ast.Call) -> KernelValue:
        arguments: dict[Key, ast.expr] = dict(enumerate(node.args))
        values: dict[Key, KernelValue] = {}
        if not isinstance(node.func, ast.Attribute):
            callee = self.evaluate(node.func)
        elif isinstance((owner := self.evaluate(node.func.value)).known, ModuleType):
            callee = self.attribute(owner, node.func)
        elif isinstance(owner.known, tl.dtype) and node.func.attr.startswith("is_") and not node.args:
            return self.graph.constant(getattr(owner.known, node.func.attr)())
        else:
            callee = self.graph.constant(Builtin(node.func.attr))
            arguments, values = dict(enumerate([node.func.value, *node.args])), {0: owner}
        arguments.update((keyword.arg or "**", keyword.value) for keyword in node.keywords)
        values = {key: values.get(key) or self.evaluate(argument) for key, argument in arguments.items()}

        result = None
        if "**" not in arguments and not any(isinstance(argument, ast.Starred) for argument in node.args):
            if isinstance(callee.known, Builtin):
                result = self.builtin(callee.known.name, values, arguments, node)
            elif helper := self.launch.read(callee.known):
                result = self.inline(helper, values, node)
        return result or self.emit(OPAQUE, [callee, *values.values()], node, label=node)

    def inline(self, helper: Function, values: Mapping[Key, KernelValue], node: ast.Call) -> KernelValue | None:
        frame = self.launch.frame(helper, Site(self.frame, node.func))
        signature, parameters = frame.tree.args, [x.arg for x in _parameters(frame.tree)]
        if signature.vararg or any(call.frame.function.jitted is helper.jitted for call in frame.callers):
            return None
        call = _Call(self.graph, self.launch, frame, {})
        defaults = dict(zip(reversed(signature.args), reversed(signature.defaults), strict=False))
        for index, name in enumerate(parameters):
            default = next((value for parameter, value in defaults.items() if parameter.arg == name), None)
            if not (value := values.get(index) or values.get(name) or (default and call.evaluate(default))):
                return None
            call.variables = {**call.variables, name: value}
        return call.run()

    def builtin(
        self, name: str, values: Mapping[Key, KernelValue], arguments: Mapping[Key, ast.expr], node: ast.Call
    ) -> KernelValue | None:
        if name in ("float", "int") and list(values) == [0] and isinstance(values[0].known, str | int | float):
            with contextlib.suppress(ValueError, OverflowError):
                return self.graph.constant(getattr(builtins, name)(values[0].known))
        sites = {key: Site(self.frame, argument) for key, argument in arguments.items()}
        return Builtins(self.graph, self.launch).call(name, values, sites, Site(self.frame, node))
