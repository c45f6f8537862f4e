"""The outputs and gradients of one pass, by name, and their distance from those of another."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from fixed_inductor.measure.comparison import Measurement
from fixed_inductor.measure.deviation import deviation
from fixed_inductor.measure.metrics import count_non_finite, error_and_size, relative_error

#: How a model's result names its loss: as a key, or as a field.
_LOSS = ("['loss']", ".loss")


@dataclass(frozen=True)
class Results:
    outputs: dict[str, Tensor]
    #: A tensor that got no gradient is left out.
    gradients: dict[str, Tensor]

    def as_reference(self, exact: Callable[[Tensor], Tensor]) -> "Results":
        """Takes the tensors out of this object one by one, so that the memory of each is free for the next."""
        outputs, gradients = (
            {name: _stored(group.pop(name), exact) for name in list(group)} for group in (self.outputs, self.gradients)
        )
        return Results(outputs, gradients)

    def measured(self, name: str, want: "Results | None") -> Measurement:
        if want is None or len(want.outputs) != len(self.outputs):
            values = (*self.outputs.values(), *self.gradients.values())
            return Measurement(name, non_finite=sum(count_non_finite(_real(x), None) for x in values))
        outputs = {
            key: (_real(got), x) for (key, got), x in zip(self.outputs.items(), want.outputs.values(), strict=True)
        }
        gradients = {
            key: _gradients(self.gradients.get(key), want.gradients.get(key)) for key in self.gradients | want.gradients
        }
        errors = {key: relative_error([error_and_size(*pair)]) for key, pair in outputs.items()}
        norms = {key: error_and_size(*pair) for key, pair in gradients.items()}
        return Measurement(
            name,
            output_error=max(errors.values(), default=None),
            # Together, because a gradient that is zero but for rounding has no relative error of its own.
            gradient_error=relative_error(norms.values()) if norms else None,
            non_finite=sum(count_non_finite(*pair) for pair in (*outputs.values(), *gradients.values())),
            worst_output=_worst(errors),
            worst_gradient=_worst({key: error for key, (error, _) in norms.items()}),
        )


def named_tensors(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors and numbers in tuples, lists, dicts and dataclasses, each with the expression that reaches it."""
    for path, leaf in tree_leaves_with_path(tree):
        here = name + keystr(path)
        if isinstance(leaf, Tensor):
            yield here, leaf
        elif isinstance(leaf, int | float):
            yield here, torch.tensor(leaf, dtype=torch.float64)
        elif dataclasses.is_dataclass(leaf):
            for field in dataclasses.fields(leaf):
                yield from named_tensors(getattr(leaf, field.name), f"{here}.{field.name}")


def to_differentiate(outputs: dict[str, Tensor]) -> list[Tensor]:
    """The one that is named as a loss, or else the scalars, or else all that require a gradient."""
    tracked = {name: x for name, x in outputs.items() if x.requires_grad}
    losses = [x for name, x in tracked.items() if name.endswith(_LOSS) and x.numel() == 1]
    return losses or [x for x in tracked.values() if x.dim() == 0] or list(tracked.values())


def upstream_gradient(output: Tensor) -> Tensor:
    """1 for a loss. Otherwise uneven, so that a wrong gradient cannot cancel, and exact in bf16 and fp16."""
    if output.numel() == 1:
        return torch.ones_like(output)
    generator = torch.Generator(output.device).manual_seed(0)
    steps = torch.empty(output.shape, dtype=torch.uint8, device=output.device).random_(generator=generator)
    return steps.to(output.dtype).div_(256)


def _stored(x: Tensor, exact: Callable[[Tensor], Tensor]) -> Tensor:
    """On the host. Float32 takes half the memory, and serves if its error is a thousandth of that of the dtype."""
    wide = _real(exact(x))
    if x.dtype in (torch.float16, torch.bfloat16):
        narrow = wide.float()
        if deviation(narrow, wide).error < torch.finfo(x.dtype).eps / 1000:
            return narrow.cpu()
    return wide.to("cpu", copy=True)


def _real(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _gradients(got: Tensor | None, want: Tensor | None) -> tuple[Tensor, Tensor]:
    """A missing gradient counts as zero."""
    if got is None:
        assert want is not None
        return torch.zeros(()).expand(want.shape), want
    return (got := _real(got)), torch.zeros(()).expand(got.shape) if want is None else want


def _worst(errors: dict[str, float]) -> str | None:
    return max(errors, key=errors.__getitem__) if any(errors.values()) else None
