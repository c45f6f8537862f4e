"""What the tests share beyond `fixed_inductor.testing`."""

import pytest
import torch

from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.patterns.graph.flow import Flow


def cases(table, names="program"):
    """Parametrizes a test by a dict's values, with its keys as ids."""
    return pytest.mark.parametrize(names, table.values(), ids=table)


class _Annotate(torch.fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = result = super().run_node(node)
        return result


def flow_of(program, *inputs):
    """The program's data flow, with real tensors as examples. It is a hundred times as quick as Dynamo."""
    gm = torch.fx.symbolic_trace(program)
    _Annotate(gm, garbage_collect_values=False).run(*inputs)
    return Flow(gm.graph, Forward(gm.graph))


def result_of(flow):
    return flow.value(flow.graph.output_node()).operand


def first(flow, op):
    return next(value for value in flow if value.op == op)
