"""The repaired program as ATen ops that run one at a time, where a dispatch mode sees each of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import default_partition
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule

from fixed_inductor.passes.pipeline import Pipeline


class ReferencePipeline(Pipeline):
    """Makes the repairs of every stage, and generates no code."""

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        stage = self._before_autograd(gm)

        def repaired(joint: GraphModule) -> GraphModule:
            for module in joint.modules():
                if isinstance(module, GraphModule):
                    stage(module.graph)
                    module.recompile()
            return joint

        trace = aot_autograd(
            fw_compiler=boxed_nop,
            inference_compiler=lambda graph, inputs: boxed_nop(repaired(graph), inputs),
            partition_fn=lambda joint, *args, **kwargs: default_partition(repaired(joint), *args, **kwargs),
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return trace(gm, example_inputs)
