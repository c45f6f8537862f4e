"""Runs the rules on the ATen joint graph, for the code that the forward stage could not see into."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fixed_inductor import lowering
from fixed_inductor.passes import coverage, kernel_stage
from fixed_inductor.passes.dialects import Joint, argument_of, is_transformed
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.rewrite import read, rewrite
from fixed_inductor.patterns.core.location import Location, user_frames
from fixed_inductor.patterns.core.out_of_place import has_pure_spelling
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import spelling_of
from fixed_inductor.patterns.core.writes import written


class JointStage:
    """The joint stage of one Dynamo graph. It has work only if `lines` is not empty."""

    def __init__(self, gm: GraphModule, policy: Policy) -> None:
        self.review = Review(policy)
        self.has_run = self.has_changed = False
        #: Only matches on these lines count. The forward stage has judged the others, with more to go on.
        self.lines = _lines(hidden := _hidden_nodes(gm))
        self._foreign = _lines(node for node in hidden if node.op.startswith("call") and _is_foreign(node))
        if self.lines:  # Cached code may call an op that this stage inserted in another process.
            for module in pkgutil.iter_modules(lowering.__path__):
                importlib.import_module(f"{lowering.__name__}.{module.name}")
        self.inputs = [argument_of(node) for node in gm.graph.find_nodes(op="placeholder") if self.lines]

    def __call__(self, graph: Graph) -> None:
        self.has_run = True
        if not self.lines or (flow := read(graph, Joint(graph, self.inputs), self.review)) is None:
            return
        with unset_fake_temporarily():  # Rules read the real values of inputs.
            self.has_changed |= rewrite(flow, self.review, self._was_hidden)
        flow.commit()
        if graph.owning_module is not None:
            known = len(self.review.findings)
            kernel_stage.run(graph.owning_module, self.review)
            self.has_changed |= any(finding.fixed for finding in self.review.findings[known:])
        coverage.note_opaque_ops(flow, self.review)

    def _was_hidden(self, value: Value) -> bool:
        """Also true close behind a custom op, whose decomposition may hold the first half of a match."""
        sources = (source for source in value.ancestors(12) if source.op != "input") if self._foreign else ()
        return value.frames[0] in self.lines or any(source.frames[0] in self._foreign for source in sources)

    def run_alone(self, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        """Traces the joint graph and runs on it, with no code generation."""

        def finish(joint: GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
            for module in joint.modules():
                if isinstance(module, GraphModule):
                    self(module.graph)
            raise _Finished

        importlib.import_module("torch._inductor.compile_fx")  # Some decompositions use what only it imports.
        trace = aot_autograd(fw_compiler=finish, partition_fn=finish, decompositions=select_decomp_table())
        with contextlib.suppress(_Finished), torch._functorch.config.patch(enable_autograd_cache=False):
            trace(gm, example_inputs)


class _Finished(Exception):
    pass


def _lines(nodes: Iterable[Node]) -> set[Location]:
    return {user_frames(node.stack_trace)[0] for node in nodes if node.stack_trace}


def _hidden_nodes(gm: GraphModule) -> list[Node]:
    hidden: list[Node] = []
    for module in gm.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.autograd_function_apply:  # It saves values for its backward.
                hidden += getattr(module, node.args[1].target).graph.nodes
            elif node.op.startswith("call") and (_reads_wrapper(node) or _is_foreign(node) or _writes_input(node)):
                hidden.append(node)
    return hidden


def _reads_wrapper(node: Node) -> bool:
    """What an op does to a wrapper subclass, or under `vmap`, shows only in the joint graph."""
    examples = (source.meta.get("example_value") for source in node.all_input_nodes)
    return any(is_traceable_wrapper_subclass(example) or is_transformed(example) for example in examples)


def _writes_input(node: Node) -> bool:
    """Arithmetic in place on an input, which the forward stage has no pure spelling for."""
    return has_pure_spelling(node) and any(target.op == "placeholder" for target in written(node))


def _is_foreign(node: Node) -> bool:
    """A custom op, or a function that Dynamo put in the graph without tracing it."""
    spelling = spelling_of(node.target)
    return "::" in spelling or "." in spelling
