"""Acts while Dynamo is still building the graph. Every wrapper around Dynamo's internals is in this file.

A repair that changes a dtype cannot wait, because Dynamo bakes each `x.dtype` into later code as a constant. A deep
copy cannot wait, because it never reaches a graph. Graph breaks are listed here too: a frame that Dynamo gives up on
never reaches the backend.
"""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn

import torch
from torch.fx import Node

from fixed_inductor.passes.captured_graphs import CapturedGraphs
from fixed_inductor.passes.dialects import argument_of
from fixed_inductor.passes.dynamo_hooks import Hook, Subscriber, subscriber_of
from fixed_inductor.passes.review import Review
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.value import INTEGERS
from fixed_inductor.patterns.embedding_recast import KEEPS_FLOAT, EmbeddingRecast
from fixed_inductor.patterns.embeddings.integer_use import SkippedCasts
from fixed_inductor.patterns.quant_state_copy import QuantStateCopy, attribute_names, traceable_copy

log = logging.getLogger("fixed_inductor")

#: Keys in a node's `meta`, which the forward stage collects: finished findings, and the deep copy that made a clone.
FINDINGS, COPY = "fixed_inductor_findings", "fixed_inductor_copy"

# Why a cast is kept after all. Only the second is reported.
_INTENDED, _FAILS = "later code uses the integers", "later code fails on floating-point values"


@dataclass
class _Trace:
    """What the wrappers remember during one attempt to trace a frame."""

    subscriber: Subscriber
    #: For each result of `x.dtype` or `x.type()`, by id: that result, kept alive, and the node of `x`.
    dtype_owners: dict[int, tuple[Any, Node]] = field(default_factory=dict)
    skipped: SkippedCasts = field(default_factory=lambda: SkippedCasts(lambda node: node.meta.get("example_value")))
    is_copying: bool = False


def _trace_of(output_graph: Any) -> _Trace | None:
    """None for a frame that is compiled for another backend."""
    if not hasattr(output_graph, "fixed_inductor_trace"):
        subscriber = subscriber_of(getattr(output_graph, "compiler_fn", None))
        output_graph.fixed_inductor_trace = subscriber and _Trace(subscriber)
    return output_graph.fixed_inductor_trace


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
    """`result`, the cast of `tensor`, or else `tensor` itself on the device of that result."""
    if getattr(result, "dtype", None) not in INTEGERS or not tensor.dtype.is_floating_point:
        return result
    owner = next(filter(None, (_dtype_owner(trace, argument) for argument in arguments)), None)
    is_borrowed = owner is not None or any(_was_saved(trace, tx, argument) for argument in arguments)
    if not is_borrowed or not _judge_recast(trace, tx, result.as_proxy().node, owner):
        return result
    moved = tensor.call_method(tx, "to", [type(result).build(tx, result.device)], {})
    cast, node = result.as_proxy().node, moved.as_proxy().node
    node.meta.update({FINDINGS: cast.meta.pop(FINDINGS), KEEPS_FLOAT: True})
    trace.skipped.add(node)
    return moved


def _dtype_owner(trace: _Trace, argument: Any) -> Node | None:
    if id(argument) in trace.dtype_owners:
        return trace.dtype_owners[id(argument)][1]
    return argument.as_proxy().node if argument.is_tensor() else None


def _save_dtypes(trace: _Trace, root: Any) -> None:
    """After a graph break, a local that holds `ids.dtype` looks like any other dtype."""
    names = (name for name, local in root.symbolic_locals.items() if id(local) in trace.dtype_owners)
    trace.subscriber.saved_dtypes.update((_function_of(root), name) for name in names)


def _was_saved(trace: _Trace, tx: Any, argument: Any) -> bool:
    name = getattr(argument.source, "local_name", None)
    return (_function_of(tx.output.root_tx), name) in trace.subscriber.saved_dtypes


def _function_of(tx: Any) -> Any:
    """The user's code object, also for a frame that resumes it."""
    resumed = torch._dynamo.resume_execution.ContinueExecutionCache.generated_code_metadata.get(tx.f_code)
    return tx.f_code if resumed is None else resumed.code


def _judge_recast(trace: _Trace, tx: Any, cast: Node, owner: Node | None) -> bool:
    """Leaves the finding, if there is one, on `cast`. Returns whether to skip the cast."""
    review = Review(trace.subscriber.policy)
    rule = review.policy.find(EmbeddingRecast)
    frames, kept = user_frames(cast.meta.get("stack_trace")), _kept_casts(tx)
    if rule is None or review.is_silenced(rule, frames) or kept.get(frames[0]) == _INTENDED:
        return False
    graphs = CapturedGraphs(tx.output)
    try:
        verdict = rule.check_cast(graphs.value(cast), graphs.value(owner) if owner else None, graphs.across)
    except Exception as error:
        log.debug("rule %s failed", rule.name, exc_info=True)
        review.failed(rule, frames[0], error)
        trace.subscriber.publish(review)
        return False
    if verdict is None:
        return False
    doubt = verdict.doubt or kept.get(frames[0])
    skips = doubt is None and review.may_fix(rule)
    done = verdict.description if skips else None
    review.found(rule, frames[0], verdict.problem, done=done, doubt=doubt, diff=verdict.diff)
    cast.meta[FINDINGS] = review.findings
    return skips


def _kept_casts(tx: Any) -> dict[Location, str]:
    """Casts that an earlier attempt skipped in vain, and why. Only the speculation log outlives a restart."""
    return vars(tx.speculation_log).setdefault("fixed_inductor_kept_casts", {})


def _restart_keeping(tx: Any, casts: list[Node], reason: str) -> NoReturn:
    _kept_casts(tx).update({user_frames(cast.meta.get("stack_trace"))[0]: reason for cast in casts})
    tx.speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis(restart_reason=f"fixed-inductor keeps a cast: {reason}")


def _create_node(original: Callable[..., Node], tracer: Any, *args: Any, **kwargs: Any) -> Node:
    node = original(tracer, *args, **kwargs)
    trace = getattr(tracer.output_graph, "fixed_inductor_trace", None)
    if trace is not None and trace.skipped.casts and (cast := trace.skipped.follow(node)):
        _restart_keeping(tracer.output_graph.root_tx, [cast], _INTENDED)
    return node


def _retry_on_failure(original: Callable[..., Any], tx: Any) -> Any:
    """Catches the uses of integers that `SkippedCasts` does not know."""
    try:
        return original(tx)
    except (torch._dynamo.exc.TorchRuntimeError, IndexError):  # torch 2.16 does not wrap an IndexError.
        if (trace := _trace_of(tx.output)) and trace.skipped.casts:
            _restart_keeping(tx, trace.skipped.casts, _FAILS)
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
    rule = trace.subscriber.policy.find(QuantStateCopy) if trace else None
    if trace is None or rule is None or trace.is_copying:
        return stock()
    review, frames = Review(trace.subscriber.policy), _frames(tx)
    if review.is_silenced(rule, frames):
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
    if not review.may_fix(rule):
        review.found(rule, frames[0], rule.untraced_problem, done=None)
        trace.subscriber.publish(review)
        return stock()
    for clone in clones:
        clone.meta[COPY] = clones[0].name
        clone.meta["stack_trace"] = "".join(frame.as_stack_entry() for frame in reversed(frames))
    return result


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


# Code that no backend gets to see.


def _compile_subgraph(original: Callable[..., Any], output_graph: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if trace := _trace_of(output_graph):
        _save_dtypes(trace, output_graph.root_tx)
    result = original(output_graph, tx, *args, **kwargs)
    reason = output_graph.compile_subgraph_reason
    if trace is not None and reason.graph_break:
        _publish_break(trace.subscriber, _innermost(reason.user_stack, _frames(tx)[0]), reason.reason)
    return result


def _run_frame(original: Callable[..., Any], tx: Any) -> Any:
    try:
        return original(tx)
    except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.SkipFrame) as error:
        trace = _trace_of(tx.output)
        if trace is not None and "No ops traced" not in str(error) and "no content" not in str(error):
            at = _innermost(getattr(error, "real_stack", None), _frames(tx)[0])
            _publish_break(trace.subscriber, at, f"{tx.f_code.co_name} runs eagerly: {error}")
        raise


def _compile_frame(original: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(code, *args, **kwargs)
    except Exception as error:
        subscriber = subscriber_of(args[4])
        if subscriber is not None and "recompile limit" in str(error).partition("\n")[0].lower():
            at = Location(code.co_filename, code.co_firstlineno)
            _publish_break(subscriber, at, f"{code.co_name} reached the recompile limit, and runs eagerly")
        raise


def _innermost(stack: Any, default: Location) -> Location:
    frames = [Location(frame.filename, frame.lineno) for frame in stack or ()]
    return user_frames("".join(frame.as_stack_entry() for frame in frames))[0] if frames else default


def _publish_break(subscriber: Subscriber, at: Location, reason: str) -> None:
    review = Review(subscriber.policy)
    review.skipped("graph break", at, reason.strip().partition("\n")[0])
    subscriber.publish(review)


#: The hooks, by what is off without them.
HOOKS = {
    EmbeddingRecast.name: [
        Hook("variables.tensor:TensorVariable.method_attr_dtype", "self tx", _read_dtype),
        Hook("variables.tensor:TensorVariable.call_method", "self tx name args kwargs", _call_method),
        Hook("variables.torch:TorchInGraphFunctionVariable.call_function", "self tx args kwargs", _call_torch),
        Hook("output_graph:SubgraphTracer.create_node", "self", _create_node),
        Hook("symbolic_convert:InstructionTranslator.run", "self", _retry_on_failure),
    ],
    QuantStateCopy.name: [
        Hook("variables.functions:UserFunctionVariable.call_function", "self tx args kwargs", _call_function),
        Hook("variables.builtin:BuiltinVariable.call_function", "self tx args kwargs", _call_function),
    ],
    "the list of graph breaks": [
        Hook("output_graph:OutputGraph.compile_subgraph", "self tx", _compile_subgraph),
        Hook("symbolic_convert:InstructionTranslator.run", "self", _run_frame),
        Hook("convert_frame:_compile", "code globals locals builtins closure compiler_fn", _compile_frame),
    ],
}


@cache
def install() -> None:
    for hooks in HOOKS.values():
        if all(hook.is_in_place for hook in hooks):
            for hook in hooks:
                hook.install()


def note_absence(subscriber: Subscriber, review: Review) -> None:
    """Records what this stage did not do for the graph being compiled."""
    for feature, hooks in HOOKS.items():
        if moved := [hook.path for hook in hooks if not hook.is_in_place]:
            reason = f"{feature} is off: torch {torch.__version__} has moved torch._dynamo.{moved[0]}"
            review.skipped("missing hook", Location(), reason)
    tx = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tx is None or subscriber_of(tx.output.compiler_fn) is not subscriber:
        reason = "torch.compile was not given this backend itself, so nothing ran during capture"
        review.skipped(
            "missing hook", Location(), f"{EmbeddingRecast.name} and {QuantStateCopy.name} are off: {reason}"
        )
