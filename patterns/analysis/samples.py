"""What the inputs hold in the call being compiled. Nothing else reads real data.

An answer may prompt a repair that is right for all values. If it decides more than that, it must be guarded: the
program is then compiled again when a tensor is replaced or written, and the answer changes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fixed_inductor.patterns import ops
from fixed_inductor.patterns.analysis.constants import folded
from fixed_inductor.patterns.analysis.paths import is_mask, origin
from fixed_inductor.patterns.value import Value, hint

_ALIASING = (ops.VIEW, ops.CAST, ops.BITCAST)

Answer = TypeVar("Answer", bound=Hashable)


class _Window(NamedTuple):
    """Where a view lies in an input."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Sample:
    """A question about some inputs. `Program.samples` maps each that was asked to its answer."""

    question: Callable[..., Hashable]
    #: The inputs, by the expressions that reach them in the user's program.
    names: tuple[str, ...]
    windows: tuple[_Window | None, ...]
    is_guarded: bool

    def ask(self, *inputs: Tensor) -> Any:
        views = (
            x if window is None else x.as_strided(window.shape, window.strides, x.storage_offset() + window.offset)
            for x, window in zip(inputs, self.windows, strict=True)
        )
        return self.question(*views)


def sample(question: Callable[..., Answer], *values: Value, guard: bool = False) -> Answer | None:
    """`question` applied to the data of `values`. None unless each is an input that has data, or a view of one."""
    names, windows, tensors = [], [], []
    for value in values:
        whole = origin(value, lambda step: step.op in _ALIASING)
        is_view = whole.tensor is not None and value.storage == whole.storage
        if whole.input is None or whole.input.data is None or not is_view:
            return None
        if whole.example.itemsize != value.example.itemsize:
            return None
        names.append(whole.input.name)
        windows.append(None if value is whole else _Window(value.shape, value.strides, value.offset - whole.offset))
        tensors.append(whole.input.data)
    asked, log = Sample(question, tuple(names), tuple(windows), guard), values[0].flow.samples
    if asked not in log:
        log[asked] = asked.ask(*tensors)
    answer: Answer = log[asked]
    return answer


def sampled_value(value: Value) -> float | None:
    """Like `literal`, but a scalar input or a size counts as its value in the call being compiled."""
    return folded(value, _scalar)


def _scalar(leaf: Value) -> object:
    return sample(Tensor.item, leaf) if leaf.op is ops.INPUT and leaf.numel == 1 else hint(leaf.example)


def sampled_scale(value: Value) -> float | None:
    """The scalar that a multiplication or a division scales its other operand by."""
    if value.op is ops.MUL:
        return sampled_value(value.operands[1]) or sampled_value(value.operand)
    divisor = sampled_value(value.operands[1]) if value.op is ops.DIV else None
    return 1 / divisor if divisor else None


def looks_like_mask(value: Value) -> bool:
    """A mask, or an argument that holds only zeros and ones in the call being compiled."""
    source = origin(value, lambda step: step.op in (ops.VIEW, ops.CAST))
    is_argument = source.input is not None and not source.input.is_state
    return is_mask(value) or (is_argument and bool(sample(_holds_flags, source)))


def _holds_flags(x: Tensor) -> bool:
    return bool(torch.logical_or(x == 0, x == 1).all())
