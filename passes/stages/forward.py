"""Runs the rules on the graph before autograd, so that gradients follow every repair."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.passes.driver import Driver, log
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.stages import capture, graphs
from fixed_inductor.patterns.edits.functionalize import functionalize
from fixed_inductor.patterns.edits.lists import regroup
from fixed_inductor.patterns.graph.flow import Change, Flow


def run(gm: GraphModule, dialect: Forward, review: Review) -> None:
    for module, unread in list(_graphs(gm, ())):
        if (flow := graphs.read(module.graph, dialect, review, unread)) is not None and _rewrite(flow, review):
            flow.commit()
            _keep_results_distinct(module, unread, dialect)
            module.recompile()


def _rewrite(flow: Flow, review: Review) -> bool:
    """Rules match in-place arithmetic in its pure spelling, which is kept only if one of them makes a repair."""
    driver = Driver(review)
    copies, casts = capture.collect(flow, review)
    has_changed = any([*map(driver.announce, copies), *casts])
    respelling = _functionalized(flow)
    if any([*map(driver.announce, casts), driver.run(flow, graphs.checks(review))]):
        with flow.edit():
            regroup(flow)
        has_changed, respelling = True, None
    if review.policy.examine and review.probes:
        while review.probes:
            review.probes.pop().plant(flow, review.policy.examine)
        return True
    if respelling is not None:
        flow.revert(respelling)
    return has_changed


def _functionalized(flow: Flow) -> Change | None:
    try:
        with flow.edit() as change:
            functionalize(flow)
    except Exception:  # A tensor subclass may have only the in-place form of an op.
        log.debug("in-place ops stay as they are", exc_info=True)
        return None
    return change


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
