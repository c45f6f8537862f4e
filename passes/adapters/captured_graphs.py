"""Reads the graphs that Dynamo has built so far, as one data flow."""

from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.patterns import ops
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.graph.node_value import NodeValue
from fixed_inductor.patterns.value import Value


class CapturedGraphs:
    def __init__(self, output_graph: Any) -> None:
        self._output_graph = output_graph
        self._flows: dict[Graph, Flow] = {}
        self._calls: dict[Graph, Value] = {}
        self._samples: dict[Any, Any] = {}
        self.dialect = Forward(output_graph.root_tracer.graph)

    def value(self, node: Node) -> NodeValue:
        if node.graph not in self._flows:
            self._flows[node.graph] = Flow(node.graph, self.dialect)
            self._flows[node.graph].samples = self._samples
        return self._flows[node.graph].value(node)

    def across(self, value: Value) -> list[Value]:
        """Follows a result into the checkpoint or `autograd.Function` that made it, and an input back out."""
        if value.op is ops.INPUT and (call := self._calls.get(value.position.graph)):
            return [operand for operand in call.operands if operand.example is value.example]
        if value.op is not ops.GETITEM or not value.operand.operands:
            return []
        call, callee = value.operand, value.operand.operand
        body = self._output_graph.nn_modules.get(callee.target) if callee.op is ops.INPUT else None
        if not isinstance(body, GraphModule):
            return []
        self._calls[body.graph] = call
        result = tree_leaves(body.graph.output_node().args)[value.option("index")]
        return [self.value(result)] if isinstance(result, Node) else []
