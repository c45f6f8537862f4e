import math
import random

import pytest
import torch
from expecttest import assert_expected_inline

from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "zero-amax-scale"
E4M3 = torch.float8_e4m3fn


def rows(*shape, dtype=torch.float32):
    """Random rows, of which the first is zero."""
    x = torch.randn(shape or (4, 32), dtype=dtype)
    x[0] = 0
    return x


def amax(x):
    return x.abs().amax(-1, keepdim=True)


def quantize(x):
    scale = amax(x) / 448
    return (x / scale).to(E4M3), scale


def guarded(x):
    scale = amax(x) / 448
    return (x / torch.where(scale == 0, 1.0, scale)).to(E4M3), scale


def decode(codes, scale):
    return codes.double() * scale.double()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_zero_row_is_quantized_to_zeros(dynamic):
    assert_repaired(
        RULE, quantize, rows(), exact=lambda x: x, mended=guarded, decode=decode, rtol=0.07, atol=1e-4, dynamic=dynamic
    )


def test_other_rows_keep_their_bits():
    x = rows() * torch.tensor([[1], [1e-30], [1], [1e30]])
    for got, stock in zip(evaluate(quantize, [x], Spy()), evaluate(quantize, [x], "inductor"), strict=True):
        assert torch.equal(got[1:].float(), stock[1:].float())


def test_gradients():
    def exact(x):
        return x / (amax(x) + (amax(x) == 0))

    assert_repaired(RULE, lambda x: x / amax(x), rows().requires_grad_(), exact=exact, rtol=1e-4, atol=1e-5)


def test_in_a_hand_written_backward():
    class QuantizesGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            codes, scale = quantize(grad)
            return codes.float() * scale

    def defective(x, weight):
        return QuantizesGradient.apply(x) * weight

    assert_repaired(RULE, defective, rows().requires_grad_(), rows(), exact=torch.mul, rtol=0.07, atol=1e-4)


def by_extremes(x):
    low, high = torch.aminmax(x, dim=-1, keepdim=True)
    return torch.maximum(-low, high)


MAXIMA = {
    "amax": amax,
    "functions": lambda x: torch.amax(torch.abs(input=x), dim=[-1]).unsqueeze(-1),
    "max values": lambda x: abs(x).max(dim=-1, keepdim=True).values,
    "max indexed": lambda x: torch.max(x.detach().abs(), -1)[0][..., None],
    "widened": lambda x: x.abs().double().amax(-1, True).to(x.dtype),
    "in two steps": lambda x: x.unflatten(-1, (2, -1)).abs().amax(-1).amax(-1, True),
    "norm": lambda x: x.norm(p=math.inf, dim=-1, keepdim=True),
    "vector norm": lambda x: torch.linalg.vector_norm(x, math.inf, -1, True),
    "extremes": by_extremes,
    "magnitudes of extremes": lambda x: torch.max(x.amax(-1, True).abs(), x.amin(-1, True).abs()),
    "clamped extremes": lambda x: torch.max(x.amax(-1, True).relu(), -x.amin(-1, True).clamp(max=0)),
    "of two halves": lambda x: torch.maximum(*map(amax, x.chunk(2, -1))),
    "of stacked halves": lambda x: torch.stack([amax(half) for half in x.chunk(2, -1)]).amax(0),
    "capped": lambda x: amax(x).clamp(max=1000.0),
    "power of two": lambda x: torch.exp2(amax(x).log2().ceil()),
    "two to the power": lambda x: 2 ** (amax(x).log2().floor() + 1),
    "repeated": lambda x: amax(x).repeat_interleave(x.shape[-1], -1),
}
# Each gives 8 times x over the maximum.
DIVISIONS = {
    "operator": lambda x, top: x / (top / 8),
    "function": lambda x, top: torch.true_divide(x * 8, top),
    "keywords": lambda x, top: torch.div(input=x, other=0.125 * top),
    "in place": lambda x, top: x.clone().div_(top.clone().mul_(0.125)),
    "inverted": lambda x, top: x * (8 / top),
    "reciprocal": lambda x, top: (top / 8).reciprocal() * x,
    "negative power": lambda x, top: x * top**-1 * 8,
    "tensor constant": lambda x, top: x * (torch.tensor(8.0) / top).to(x.dtype),
    "stored": lambda x, top: x / torch.empty_like(top).copy_(top / 8),
    "selected by sign": lambda x, top: torch.where(x > 0, y := x / top * 8, y),
}


def assert_round_trip(maximum, division, x, **settings):
    def defective(x):
        top = MAXIMA[maximum](x)
        return DIVISIONS[division](x, top), top / 8

    rtol = 4 * torch.finfo(x.dtype).eps
    assert_repaired(RULE, defective, x, exact=lambda x: x, decode=decode, rtol=rtol, codegen=False, **settings)


@pytest.mark.parametrize("name", MAXIMA)
def test_ways_to_take_the_maximum(name):
    assert_round_trip(name, "operator", rows())


@pytest.mark.parametrize("name", DIVISIONS)
def test_ways_to_divide(name):
    assert_round_trip("amax", name, rows())


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    shape = choose([(2, 2), (5, 34), (3, 2, 128), (2, 3, 1, 6)])
    x = rows(*shape, dtype=choose([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
    assert_round_trip(choose(list(MAXIMA)), choose(list(DIVISIONS)), x, dynamic=choose([False, True]))


@pytest.mark.parametrize("block", [(1, 32), (2, 16)])
def test_torchaos_float8_primitives(block):
    primitives = pytest.importorskip("torchao.quantization.quant_primitives")

    def round_trip(x):
        scale = primitives._choose_scale_float8(x, list(block))
        return primitives._dequantize_affine_float8(primitives._quantize_affine_float8(x, scale), scale)

    x = torch.cat([torch.zeros(2, 32), torch.randn(2, 32)])
    assert_repaired(RULE, round_trip, x, exact=lambda x: x, rtol=0.07, atol=1e-4)


def test_torchaos_float8_tensor():
    quantization = pytest.importorskip("torchao.quantization")

    def round_trip(x):
        return quantization.Float8Tensor.from_hp(x, granularity=quantization.PerRow()).dequantize()

    x = rows(dtype=torch.bfloat16)
    assert_repaired(RULE, round_trip, x, exact=lambda x: x, rtol=0.07, atol=1e-4, fullgraph=torch.__version__ >= "2.12")


def assigned(x):
    scale = amax(x)
    scale[scale == 0] = 1
    return x / scale


def assigned_afterwards(x):
    inverse = 1 / amax(x)
    inverse[amax(x) == 0] = 0
    return x * inverse


CORRECT = {
    "clamped": lambda x: x / (amax(x).clamp(min=1e-12) / 448),
    "clamped in place": lambda x: x / (amax(x) / 448).clamp_min_(1e-12),
    "epsilon": lambda x: x * (448 / (amax(x) + 1e-12)),
    "floor": lambda x: x / torch.maximum(amax(x), torch.tensor(1e-12)),
    "filled": lambda x: x / amax(x).masked_fill(amax(x) == 0, 1),
    "assigned": assigned,
    "assigned afterwards": assigned_afterwards,
    "selected afterwards": lambda x: torch.where(amax(x) > 0, x / amax(x), 0),
    "zeros selected": lambda x: (x / amax(x)).masked_fill(x == 0, 0),
    "inverse selected": lambda x: x * torch.where((top := amax(x)) != 0, 448 / top, 1),
    "padding masked": lambda x: torch.where(torch.arange(4)[:, None] > 0, x / amax(x), 0),
    "clipping": lambda x: x * (2 / amax(x)).clamp(max=1),
    "NaN replaced": lambda x: (x / amax(x)).nan_to_num(),
    "NaN tested": lambda x: (x / amax(x)).isnan().any(-1),
    "no abs": lambda x: x / x.amax(-1, True),
    "a sum": lambda x: x / x.abs().sum(-1, True),
    "relative error": lambda x: (x.cos() - x).abs() / amax(x),
    "exponent clamped": lambda x: x / torch.exp2(amax(x).log2().floor().clamp(-127, 127)),
    "never divided": lambda x: x * amax(x) / 448,
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs(name):
    assert_left_alone(CORRECT[name], rows())


def test_snapshot():
    assert_expected_inline(
        snapshot(quantize, rows()),
        """\
# before
%0: f32[4, 32] = abs(x)
%1: f32[4, 1] = amax(%0, dim=-1, keepdim=True)
%2: f32[4, 1] = div(%1, 448)
%3: f32[4, 32] = div(x, %2)
%4: f8_e4m3fn[4, 32] = cast(%3)
return %4, %2
# after
%0: f32[4, 32] = abs(x)
%1: f32[4, 1] = amax(%0, dim=-1, keepdim=True)
%2: f32[4, 1] = div(%1, 448)
%3: bool[4, 1] = eq(%2, 0)
%4: f32[4, 1] = where(%3, 1.0, %2)
%5: f32[4, 32] = div(x, %4)
%6: f8_e4m3fn[4, 32] = cast(%5)
return %6, %2""",
    )
