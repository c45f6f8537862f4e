"""What the card in hand can run, and whether there is a Triton to run it with."""

from collections.abc import Callable
from typing import Any

import torch
from torch.library import CustomOpDef, custom_op, triton_op
from torch.utils._triton import has_triton_package

#: torch brings the Triton that suits its build, and a build for the CPU brings none.
HAS_TRITON = has_triton_package()


def kernel_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """`triton_op`, or without Triton an opaque operator, since `triton_op` would log a warning at each import."""

    def opaque(fn: Callable[..., Any]) -> CustomOpDef:
        op = custom_op(name, fn, mutates_args=())
        op.register_fake(fn)
        return op

    return triton_op(name, mutates_args=()) if HAS_TRITON else opaque


def runs_triton(device: torch.device) -> bool:
    return HAS_TRITON and device.type == "cuda"


def triton_converts(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether Triton rounds float32 straight to `dtype` on `device`, which the kernels' exact bits rest on."""
    is_standard = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    # On 8.9 Triton rounds twice, through float16.
    return is_standard and runs_triton(device) and _nvidia_capability(device) >= (9, 0)


def has_little_shared_memory(device: torch.device) -> bool:
    """Whether a program may get only 64 KiB, as on AMD cards and on NVIDIA's before Ampere. Later ones give it 99."""
    return device.type == "cuda" and _nvidia_capability(device) < (8, 0)


def scales_rows(device: torch.device, second: torch.dtype, out: torch.dtype) -> bool:
    """Whether `torch._scaled_mm` takes a scale for each row, with a second operand and a result of these dtypes.

    Only cuBLAS writes other results than bfloat16. CUTLASS and hipBLASLt refuse them, or fill them with its bits.
    """
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
        return False
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    uses_cublas = _nvidia_capability(device) == (9, 0) and version >= (12, 9)
    results = (torch.bfloat16, torch.float16, torch.float32) if uses_cublas else (torch.bfloat16,)
    return second in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) and out in results


def _nvidia_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for an AMD card, which torch also calls "cuda", and numbers on a scale of its own."""
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
