"""One result of one op, with all that is needed to judge it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fixed_inductor.measure.deviation import Deviation, deviation
from fixed_inductor.measure.sanitizer.events import Site
from fixed_inductor.measure.sanitizer.operators import Operator
from fixed_inductor.measure.sanitizer.shadows import Shadow


@dataclass(eq=False)
class Operand:
    #: The program's tensor. If the op writes to it, `before` is a copy, and otherwise the same.
    tensor: Tensor
    before: Tensor
    shadow: Shadow | None
    #: Its shadow's values, if it has any.
    twin: Tensor | None

    @property
    def exact(self) -> Tensor:
        return self.before if self.twin is None else self.twin

    @property
    def error(self) -> float:
        """That of its whole storage, which is known already."""
        return self.shadow.deviation.error if self.shadow and not self.shadow.is_statistic else 0.0

    @cached_property
    def deviation(self) -> Deviation:
        return deviation(self.before, self.exact)


@dataclass
class Step:
    op: Operator
    site: Site
    is_derived: bool
    arguments: dict[str, Any]
    operands: list[Operand]
    result: Tensor
    #: None if the op has no float64 form.
    exact: Tensor | None
    #: Computes the result in float64 from the program's own operands, which leaves only this op's rounding out.
    recompute: Callable[[], Tensor | None]
    is_written: bool
    is_shadowed: bool

    @cached_property
    def deviation(self) -> Deviation:
        return deviation(self.result, self.result if self.exact is None else self.exact)

    @cached_property
    def local(self) -> Tensor | None:
        return self.recompute() if any(x.twin is not None for x in self.operands) else self.exact

    @property
    def inherited_error(self) -> float:
        return max((x.error for x in self.operands), default=0.0)

    @property
    def worst(self) -> Shadow | None:
        """The shadow of the operand with the largest error, if any has one."""
        return max(self.operands, key=lambda x: x.error).shadow if self.inherited_error else None

    @property
    def inherited_origin(self) -> Site:
        return self.worst.origin if self.worst else self.site
