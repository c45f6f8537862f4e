import itertools

import fp8_support
import pytest
import torch
from fp8_support import DEVICES, assert_equal, assert_same_bits

from fixed_inductor.lowering.block_formats import FORMATS
from fixed_inductor.lowering.quantized_tensor import QuantizedTensor, quantize

device = fp8_support.device

LAYOUTS = {
    "rows": {"rowwise": True, "columnwise": False},
    "columns": {"rowwise": False, "columnwise": True},
    "both": {"rowwise": True, "columnwise": True},
}


def assert_same(actual, expected):
    for name in ("rowwise", "columnwise"):
        for got, wanted in zip(getattr(actual, name) or (), getattr(expected, name) or (), strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("shape", [(200,), (3, 50, 161)], ids=str)
def test_dequantize_is_within_half_a_step(format, layouts, shape):
    x = torch.randn(shape)
    quantized = quantize(x, format, **LAYOUTS[layouts])
    assert (quantized.shape, quantized.dtype) == (shape, torch.float8_e4m3fn)
    torch.testing.assert_close(quantized.dequantize(), x, rtol=2**-4, atol=2**-9 * x.abs().max().item() / 448)


def test_an_absent_layout_cannot_be_read():
    with pytest.raises(ValueError, match="no column-wise layout"):
        quantize(torch.ones(4)).dequantize(columnwise=True)
    with pytest.raises(ValueError, match="ask for the row-wise layout"):
        quantize(torch.ones(4), rowwise=False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("before", "after"), list(itertools.product(LAYOUTS, repeat=2)))
def test_update_reuses_allocates_and_drops(device, format, before, after):
    old, new = torch.randn(2, 3, 11, 40, device=device).bfloat16()
    quantized = quantize(old, format, **LAYOUTS[before])
    buffers = {name: getattr(quantized, name) for name in LAYOUTS[before]}
    assert quantized.update_(new, **LAYOUTS[after]) is quantized
    assert_same(quantized, quantize(new, format, **LAYOUTS[after]))
    for name, layout in buffers.items():
        if LAYOUTS[before][name] and LAYOUTS[after][name]:
            assert getattr(quantized, name) is layout


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_update_keeps_the_layouts_by_default(layouts):
    old, new = torch.randn(2, 8, 16)
    assert_same(quantize(old, **LAYOUTS[layouts]).update_(new), quantize(new, **LAYOUTS[layouts]))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("new", [torch.ones(16, 8), torch.ones(2, 4, 16), torch.ones(8, 16, dtype=torch.int32)])
def test_a_refused_update_changes_nothing(layouts, new):
    x = torch.randn(8, 16)
    quantized = quantize(x, **LAYOUTS[layouts])
    with pytest.raises((ValueError, TypeError), match=r"cannot update a tensor of shape \(8, 16\)|floating-point"):
        quantized.update_(new, rowwise=False, columnwise=True)
    assert_same(quantized, quantize(x, **LAYOUTS[layouts]))


def test_one_wrong_buffer_stops_every_write(device):
    x = torch.randn(8, 16, device=device)
    mixed = QuantizedTensor("1x128", quantize(x).rowwise, quantize(x[:4], columnwise=True).columnwise)
    with pytest.raises(ValueError, match=r"expected codes of shape \(16, 8\)"):
        mixed.update_(2 * x)
    assert_equal(mixed.dequantize(), quantize(x).dequantize())


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_update_compiles_whole(where, format):
    old, new = torch.randn(2, 150, 161, device=where)
    quantized = quantize(old, format)
    addresses = [buffer.data_ptr() for buffer in quantized.rowwise]
    torch.compile(lambda q, x: q.update_(x, columnwise=True), fullgraph=True)(quantized, new)
    assert_same(quantized, quantize(new, format, columnwise=True))
    assert [buffer.data_ptr() for buffer in quantized.rowwise] == addresses
    torch.compile(lambda q, x: q.update_(x, rowwise=False), fullgraph=True)(quantized, old)
    assert_same(quantized, quantize(old, format, **LAYOUTS["columns"]))


@pytest.mark.gpu
def test_update_under_cuda_graphs():
    quantized = quantize(torch.zeros(256, 128, device="cuda"), columnwise=True)
    for buffer in (*quantized.rowwise, *quantized.columnwise):
        torch._dynamo.mark_static_address(buffer)
    update = torch.compile(lambda q, x: q.update_(x), fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(4, 256, 128, device="cuda"):
        assert_same(update(quantized, x), quantize(x, columnwise=True))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("format", ["1x128", "mxfp8"])
def test_traces_inside_an_autograd_function(where, format):
    class RoundTrip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return quantize(x, format).dequantize()

        @staticmethod
        def backward(ctx, grad):
            return quantize(grad, format, columnwise=True).dequantize(columnwise=True)

    x, grad = torch.randn(3, 50, 161, device=where, requires_grad=True), torch.randn(3, 50, 161, device=where)
    out = torch.compile(lambda x: RoundTrip.apply(x), fullgraph=True)(x)
    out.backward(grad)
    assert_equal(out, quantize(x, format).dequantize())
    assert_equal(x.grad, quantize(grad, format, **LAYOUTS["columns"]).dequantize())
