"""Exact FP8 rounding, and a fixture that runs a test on each implementation of the FP8 operators."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from fixed_inductor.lowering import blockwise, requantize
from fixed_inductor.lowering.kernels import requantize as requantize_kernel

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def nearest(values, dtype):
    """Round to nearest even and saturate, by searching the table of codes in float64 with no cast to FP8."""
    table = every_code(dtype)[:128].double()
    table = table[table.isfinite()]
    midpoints = (table[:-1] + table[1:]) / 2
    magnitude = values.double().abs().contiguous()
    below, above = torch.bucketize(magnitude, midpoints), torch.bucketize(magnitude, midpoints, right=True)
    rounded = table[torch.where(below % 2 == 0, below, above)].copysign(values)
    return torch.where(values.isnan(), torch.nan, rounded)


def assert_equal(actual, expected):
    """Equal values, with any NaN equal to any other."""
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    integer = torch.uint8 if actual.itemsize == 1 else torch.int32
    assert torch.equal(actual.view(integer).cpu(), expected.view(integer).cpu())


@pytest.fixture(params=["aten", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The device to put inputs on. Under "interpreter" the Triton kernels serve CPU tensors."""
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the kernels are compiled, not interpreted, on a machine with a GPU")
        for module in (blockwise, requantize):
            monkeypatch.setattr(module, "triton_converts", lambda dtype, device: dtype in (E4M3, E5M2))
        monkeypatch.setattr(requantize_kernel, "wrap_triton", lambda kernel: kernel)
        monkeypatch.setattr(interpreter, "_convert_float", _convert_as_hardware_does)
    with np.errstate(all="ignore"):
        yield "cuda" if request.param == "cuda" else "cpu"


def _convert_as_hardware_does(data, source, target, rounding_mode):
    """The interpreter's own conversion rounds ties up, loses carries and has no NaN, so it cannot check bits."""
    dtypes = {tl.float32: torch.float32, tl.bfloat16: torch.bfloat16, tl.float8e4nv: E4M3, tl.float8e5: E5M2}
    values = torch.frombuffer(bytearray(data.tobytes()), dtype=dtypes[source]).float()
    if target.is_fp8():
        limit = torch.finfo(dtypes[target]).max
        values = values.clamp(-limit, limit)
    converted = values.to(dtypes[target]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)
