"""Runs the rules on the graph before autograd, so that gradients follow every repair."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fixed_inductor.passes.capture_stage import COPY, FINDINGS
from fixed_inductor.passes.dialects import Forward
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.rewrite import act, log, read, rewrite
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.out_of_place import respell_writes
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.quant_state_copy import QuantStateCopy


def run(gm: GraphModule, dialect: Forward, review: Review) -> None:
    for module, unread in list(_graphs(gm, ())):
        if (flow := read(module.graph, dialect, review, unread)) is None:
            continue
        has_changed = _finish_capture(flow, review)
        if _rewrite_out_of_place(flow, review) or has_changed:
            flow.commit()
            _keep_results_distinct(module, unread, dialect)
            module.recompile()


def _rewrite_out_of_place(flow: Flow, review: Review) -> bool:
    """Rules match in-place arithmetic in its pure spelling, which is kept only if one of them makes a repair."""
    try:
        with flow.edit() as respelling:
            respell_writes(flow)
    except Exception:  # A tensor subclass may have only the in-place form of an op.
        log.debug("in-place ops stay as they are", exc_info=True)
        return rewrite(flow, review)
    if not (has_changed := rewrite(flow, review)):
        flow.revert(respelling)
    return has_changed


def _keep_results_distinct(gm: GraphModule, unread: Collection[int], dialect: Forward) -> None:
    """An `autograd.Function` that returns one tensor twice drops a gradient, and a repair may merge two values."""
    output = gm.graph.output_node()
    results, structure = tree_flatten(output.args)
    for index in unread:
        if isinstance(result := results[index], Node) and isinstance(dialect.example(result), torch.Tensor):
            with gm.graph.inserting_before(output):
                results[index] = gm.graph.call_function(torch.ops.aten.clone.default, (result,))
            dialect.annotate(results[index], dialect.evaluate(results[index]), like=result)
    output.args = tree_unflatten(results, structure)


def _finish_capture(flow: Flow, review: Review) -> bool:
    """Collects what the capture stage left on the nodes. Only now is it known which copies were needed."""
    copies: dict[object, list[Value]] = defaultdict(list)
    changed = False
    for node in flow.graph.nodes:
        findings = node.meta.pop(FINDINGS, ())
        review.findings += findings
        changed |= any(finding.fixed for finding in findings)
        if COPY in node.meta:
            copies[node.meta.pop(COPY)].append(flow.value(node))
    rule = review.policy.find(QuantStateCopy)
    for clones in copies.values():
        if rule is not None:
            changed |= act(rule, clones[0], rule.check_copy(clones), review)
    return changed


def _graphs(gm: GraphModule, unread: Collection[int]) -> Iterator[tuple[GraphModule, Collection[int]]]:
    """`gm` and its subgraphs, each with the positions of the results that nothing reads."""
    yield gm, unread
    references: dict[GraphModule, list[Node]] = defaultdict(list)
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(child := operator.attrgetter(node.target)(gm), GraphModule):
            references[child].append(node)
    for child, nodes in references.items():
        calls = [(call, call.args.index(node)) for node in nodes for call in node.users if node in call.args]
        yield from _graphs(child, _unread_results(child, *calls[0]) if len(calls) == 1 else ())


def _unread_results(child: GraphModule, call: Node, position: int) -> Collection[int]:
    hops = torch.ops.higher_order
    results: Any = child.graph.output_node().args[0]
    if call.target is hops.autograd_function_apply and position == 0:
        results = results[0]  # The rest is what was saved for backward.
    elif getattr(call.target, "__name__", None) not in ("tag_activation_checkpoint", "wrap", "invoke_subgraph"):
        return ()
    if not all(user.target is operator.getitem for user in call.users):
        return ()
    read = {user.args[1] for user in call.users if user.users}
    return {index for index in range(len(tree_leaves(results))) if index not in read}
