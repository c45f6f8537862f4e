"""Reads the graphs that Dynamo has built so far, as one data flow."""

from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from fixed_inductor.passes.dialects import Forward
from fixed_inductor.patterns.core.flow import Flow
from fixed_inductor.patterns.core.value import Value


class CapturedGraphs:
    def __init__(self, output_graph: Any) -> None:
        self._output_graph = output_graph
        self._flows: dict[Graph, Flow] = {}
        self._calls: dict[Graph, Value] = {}
        self.dialect = Forward(output_graph.root_tracer.graph)

    def value(self, node: Node) -> Value:
        if node.graph not in self._flows:
            self._flows[node.graph] = Flow(node.graph, self.dialect)
        return self._flows[node.graph].value(node)

    def across(self, value: Value) -> list[Value]:
        """Follows a result into the checkpoint or `autograd.Function` that made it, and an input back out."""
        if value.op == "input" and (call := self._calls.get(value.node.graph)):
            return [operand for operand in call.operands if operand.example is value.example]
        if value.op != "getitem" or not value.operand.operands or value.operand.operand.node.op != "get_attr":
            return []
        call = value.operand
        body = self._output_graph.nn_modules.get(call.operand.node.target)
        if not isinstance(body, GraphModule):
            return []
        self._calls[body.graph] = call
        result = tree_leaves(body.graph.output_node().args)[value.option("index")]
        return [self.value(result)] if isinstance(result, Node) else []
