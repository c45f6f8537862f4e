"""Runs a kernel's source symbolically, to get the graph of its data flow.

Helpers are inlined, and a branch on a known constexpr is resolved as Triton would resolve it. Whatever is not
understood becomes an `Op.OTHER` that reads all of its operands, so no use of a value is ever lost.
"""

import ast
import builtins
import contextlib
from collections.abc import Mapping, Sequence
from types import ModuleType

import triton.language as tl

from fixed_inductor.patterns.kernels import language
from fixed_inductor.patterns.kernels.language import Builtin
from fixed_inductor.patterns.kernels.source import Frame, Function, Reader, Site, UnreadableKernel
from fixed_inductor.patterns.kernels.values import WIDE, Constant, Op, Value

Variables = dict[str, Value]


def trace(kernel: Function, arguments: Mapping[str, tl.dtype | Constant], read: Reader) -> list[Value]:
    """Every value that the kernel computes, in program order."""
    graph = _Graph()
    frame = Frame(kernel, kernel.parse())
    variables = {}
    for name in _parameters(frame.tree):
        argument = arguments.get(name)
        if isinstance(argument, Constant):
            variables[name] = graph.constant(argument.value)
        else:
            variables[name] = graph.add(Value(Op.ARGUMENT, [], argument), label=name)
    graph.add(Value(Op.OTHER, [_Call(graph, read, frame, variables).run()]))
    for value in graph.values:
        for operand in value.inputs:
            operand.users.append(value)
    return graph.values


def _parameters(definition: ast.FunctionDef) -> list[str]:
    signature = definition.args
    return [parameter.arg for parameter in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs)]


def _assigned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _is_tritons(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "triton"


class _Graph:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._numbers: dict[object, int] = {}

    def add(self, value: Value, label: object = None) -> Value:
        """`label` tells apart values that have the same op and inputs, yet differ."""
        if value.op is Op.VIEW or (value.op is Op.CAST and value.dtype and value.dtype == value.inputs[0].dtype):
            value.number = value.inputs[0].number
        else:
            key = (value.op, label, str(value.dtype), *(operand.number for operand in value.inputs))
            value.number = self._numbers.setdefault(key, len(self._numbers))
        self.values.append(value)
        return value

    def constant(self, known: object) -> Value:
        if isinstance(known, tl.constexpr):
            known = known.value
        plain = getattr(known, "fn", known)
        if callable(plain) and _is_tritons(getattr(plain, "__module__", None)):
            known = Builtin(getattr(plain, "__name__", ""))
        return self.add(Value(Op.CONSTANT, [], constant=Constant(known)), label=repr(known))

    def merge(self, options: Sequence[Value]) -> Value:
        """The value of a variable that different paths have set."""
        first = options[0]
        if all(option is first or (first.constant and option.constant == first.constant) for option in options):
            return first
        if all(option.op is Op.TUPLE and len(option.inputs) == len(first.inputs) for option in options):
            columns = zip(*(option.inputs for option in options), strict=True)
            return self.add(Value(Op.TUPLE, [self.merge(column) for column in columns]))
        return self.add(Value(Op.BRANCH, list(options), language.result_type(Op.BRANCH, options)), label=object())


class _Call:
    """Traces one call of a function."""

    def __init__(self, graph: _Graph, read: Reader, frame: Frame, variables: Variables) -> None:
        self.graph = graph
        self.read = read
        self.frame = frame
        self.variables = variables
        self.locals = _assigned(frame.tree)
        self.returns: list[Value] = []

    def run(self) -> Value:
        if self.block(self.frame.tree.body) or not self.returns:
            self.returns.append(self.graph.constant(None))
        return self.graph.merge(self.returns)

    def emit(self, op: Op, inputs: Sequence[Value], node: ast.expr | ast.stmt, label: object = None) -> Value:
        value = Value(op, list(inputs), language.result_type(op, inputs), Site(self.frame, node))
        return self.graph.add(value, label)

    # Statements. Each method that returns a bool says whether control can reach the next statement.

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return all(self.statement(statement) for statement in statements)

    def statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as value):
                self.assign(target, self.evaluate(value), constexpr="constexpr" in ast.unparse(annotation))
            case ast.AugAssign(target=target, op=operator, value=value):
                self.assign(target, self.operate(operator, [target, value], node))
            case ast.Expr(value=value) | ast.Assert(test=value):
                self.emit(Op.OTHER, [self.evaluate(value)], node)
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

    def assign(self, target: ast.expr, value: Value, constexpr: bool = False) -> None:
        match target:
            case ast.Name(id=name):
                # Triton turns a number into a tensor when it is assigned.
                if not constexpr and (dtype := language.scalar_type(value.known)):
                    value = self.graph.add(Value(Op.VIEW, [value], dtype))
                self.variables[name] = value
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for index, part in enumerate(parts):
                    if value.op is Op.TUPLE and len(value.inputs) == len(parts):
                        self.assign(part, value.inputs[index])
                    else:
                        self.assign(part, self.emit(Op.OTHER, [value], part, label=index))
            case ast.Subscript(value=owner) | ast.Attribute(value=owner):
                self.assign(owner, self.emit(Op.OTHER, [self.evaluate(owner), value], target, label=target))
            case _:
                self.emit(Op.OTHER, [value], target)

    def branch(self, node: ast.If) -> bool:
        test = self.evaluate(node.test)
        if test.constant:
            return self.block(node.body if test.known else node.orelse)
        self.emit(Op.OTHER, [test], node.test)
        before, outcomes = self.variables, []
        for body in (node.body, node.orelse):
            self.variables = dict(before)
            if self.block(body):
                outcomes.append(self.variables)
            # Triton requires a variable to keep its type through a branch, even if nothing reads it afterwards.
            for name, value in before.items():
                self.graph.merge([value, self.variables.get(name, value)])
        names = dict.fromkeys(name for outcome in outcomes for name in outcome)
        self.variables = {name: self.graph.merge([each[name] for each in outcomes if name in each]) for name in names}
        return bool(outcomes)

    def loop(self, node: ast.For | ast.While) -> None:
        """Traces the body once, with an `Op.LOOP` for each variable that it carries."""
        before, values, returns = self.variables, len(self.graph.values), len(self.returns)
        types = {name: before[name].dtype for name in sorted(_assigned(node) & before.keys())}
        while True:
            carried = {name: self.graph.add(Value(Op.LOOP, [before[name]], types[name]), object()) for name in types}
            self.variables = before | carried
            if isinstance(node, ast.For):
                self.assign(node.target, self.emit(Op.OTHER, [self.evaluate(node.iter)], node.iter, label=node))
            else:
                self.emit(Op.OTHER, [self.evaluate(node.test)], node.test)
            self.block(node.body)
            after = before | self.variables
            # An unrolled loop may change a variable's type. The body is then traced again without that knowledge.
            changed = [name for name, dtype in types.items() if dtype and after[name].dtype != dtype]
            if not changed:
                break
            types.update(dict.fromkeys(changed))
            del self.graph.values[values:], self.returns[returns:]
        for name, variable in carried.items():
            variable.inputs.append(after[name])
        self.variables = after | carried

    # Expressions.

    def evaluate(self, node: ast.expr) -> Value:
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
                return value if all(each.constant for each in values) else self.emit(Op.COMPARE, values, node, node)
            case ast.IfExp(test=condition, body=body, orelse=orelse):
                test = self.evaluate(condition)
                if test.constant:
                    return self.evaluate(body if test.known else orelse)
                self.emit(Op.OTHER, [test], condition)
                return self.graph.merge([self.evaluate(body), self.evaluate(orelse)])
            case ast.Tuple(elts=parts) | ast.List(elts=parts) if not any(isinstance(p, ast.Starred) for p in parts):
                return self.emit(Op.TUPLE, [self.evaluate(part) for part in parts], node)
            case ast.Subscript(value=owner, slice=index):
                value, position = self.evaluate(owner), self.evaluate(index)
                if value.op is Op.TUPLE and isinstance(position.known, int) and position.known < len(value.inputs):
                    return value.inputs[position.known]
                return self.emit(Op.VIEW if value.dtype else Op.OTHER, [value, position], node)
        names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
        return self.emit(Op.OTHER, [self.variables[name] for name in names if name in self.variables], node, node)

    def look_up(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        if name in self.frame.function.scope:
            return self.graph.constant(self.frame.function.scope[name])
        if name in self.locals and not hasattr(builtins, name):
            raise UnreadableKernel(f"it reads {name!r} where that may not have been assigned")
        return self.graph.add(Value(Op.OTHER, []), label=name)

    def operate(self, operator: ast.AST, operands: Sequence[ast.expr], node: ast.expr | ast.stmt) -> Value:
        values = [self.evaluate(operand) for operand in operands]
        op, fold = language.OPERATORS.get(type(operator), (Op.OTHER, None))
        if fold and all(value.constant for value in values):
            with contextlib.suppress(ArithmeticError, TypeError):
                return self.graph.constant(fold(*(value.known for value in values)))
        if fold and isinstance(operator, ast.Is | ast.IsNot) and values[0].dtype and values[1].constant:
            return self.graph.constant(fold(values[0], values[1].known))
        return self.emit(op, values, node, label=type(operator))

    def attribute(self, owner: Value, node: ast.Attribute) -> Value:
        known, name = owner.known, node.attr
        if isinstance(known, ModuleType) and hasattr(known, name):
            member = getattr(known, name)
            # By name, because Triton's interpreter replaces the functions in its modules.
            is_builtin = _is_tritons(known.__name__) and callable(member)
            return self.graph.constant(Builtin(name) if is_builtin else member)
        if isinstance(known, tl.dtype) and (name == "element_ty" or hasattr(known, name)):
            return self.graph.constant(getattr(known, name, known))
        if name == "shape":
            return self.emit(Op.OTHER, [], node, label=node)
        if name == "T":
            return self.emit(Op.VIEW, [owner], node)
        value = self.emit(Op.DTYPE if name == "dtype" else Op.OTHER, [owner], node, label=name)
        # The widths of integers are not tracked.
        if name in ("dtype", "type") and owner.dtype and not owner.dtype.is_int():
            value.constant = Constant(owner.dtype)
        return value

    # Calls.

    def call(self, node: ast.Call) -> Value:
        arguments: dict[int | str, ast.expr] = dict(enumerate(node.args))
        values: dict[int | str, Value] = {}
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
            elif helper := self.read(callee.known):
                result = self.inline(helper, values, node)
        return result or self.emit(Op.OTHER, [callee, *values.values()], node)

    def inline(self, helper: Function, values: Mapping[int | str, Value], node: ast.Call) -> Value | None:
        frame = Frame(helper, helper.parse(), Site(self.frame, node.func))
        signature, parameters = frame.tree.args, _parameters(frame.tree)
        if signature.vararg or any(call.frame.function.jitted is helper.jitted for call in frame.callers):
            return None
        call = _Call(self.graph, self.read, frame, {})
        defaults = dict(zip(reversed(signature.args), reversed(signature.defaults), strict=False))
        for index, name in enumerate(parameters):
            default = next((value for parameter, value in defaults.items() if parameter.arg == name), None)
            if not (value := values.get(index) or values.get(name) or (default and call.evaluate(default))):
                return None
            call.variables[name] = value
        return call.run()

    def builtin(
        self, name: str, values: Mapping[int | str, Value], arguments: Mapping[int | str, ast.expr], node: ast.Call
    ) -> Value | None:
        """`values` and `arguments` are keyed by position or by keyword. None if the call is not understood."""
        if name == "store" or name.startswith("atomic_"):
            pointer = values.get(0) or values.get("pointer")
            element = language.result_type(Op.LOAD, [pointer] if pointer else [])
            stored = [self.graph.add(Value(Op.CAST, [value], element)) for value in values.values()]
            return self.emit(Op.OTHER, stored, node, label=node)
        if name == "constexpr":
            return values.get(0)
        if name in language.MATH:
            return self.emit(Op.MATH, list(values.values()), node, label=name)
        if not (signature := language.SIGNATURES.get(name)):
            return None

        keys = {parameter: i if i in values else parameter for i, parameter in enumerate(signature.parameters)}
        named = {parameter: values[key] for parameter, key in keys.items() if key in values}
        op, operands = signature.op, [named[parameter] for parameter in signature.operands if parameter in named]
        if len(operands) < len(signature.operands) or not language.rounds_to_nearest(named):
            return None
        if "combine_fn" in named and not self.adds(named["combine_fn"]):
            op = Op.EXTREMUM
        inputs = [*(operands or [self.graph.constant(0)]), *(each for each in values.values() if each not in operands)]
        if op is Op.SUM and inputs[0].op is Op.TUPLE:
            parts = [self.emit(op, [part, *inputs], node, label=name) for part in inputs[0].inputs]
            return self.emit(Op.TUPLE, parts, node)

        result = Value(op, inputs, language.result_type(op, inputs), Site(self.frame, node))
        if (requested := named.get("dtype")) and requested.constant != Constant(None):
            result.dtype = requested.known if isinstance(requested.known, tl.dtype) else None
            result.dtype_site = Site(self.frame, arguments[keys["dtype"]])
        elif name == "sum":
            result.operand_site = Site(self.frame, arguments[keys["input"]])
        elif name == "make_tensor_descriptor" or (op is Op.SUM and result.dtype not in WIDE):
            result.dtype = None
        return self.graph.add(result, label=name)

    def adds(self, combine: Value) -> bool:
        function = self.read(combine.known)
        return function is not None and any(isinstance(node, ast.Add) for node in ast.walk(function.parse()))
