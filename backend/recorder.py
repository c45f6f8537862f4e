"""The backend behind the tools, which end with a summary. It neither warns of findings nor raises."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fixed_inductor.base import BaseBackend
from fixed_inductor.passes.review import Gap

NOTHING_COMPILED = Gap("out of reach", "<unknown>", 0, "nothing was compiled, so no rule has run")


class Recorder(BaseBackend):
    """Counts its graphs: having been given none is a gap."""

    graphs = 0

    @property
    def not_analysed(self) -> list[Gap]:
        return super().not_analysed if self.graphs else [NOTHING_COMPILED, *super().not_analysed]

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        self.graphs += 1
        return super().__call__(gm, example_inputs, **settings)
