"""An expression of a Triton kernel as a `Value`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fixed_inductor.patterns.kernels.source import Site
from fixed_inductor.patterns.location import Location
from fixed_inductor.patterns.value import Call, Input, Program, Value

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_DTYPES |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz, "int1": torch.bool}
_DTYPES |= {"fp8e5": torch.float8_e5m2, "fp8e5b16": torch.float8_e5m2fnuz}
_DTYPES |= {f"{u}int{bits}": getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)}

#: The shape of a block whose rank is not known.
UNKNOWN_SHAPE = (-1,) * 9


@dataclass(frozen=True)
class Constant:
    """What is known when the kernel is compiled: a number, a dtype, a module or a function."""

    value: object


class KernelValue(Value):
    """What one expression computes, in one call of its function. A block is a tensor, and a constant a number."""

    def __init__(self, kernel: Program, call: Call, index: int, site: Site | None = None) -> None:
        self.flow, self.call, self._index, self.site = kernel, call, index, site
        #: Triton's type of an element, which may be a pointer. None where it is not known, and for constants.
        self.type: Any = None
        self.block: tuple[int, ...] = ()
        self.constant: Constant | None = None
        #: For an argument: its name, and its value if that is an integer that the graph fixes.
        self.parameter: str | None = None
        self.integer: int | None = None
        #: The expression that names its dtype, where the source has one.
        self.dtype_site: Site | None = None
        #: The expression whose type it takes, for a sum that names none.
        self.operand_site: Site | None = None
        #: Values with one number are computed alike, and differ at most in shape.
        self.number = 0
        self.readers: list[KernelValue] = []
        #: The reads of its `.dtype`.
        self.type_readers: list[KernelValue] = []
        #: The kernel's `def`, and the lines that launch it.
        self.outer_frames: list[Location] = []

    @property
    def inputs(self) -> list[KernelValue]:
        return [operand.argument for operand in self.call.operands]

    @property
    def known(self) -> object:
        """The constant, or None if this is not one."""
        return self.constant.value if self.constant else None

    @property
    def is_pointer(self) -> bool:
        return self.type is not None and bool(self.type.is_ptr())

    @property
    def operands(self) -> list[Value]:
        return [*self.inputs]

    @property
    def users(self) -> list[Value]:
        return [*self.readers]

    def is_computed_like(self, other: Value) -> bool:
        return isinstance(other, KernelValue) and self.number == other.number

    @property
    def is_in_source(self) -> bool:
        return self.site is not None

    @property
    def example(self) -> Any:
        return self.known if self.constant else self.integer

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(str(self.type))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.block

    @property
    def position(self) -> int:
        return self._index

    @property
    def input(self) -> Input | None:
        return None if self.parameter is None else Input(self.parameter, None)

    @property
    def frames(self) -> list[Location]:
        sites = [self.dtype_site, self.site, *(self.site.frame.callers if self.site else ())]
        return [*(site.location for site in sites if site), *self.outer_frames]


def in_kernel(values: Iterable[Value]) -> list[KernelValue]:
    found = list(values)
    if strays := [value for value in found if not isinstance(value, KernelValue)]:
        raise TypeError(f"expected a value of a Triton kernel, not {strays[0]!r}")
    return [value for value in found if isinstance(value, KernelValue)]
