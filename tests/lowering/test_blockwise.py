import itertools

import fp8_support
import pytest
import torch
from fp8_support import DEVICES, E4M3, E5M2, assert_equal, assert_same_bits, nearest
from torchao.prototype.blockwise_fp8_training import kernels as torchao_blockwise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from fixed_inductor.lowering.block_formats import FORMATS, Layout
from fixed_inductor.lowering.blockwise import quantize_blockwise
from fixed_inductor.lowering.layouts import declared_layouts
from fixed_inductor.lowering.quantized_tensor import QuantizedTensor, quantize

device = fp8_support.device

OP = torch.ops.fixed_inductor.quantize_blockwise.default
every_format = pytest.mark.parametrize("format", FORMATS)


def sample(*shape, dtype=torch.bfloat16):
    """Values whose size varies by row and by column, so that a scale taken from the wrong block shows."""
    return (torch.randn(shape) * torch.randn(shape[-1]).exp() * torch.randn(*shape[:-1], 1).exp()).to(dtype)


def reference(matrix, format, dtype):
    """The row-wise layout, one band of blocks at a time, in float64 with each rounding spelled out."""
    rows, columns, _ = FORMATS[format]
    limit = torch.finfo(dtype).max
    codes, scales = [], []
    for band in matrix.float().double().split(columns, 1):
        amax = torch.stack([block.abs().max() for block in band.split(rows)])
        if format == "mxfp8":
            multiplier = 2 ** -(amax / limit).log2().ceil().clamp(min=-127)
        else:
            multiplier = (limit / amax.float().clamp(min=1e-12).double()).float().double()
        codes.append(nearest((band * multiplier.repeat_interleave(rows)[: len(band), None]).float(), dtype))
        scales.append(127 - multiplier.log2().round() if format == "mxfp8" else (1 / multiplier).float())
    return torch.cat(codes, 1), torch.stack(scales, 1)


def assert_matches_reference(outputs, x, format, dtype=E4M3):
    matrix = x.cpu().reshape(-1, x.shape[-1])
    assert outputs[0].shape == x.shape and outputs[2].shape == x.movedim(-1, 0).shape
    for (codes, scales), source in [(outputs[:2], matrix), (outputs[2:], matrix.T)]:
        assert (codes.dtype, scales.dtype) == (dtype, FORMATS[format].scale_dtype)
        expected_codes, expected_scales = reference(source, format, dtype)
        assert_equal(codes.view(source.shape), expected_codes)
        assert_equal(scales, expected_scales)


@every_format
@pytest.mark.parametrize("shape", [(256, 128), (130, 1161), (3, 50, 40), (1, 1), (200,)], ids=str)
def test_shapes(device, format, shape):
    x = sample(*shape).to(device)
    assert_matches_reference(quantize_blockwise(x, format, E4M3, True, True), x, format)


@every_format
@pytest.mark.parametrize(
    ("source", "dtype"),
    [(torch.float32, E4M3), (torch.float16, E5M2), (torch.float64, E5M2), (torch.float32, torch.float8_e4m3fnuz)],
    ids=str,
)
def test_types(device, format, source, dtype):
    x = sample(48, 144, dtype=source).to(device)
    assert_matches_reference(quantize_blockwise(x, format, dtype, True, True), x, format, dtype)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1:, ::2], lambda x: x[0].expand(2, 3, -1)])
def test_strided_input(device, view):
    x = view(sample(144, 160).to(device))
    assert_matches_reference(quantize_blockwise(x, "1x128", E4M3, True, True), x, "1x128")


@every_format
@pytest.mark.parametrize("size", [0.0, 1e-40, 1e-20, 1e38])
def test_zero_tiny_and_huge_blocks(device, format, size):
    x = (size * (2 * torch.rand(48, 144) - 1)).to(device)
    assert_matches_reference(quantize_blockwise(x, format, E4M3, True, True), x, format)
    assert quantize(x, format).dequantize().isfinite().all()


def test_an_mx_scale_steps_up_exactly_past_the_limit(device):
    x = torch.tensor([[448.0], [448.0], [448.0]]).nextafter(torch.tensor([[0.0], [448.0], [512.0]]))
    assert quantize(x.to(device), "mxfp8").rowwise.scales.flatten().tolist() == [127, 127, 128]


def test_mx_scales_are_e8m0():
    scales = torch.arange(256, dtype=torch.uint8)[:, None]
    quantized = QuantizedTensor("mxfp8", Layout(torch.ones(256, 1).to(E4M3), scales), None)
    assert_equal(quantized.dequantize(), scales.view(torch.float8_e8m0fnu).float())


@every_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_spoils_its_own_block_only(device, format, value):
    x = sample(144, 144)
    x[0, 0] = value
    spoiled = torch.zeros(144, 144, dtype=torch.bool)
    spoiled[: FORMATS[format].rows, : FORMATS[format].columns] = True
    quantized = quantize(x.to(device), format, columnwise=True)
    assert torch.equal(quantized.dequantize().isnan().cpu(), spoiled)
    assert torch.equal(quantized.dequantize(columnwise=True).isnan().cpu(), spoiled.T)


@every_format
def test_a_flag_changes_no_output_but_its_own(device, format):
    x = sample(3, 50, 161).to(device)
    both = quantize_blockwise(x, format, E4M3, True, True)
    for rowwise, columnwise in itertools.product([False, True], repeat=2):
        flags = {"rowwise": rowwise, "columnwise": columnwise}
        outputs = quantize_blockwise(x, format, E4M3, **flags)
        for flag, positions in declared_layouts()[OP].items():
            for position in positions:
                if flags[flag]:
                    assert_same_bits(outputs[position], both[position])
                    assert outputs[position].stride() == both[position].stride()
                else:
                    assert outputs[position].numel() == 0


@every_format
@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 64), (4, 0)], ids=str)
def test_empty_input(device, format, shape):
    quantized = quantize(torch.empty(shape, device=device), format, columnwise=True)
    assert quantized.dequantize().shape == quantized.dequantize(columnwise=True).shape == shape


@pytest.mark.parametrize(
    ("x", "format", "dtype", "message"),
    [
        (torch.ones(4), "1x64", E4M3, "unknown format '1x64'"),
        (torch.ones(4), "1x128", torch.int8, "expected an FP8 type"),
        (torch.ones(4, dtype=torch.int32), "1x128", E4M3, "expected floating-point values"),
        (torch.ones(()), "1x128", E4M3, "at least one dimension"),
    ],
)
def test_bad_arguments(x, format, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_blockwise(x, format, dtype, True, True)


@pytest.mark.parametrize(
    ("format", "theirs"),
    [
        ("1x128", torchao_blockwise.torch_blockwise_scale_act_quant_lhs),
        ("128x128", torchao_blockwise.torch_blockwise_scale_weight_quant),
        ("mxfp8", lambda x: to_mx(x, E4M3, 32, ScaleCalculationMode.RCEIL)[::-1]),
    ],
    ids=FORMATS,
)
def test_agrees_with_torchao(device, format, theirs):
    x = sample(256, 384)
    x[:128, :128] = 0
    outputs = quantize_blockwise(x.to(device), format, E4M3, True, True)
    for actual, expected in zip(outputs, [*theirs(x), *theirs(x.T.contiguous())], strict=True):
        assert_same_bits(actual, expected.view(actual.dtype))


@pytest.mark.parametrize("where", DEVICES)
@every_format
def test_compiles_once_for_dynamic_shapes(where, format):
    compiled = torch.compile(lambda x: quantize_blockwise(x, format, E4M3, True, True), fullgraph=True, dynamic=True)
    for stance, shape in [("default", (3, 50, 160)), ("fail_on_recompile", (5, 33, 600))]:
        x = sample(*shape).to(where)
        with torch.compiler.set_stance(stance):
            assert_matches_reference(compiled(x), x, format)


@pytest.mark.gpu
@every_format
def test_cuda_graphs(format):
    compiled = torch.compile(lambda x: quantize_blockwise(x, format, E4M3, True, True), mode="reduce-overhead")
    for _ in range(4):
        x = sample(256, 128).cuda()
        assert_matches_reference(compiled(x), x, format)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("format", ["1x128", "128x128"])
def test_feeds_scaled_mm(format, columnwise, compiled):
    def product(x, y):
        a, b = quantize(x, columnwise=True), quantize(y, format, columnwise=True)
        (p, p_scales), (q, q_scales) = (a.columnwise, b.columnwise) if columnwise else (a.rowwise, b.rowwise)
        return torch._scaled_mm(p, q.T, p_scales, q_scales.T, out_dtype=torch.float32), a, b

    out, *operands = torch.compile(product, fullgraph=True, disable=not compiled)(*sample(2, 512, 1024).cuda())
    x, y = (operand.dequantize(torch.float64, columnwise=columnwise) for operand in operands)
    expected = x.T @ y if columnwise else x @ y.T
    assert (out - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.gpu
def test_more_values_than_int32_counts():
    tail = sample(128, 4096).cuda()
    outputs = quantize_blockwise(tail.repeat(4097, 1), "1x128", E4M3, True, True)
    last = [outputs[0][-128:], outputs[1][-128:], outputs[2][:, -128:], outputs[3][:, -1:]]
    assert_matches_reference(last, tail, "1x128")


@pytest.mark.gpu
@every_format
def test_rows_further_apart_than_int32_counts(format):
    x = torch.empty_strided((40, 48), (2**26, 1), dtype=torch.bfloat16, device="cuda").copy_(sample(40, 48))
    assert_matches_reference(quantize_blockwise(x, format, E4M3, True, True), x, format)
