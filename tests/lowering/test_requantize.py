import fp8_support
import pytest
import torch
from fp8_support import DEVICES, E4M3, E5M2, assert_equal, assert_same_bits, every_code, nearest
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

from fixed_inductor.lowering import requantize

device = fp8_support.device

OP = torch.ops.fixed_inductor.cat_requantize.default


def cat_requantize(parts, scales, dim):
    return requantize.cat_requantize(parts, list(scales), dim)[0]


def reference(parts, scales, dim):
    scales = scales.cpu().float()
    pieces = [
        part.cpu().double()
        if scale == scales.max()
        else nearest(part.cpu().float() * (scale / scales.max()), part.dtype)
        for part, scale in zip(parts, scales, strict=True)
    ]
    return torch.cat(pieces, dim)


def sample(shapes, device):
    return [(50 * torch.randn(shape)).to(E4M3).to(device) for shape in shapes], torch.rand(len(shapes)).to(device)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
def test_every_code_rounds_to_nearest_even(device, dtype):
    """The largest scale is 1 and the others are short, so the reference is exact and meets many ties."""
    scales = torch.cat([torch.arange(1, 17) / 16, 2.0 ** -torch.tensor([5, 9, 13, 18, 40]), torch.tensor([0.0])])
    codes = every_code(dtype)
    out = cat_requantize([codes.to(device)[None]] * len(scales), scales.to(device), 0).cpu()
    expected = nearest(codes.double() * scales.double()[:, None], dtype)
    assert_equal(out.double()[scales < 1], expected[scales < 1])
    assert_same_bits(out[15], codes)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_code_under_arbitrary_scales(device, dtype):
    parts, scales = [every_code(dtype).to(device)] * 8, torch.rand(8).to(device)
    assert_equal(cat_requantize(parts, scales, 0), reference(parts, scales, 0))


@pytest.mark.parametrize("scales", [[0.3, 0.3], [0.0, 0.0], [0.3, torch.finfo().min], [-1.0, -2.0]], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_equal_zero_and_placeholder_scales_keep_every_bit(device, dtype, scales):
    codes = every_code(dtype).to(device)
    out = cat_requantize([codes[None], codes[None]], torch.tensor(scales, device=device), 0)
    assert_same_bits(out, codes.expand(2, -1))


@pytest.mark.parametrize(
    ("shapes", "dim"),
    [
        ([(5,)], 0),
        ([(70, 128), (3, 128), (33, 128)], 0),
        ([(67, 129), (67, 1), (67, 16)], -1),
        ([(3, 2, 7), (3, 5, 7)], 1),
        ([(4, 6, 1)] * 3, 2),
        ([(2, n) for n in range(11)], 1),
        ([(0, 4), (2, 4), (0, 4)], 0),
        ([(0, 4), (0, 5)], 1),
        ([(0,), (2, 4), (2, 3)], 1),
    ],
    ids=str,
)
def test_shapes(device, shapes, dim):
    parts, scales = sample(shapes, device)
    out = cat_requantize(parts, scales, dim)
    assert out.dtype == E4M3 and out.is_contiguous()
    assert_equal(out, reference(parts, scales, dim))
    assert requantize.cat_requantize(parts, list(scales), dim)[1] == scales.max()


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_strided_inputs(device, scale_dtype):
    (a, b, c), _ = sample([(6, 4), (4, 13), (1, 6)], device)
    parts, scales = [a.T, b[:, 1::2], c.expand(2, 6)], torch.rand(6, dtype=scale_dtype).to(device)[::2]
    assert_equal(cat_requantize(parts, scales, 0), reference(parts, scales, 0))


def test_bad_arguments(device):
    (a, b), scales = sample([(2, 4), (2, 5)], device)
    with pytest.raises(TypeError, match="one FP8 type"):
        cat_requantize([a, a.view(E5M2)], scales, 0)
    with pytest.raises(TypeError, match="one FP8 type"):
        cat_requantize([a.float(), a.float()], scales, 0)
    with pytest.raises(ValueError, match="one scale for each of 3 parts"):
        cat_requantize([a, a, a], scales, 0)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        cat_requantize([a, b], scales, 0)
    with pytest.raises(IndexError):
        cat_requantize([a, a], scales, 2)


def test_gradients_are_those_of_the_formula():
    parts, _ = sample([(2, 4), (3, 4)], "cpu")
    weights = torch.randn(5, 4).to(E4M3).double()

    def gradients(fn, inputs):
        inputs = [x.clone().requires_grad_() for x in inputs]
        return torch.autograd.grad((fn(*inputs).double() * weights).sum(), inputs)

    inputs = [*parts, torch.tensor([0.25, 2.0])]
    actual = gradients(torch.compile(lambda a, b, s: cat_requantize([a, b], s, 0), backend="aot_eager"), inputs)
    expected = gradients(lambda a, b, s: torch.cat([a * s[0], b * s[1]]) / s.max(), [x.double() for x in inputs])
    for got, wanted in zip(actual[:2], expected[:2], strict=True):
        assert_equal(got, nearest(wanted, E4M3))
    torch.testing.assert_close(actual[2], expected[2].float())


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("options", [{"pre_dispatch": True}, {"decomposition_table": select_decomp_table()}])
def test_make_fx_keeps_one_node(where, options):
    parts, scales = sample([(2, 4), (3, 4)], where)
    graph = make_fx(lambda p, s: OP(p, s, 0), tracing_mode="symbolic", **options)(parts, list(scales))
    assert [node.target for node in graph.graph.nodes if hasattr(node.target, "overloadpacket")] == [OP]


@pytest.mark.parametrize("where", DEVICES)
def test_compiles_once_for_dynamic_shapes(where):
    compiled = torch.compile(lambda p, s: cat_requantize(p, s, 1), fullgraph=True, dynamic=True)
    for stance, shapes in [("default", [(5, 32), (5, 48)]), ("fail_on_recompile", [(300, 17), (300, 9)])]:
        parts, scales = sample(shapes, where)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(parts, scales), reference(parts, scales, 1))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "launches"), [(3, 1), (8, 1), (9, 2)])
def test_inductor_launches_the_kernel_and_nothing_else(count, launches):
    parts, scales = sample([(64, 128)] * count, "cuda")
    compiled = torch.compile(lambda p, s: cat_requantize(p, s, 0), fullgraph=True)
    out, (code,) = run_and_get_code(compiled, parts, [scale.clone() for scale in scales])
    assert_equal(out, reference(parts, scales, 0))
    assert code.count(".run(") == 1 if launches == 1 else code.count("_cat_requantize_kernel_") >= launches


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(lambda p, s: cat_requantize(p, s, 0), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        parts, scales = sample([(64, 128), (16, 128), (16, 128)], "cuda")
        assert_equal(compiled(parts, scales), reference(parts, scales, 0))


@pytest.mark.gpu
def test_more_codes_than_int32_counts():
    part = every_code(E4M3).cuda().expand(2**22 + 1, 256).contiguous()
    scales = torch.tensor([1.0, 0.3], device="cuda")
    assert_equal(cat_requantize([part, part], scales, 1)[-1], reference([part[0], part[0]], scales, 0))
