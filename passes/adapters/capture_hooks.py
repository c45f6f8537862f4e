"""Every wrapper around Dynamo's internals. They tell a `Listener` what happens while a frame is traced."""

import copy
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, MethodType
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule, Node

from fixed_inductor.passes.adapters.captured_graphs import CapturedGraphs
from fixed_inductor.passes.adapters.dialects import argument_of
from fixed_inductor.passes.adapters.dynamo_hooks import Hook, backend_of, install_together
from fixed_inductor.passes.adapters.integer_use import SkippedCasts
from fixed_inductor.passes.adapters.traceable_copy import attribute_names, traceable_copy
from fixed_inductor.patterns.location import Location, user_frames
from fixed_inductor.patterns.value import INTEGERS


class Kept(enum.Enum):
    """Why a cast that an earlier attempt skipped is kept after all."""

    INTENDED = "later code uses the integers"
    FAILS = "later code fails on floating-point values"


class Listener:
    """Whom the wrappers work for. A frame's backend is one, or leads to one."""

    def __init__(self) -> None:
        #: Functions, each with the name of a local that held the dtype of an integer tensor at a graph break.
        self.saved_dtypes: set[tuple[CodeType, str]] = set()

    def skips_cast(self, cast: Node, owner: Node | None, graphs: CapturedGraphs, kept: Kept | None) -> bool:
        """Whether to skip a cast of floats to the dtype of the integer tensor `owner`."""
        raise NotImplementedError

    def stands_for_cast(self, node: Node, cast: Node) -> None:
        """Later code reads `node`, where it would have read the skipped `cast`."""
        raise NotImplementedError

    @property
    def watches_copies(self) -> bool:
        raise NotImplementedError

    def keeps_copy(self, clones: list[Node], graphs: CapturedGraphs) -> bool:
        """Whether a deep copy that could be traced stays in the graph."""
        raise NotImplementedError

    def repairs_backward(self, backward: GraphModule, graphs: CapturedGraphs) -> bool:
        """Whether a rule would repair this hand-written backward, if it stayed in the graph."""
        raise NotImplementedError

    def breaks(self, at: Location, reason: str) -> None:
        raise NotImplementedError

    def is_bypassed(self, reason: str) -> None:
        """Dynamo may run code that it never gave to the backend."""
        raise NotImplementedError


@dataclass
class _Trace:
    """What the wrappers remember during one attempt to trace a frame."""

    listener: Listener
    #: For each result of `x.dtype` or `x.type()`, by id: that result, kept alive, and the node of `x`.
    dtype_owners: dict[int, tuple[Any, Node]] = field(default_factory=dict)
    skipped: SkippedCasts = field(default_factory=lambda: SkippedCasts(lambda node: node.meta.get("example_value")))
    is_copying: bool = False
    binds_class_methods: bool = False


def _trace_of(output_graph: Any) -> _Trace | None:
    """None for a frame that is compiled for another backend."""
    if not hasattr(output_graph, "fixed_inductor_trace"):
        listener = backend_of(getattr(output_graph, "compiler_fn", None), Listener)
        output_graph.fixed_inductor_trace = listener and _Trace(listener)
    return output_graph.fixed_inductor_trace


def _across_attempts(tx: Any, name: str) -> dict[Any, Any]:
    """Notes on the frame that is being traced. Only the speculation log outlives a restart."""
    return vars(tx.speculation_log).setdefault(f"fixed_inductor_{name}", {})


def _restart(tx: Any, reason: str) -> NoReturn:
    tx.speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis(restart_reason=f"fixed-inductor {reason}")


# Casts back to the dtype of the ids.


def _read_dtype(original: Callable[..., Any], tensor: Any, tx: Any) -> Any:
    result = original(tensor, tx)
    if tensor.dtype in INTEGERS and (trace := _trace_of(tx.output)):
        trace.dtype_owners[id(result)] = result, tensor.as_proxy().node
    return result


def _call_method(original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    trace = _trace_of(tx.output) if name in ("to", "type", "type_as") else None
    result = original(tensor, tx, name, args, kwargs)
    if trace is None:
        return result
    if name == "type" and not args and not kwargs:
        trace.dtype_owners[id(result)] = result, tensor.as_proxy().node
        return result
    return _skip_recast(trace, tx, tensor, result, (*args, *kwargs.values()))


def _call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    result = original(function, tx, args, kwargs)
    is_cast = function.value is torch.as_tensor or function.value is torch.asarray
    if is_cast and args and args[0].is_tensor() and (trace := _trace_of(tx.output)):
        return _skip_recast(trace, tx, args[0], result, (*args[1:], *kwargs.values()))
    return result


def _skip_recast(trace: _Trace, tx: Any, tensor: Any, result: Any, arguments: tuple[Any, ...]) -> Any:
    """`result`, the cast of `tensor`, or else a copy of `tensor` on the device of that result."""
    if getattr(result, "dtype", None) not in INTEGERS or not tensor.dtype.is_floating_point:
        return result
    owner = next(filter(None, (_dtype_owner(trace, argument) for argument in arguments)), None)
    is_borrowed = owner is not None or any(_was_saved(trace, tx, argument) for argument in arguments)
    cast = result.as_proxy().node
    kept = _kept_casts(tx).get(_line_of(cast))
    if not is_borrowed or not trace.listener.skips_cast(cast, owner, CapturedGraphs(tx.output), kept):
        return result
    moved = tensor.call_method(
        tx, "to", [type(result).build(tx, result.device)], {"copy": type(result).build(tx, True)}
    )
    node = moved.as_proxy().node
    trace.listener.stands_for_cast(node, cast)
    trace.skipped.add(node)
    return moved


def _dtype_owner(trace: _Trace, argument: Any) -> Node | None:
    if id(argument) in trace.dtype_owners:
        return trace.dtype_owners[id(argument)][1]
    return argument.as_proxy().node if argument.is_tensor() else None


def _save_dtypes(trace: _Trace, root: Any) -> None:
    """After a graph break, a local that holds `ids.dtype` looks like any other dtype."""
    names = (name for name, local in root.symbolic_locals.items() if id(local) in trace.dtype_owners)
    trace.listener.saved_dtypes.update((_function_of(root), name) for name in names)


def _was_saved(trace: _Trace, tx: Any, argument: Any) -> bool:
    name = getattr(argument.source, "local_name", None)
    return (_function_of(tx.output.root_tx), name) in trace.listener.saved_dtypes


def _function_of(tx: Any) -> Any:
    """The user's code object, also for a frame that resumes it."""
    resumed = torch._dynamo.resume_execution.ContinueExecutionCache.generated_code_metadata.get(tx.f_code)
    return tx.f_code if resumed is None else resumed.code


def _line_of(node: Node) -> Location:
    return user_frames(node.meta.get("stack_trace"))[0]


def _kept_casts(tx: Any) -> dict[Location, Kept]:
    """Casts that an earlier attempt skipped in vain, and why."""
    return _across_attempts(tx, "kept_casts")


def _restart_keeping(tx: Any, casts: list[Node], reason: Kept) -> NoReturn:
    _kept_casts(tx).update({_line_of(cast): reason for cast in casts})
    _restart(tx, f"keeps a cast: {reason.value}")


def _create_node(original: Callable[..., Node], tracer: Any, *args: Any, **kwargs: Any) -> Node:
    node = original(tracer, *args, **kwargs)
    trace = getattr(tracer.output_graph, "fixed_inductor_trace", None)
    if trace is not None and trace.skipped.casts and (cast := trace.skipped.follow(node)):
        _restart_keeping(tracer.output_graph.root_tx, [cast], Kept.INTENDED)
    return node


def _retry_on_failure(original: Callable[..., Any], tx: Any) -> Any:
    """Catches the uses of integers that `SkippedCasts` does not know."""
    try:
        return original(tx)
    except (torch._dynamo.exc.TorchRuntimeError, IndexError):  # torch 2.16 does not wrap an IndexError.
        if (trace := _trace_of(tx.output)) and trace.skipped.casts:
            _restart_keeping(tx, trace.skipped.casts, Kept.FAILS)
        raise


# Deep copies.


def _call_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    fn = getattr(function, "fn", None)
    if fn is attribute_names and not hasattr(torch._dynamo.variables.dicts, "DunderDictVariable"):
        return _attribute_names(tx, args[0].realize())
    if fn is copy.deepcopy and len(args) == 1 and not kwargs:
        return _deep_copy(tx, args[0], stock=lambda: original(function, tx, args, kwargs))
    return original(function, tx, args, kwargs)


def _attribute_names(tx: Any, item: Any) -> Any:
    """For torch 2.11, which cannot iterate over an object's `__dict__`."""
    names = dict.fromkeys(vars(item.value))
    if item.source is not None:
        guard = torch._dynamo.source.AttrSource(item.source, "__dict__").make_guard
        torch._dynamo.guards.install_guard(guard(torch._dynamo.guards.GuardBuilder.DICT_KEYS_MATCH))
    for name, value in tx.output.side_effects.store_attr_mutations.get(item, {}).items():
        names[name] = None
        if isinstance(value, torch._dynamo.variables.DeletedVariable):
            del names[name]
    return item.build(tx, tuple(names))


def _deep_copy(tx: Any, state: Any, stock: Callable[[], Any]) -> Any:
    trace = _trace_of(tx.output)
    if trace is None or trace.is_copying or not trace.listener.watches_copies:
        return stock()

    graph = tx.output.current_tracer.graph
    known = set(graph.nodes)
    trace.is_copying = True
    try:
        result = torch._dynamo.variables.VariableTracker.build(tx, traceable_copy).call_function(tx, [state], {})
    finally:
        trace.is_copying = False
    clones = [node for node in graph.nodes if node not in known and node.target == "clone"]
    sources = {CapturedGraphs(tx.output).dialect.storage(clone.all_input_nodes[0]) for clone in clones}
    shares_memory = len(sources) < len(clones)  # A deep copy keeps it shared, and clones do not.
    if not clones or shares_memory or any(_has_attributes(clone.all_input_nodes[0]) for clone in clones):
        return stock()
    for clone in clones:
        clone.meta["stack_trace"] = "".join(frame.as_stack_entry() for frame in reversed(_frames(tx)))
    return result if trace.listener.keeps_copy(clones, CapturedGraphs(tx.output)) else stock()


def _has_attributes(tensor: Node) -> bool:
    """Whether an input has a gradient or attributes of the user's, which a clone would lose."""
    if (argument := argument_of(tensor)) is None:
        return False
    return argument[1].grad is not None or any(not name.startswith("_dynamo") for name in vars(argument[1]))


def _frames(tx: Any) -> list[Location]:
    frames = []
    while tx is not None:
        frames.append(Location(tx.f_code.co_filename, tx.lineno))
        tx = getattr(tx, "parent", None)
    return frames


# An `autograd.Function` with class methods. Dynamo passes them their class twice, and gives up.


def _apply_function(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Traces it for the sake of a repair to its backward. Without one, the frame is traced again as Dynamo would."""
    method = next((fn for fn in (function.fwd_fn, function.bwd_fn) if isinstance(fn, MethodType)), None)
    trace = method and _trace_of(tx.output)
    if not method or not trace or (at := _frames(tx)[0]) in _untraced_functions(tx):
        return original(function, tx, args, kwargs)

    was_binding, trace.binds_class_methods = trace.binds_class_methods, True
    reason = f"Dynamo does not trace the class methods of {method.__qualname__.rpartition('.')[0]}"
    try:
        result = original(function, tx, args, kwargs)
    except torch._dynamo.exc.RestartAnalysis:
        raise
    except Exception:
        reason += ", so its backward was not analysed"
    else:
        if trace.listener.repairs_backward(_last_backward(tx), CapturedGraphs(tx.output)):
            return result
        reason += "; make them static methods to compile it"
    finally:
        trace.binds_class_methods = was_binding
    _untraced_functions(tx)[at] = reason
    _restart(tx, "leaves an autograd.Function to Dynamo")


def _bind_method(original: Callable[..., Any], function: Any, tx: Any, ctx: Any, name: str, args: Any) -> Any:
    """Raises where a trace would not do what the methods do in eager mode, in this call or a later one."""
    method = function.fwd_fn if name == "forward" else function.bwd_fn
    trace = _trace_of(tx.output)
    if trace is None or not trace.binds_class_methods:
        return original(function, tx, ctx, name, args)
    if len(args) > 1 and "materialize_grads" in tx.output.side_effects.store_attr_mutations.get(ctx, {}):
        raise NotImplementedError("a traced backward gets zeros for the gradients that are None")
    if not isinstance(method, MethodType):
        return original(function, tx, ctx, name, args)
    if function.parent_source is None:
        raise NotImplementedError("beside a setup_context, Dynamo has no way to guard the class")
    members = _members(method.__self__)
    if not all(map(callable, members.values())):
        raise NotImplementedError("Dynamo does not read the data of the class, which may also change before backward")

    attribute = torch._dynamo.source.AttrSource
    source = attribute(function.parent_source, name)
    owner_source = attribute(source, "__self__")
    _guard_code(method, source)
    for key, member in members.items():
        _guard_code(member, attribute(owner_source, key))
    owner = function.build(tx, method.__self__, owner_source)
    unbound = function.build(tx, method.__func__, attribute(source, "__func__"))
    return torch._dynamo.variables.functions.FunctoolsPartialVariable(unbound, [owner], {}), [ctx, *args]


def _members(owner: Any) -> dict[str, Any]:
    """What a class has that not every `autograd.Function` has."""
    names = (name for name in dir(owner) if not name.startswith("__") and not hasattr(torch.autograd.Function, name))
    return {name: getattr(owner, name) for name in names}


def _guard_code(fn: Any, source: Any) -> None:
    source = torch._dynamo.source.AttrSource(source, "__func__") if isinstance(fn, MethodType) else source
    torch._dynamo.guards.install_guard(source.make_guard(torch._dynamo.guards.GuardBuilder.CLOSURE_MATCH))


def _last_backward(tx: Any) -> GraphModule:
    calls = tx.output.graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply)
    return tx.output.nn_modules[calls[-1].args[1].target]


def _untraced_functions(tx: Any) -> dict[Location, str]:
    """Calls of `apply` that an earlier attempt traced in vain, and what to say of the graph break there."""
    return _across_attempts(tx, "untraced_functions")


# Code that no backend gets to see.


def _compile_subgraph(original: Callable[..., Any], output_graph: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if trace := _trace_of(output_graph):
        _save_dtypes(trace, output_graph.root_tx)
    result = original(output_graph, tx, *args, **kwargs)
    reason = output_graph.compile_subgraph_reason
    if trace is not None and reason.graph_break:
        at = _innermost(reason.user_stack, _frames(tx)[0])
        _publish_break(trace.listener, at, _untraced_functions(tx).get(at, reason.reason))
    return result


def _run_frame(original: Callable[..., Any], tx: Any) -> Any:
    try:
        return original(tx)
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.SkipFrame) as error:
        trace = _trace_of(tx.output)
        if trace is not None and "No ops traced" not in str(error) and "no content" not in str(error):
            at = _innermost(getattr(error, "real_stack", None), _frames(tx)[0])
            _publish_break(
                trace.listener, at, f"{tx.f_code.co_name} runs eagerly: {_untraced_functions(tx).get(at, error)}"
            )
        raise


def _compile_frame(original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(code, *args, **kwargs)
    except Exception as error:
        listener = backend_of(args[4], Listener)
        if listener is not None and "recompile limit" in str(error).partition("\n")[0].lower():
            at = Location(code.co_filename, code.co_firstlineno)
            _publish_break(listener, at, f"{code.co_name} reached the recompile limit, and runs eagerly")
        raise


def _innermost(stack: Any, default: Location) -> Location:
    frames = [Location(frame.filename, frame.lineno) for frame in stack or ()]
    return user_frames("".join(frame.as_stack_entry() for frame in frames))[0] if frames else default


def _publish_break(listener: Listener, at: Location, reason: str) -> None:
    listener.breaks(at, reason.strip().partition("\n")[0])


#: Each group works only whole.
CAST_HOOKS = [
    Hook("variables.tensor:TensorVariable.method_attr_dtype", "self tx", _read_dtype),
    Hook("variables.tensor:TensorVariable.call_method", "self tx name args kwargs", _call_method),
    Hook("variables.torch:TorchInGraphFunctionVariable.call_function", "self tx args kwargs", _call_torch),
    Hook("output_graph:SubgraphTracer.create_node", "self", _create_node),
    Hook("symbolic_convert:InstructionTranslator.run", "self", _retry_on_failure),
]
COPY_HOOKS = [
    Hook("variables.functions:UserFunctionVariable.call_function", "self tx args kwargs", _call_function),
    Hook("variables.builtin:BuiltinVariable.call_function", "self tx args kwargs", _call_function),
]
_APPLY = "variables.higher_order_ops:AutogradFunctionApplyVariable"
FUNCTION_HOOKS = [
    Hook(f"{_APPLY}.call_function", "self tx args kwargs", _apply_function),
    Hook(f"{_APPLY}.prepare_fn_vt", "self tx ctx method_name args", _bind_method),
]
BREAK_HOOKS = [
    Hook("output_graph:OutputGraph.compile_subgraph", "self tx", _compile_subgraph),
    Hook("symbolic_convert:InstructionTranslator.run", "self", _run_frame),
    Hook("convert_frame:_compile", "code globals locals builtins closure compiler_fn", _compile_frame),
]


@cache
def install() -> None:
    for hooks in (CAST_HOOKS, COPY_HOOKS, FUNCTION_HOOKS, BREAK_HOOKS):
        install_together(hooks)


def is_tracing_for(listener: Listener) -> bool:
    """Whether the wrappers worked for `listener` in the frame that is being compiled."""
    tx = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return tx is not None and backend_of(tx.output.compiler_fn, Listener) is listener
