"""The backend behind the tools, which end with a summary."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fixed_inductor.backend import FixedInductor
from fixed_inductor.passes.review import Finding, Gap

_NOTHING_COMPILED = Gap("out of reach", "<unknown>", 0, "nothing was compiled, so no rule has run")


class Recorder(FixedInductor):
    """Counts its graphs: having been given none is a gap."""

    graphs = 0
    warns = False

    @property
    def not_analysed(self) -> list[Gap]:
        return super().not_analysed if self.graphs else [_NOTHING_COMPILED, *super().not_analysed]

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        self.graphs += 1
        return self._compile(gm, example_inputs, **settings)

    def _compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return super().__call__(gm, example_inputs, **settings)

    def _announce(self, item: Finding | Gap) -> None:
        if self.warns:
            super()._announce(item)
