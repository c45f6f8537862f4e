"""Runs the forward and kernel stages on an exported program, which no backend is called for."""

import copy
import dataclasses
from collections.abc import Iterator

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fixed_inductor.passes.adapters.dialects import Exported, describe_input
from fixed_inductor.passes.review import Review
from fixed_inductor.passes.stages import forward, graphs, kernel
from fixed_inductor.patterns.graph.flow import Flow
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import Input


def run(program: ExportedProgram, review: Review) -> ExportedProgram:
    """Returns a repaired program, which shares its weights with `program`."""
    gm, signature = copy.deepcopy(program.graph_module), copy.deepcopy(program.graph_signature)
    for copied, original in zip(gm.graph.nodes, program.graph.nodes, strict=True):
        copied.name = original.name  # Copying renames a node that shadows a builtin, and the signature holds names.
    dialect = Exported(gm.graph, dict(_inputs(program)))
    forward.run(gm, dialect, review)
    kernel.run(gm, review)
    gm.recompile()

    graphs.note_opaque_ops(Flow(gm.graph, dialect), review)
    for rule in (rule for rule in review.policy.rules if rule.subscribes):
        review.skipped(
            "out of reach", Location(), f"{rule.name} acts during capture, which is over once a program is exported"
        )
    for spec, result in zip(signature.output_specs, tree_leaves(gm.graph.output_node().args), strict=True):
        if isinstance(result, Node):
            spec.arg.name = result.name
    return program._update(gm, signature)


def _inputs(program: ExportedProgram) -> Iterator[tuple[str, Input]]:
    state = {**program.state_dict, **program.constants}
    arguments = iter(tree_leaves(program.example_inputs))
    for spec in program.graph_signature.input_specs:
        is_state = spec.kind != InputKind.USER_INPUT
        data = state.get(spec.target or "") if is_state else next(arguments, None)
        described = describe_input(spec.target or spec.arg.name, data)
        yield spec.arg.name, dataclasses.replace(described, is_state=is_state)
