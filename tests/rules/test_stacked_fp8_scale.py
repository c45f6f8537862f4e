import functools
import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch._inductor.utils import run_and_get_code

from fixed_inductor.patterns.rules.stacked_fp8_scale import products
from fixed_inductor.testing import assert_left_alone, assert_repaired, snapshot
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "stacked-fp8-scale"
E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
REQUANTIZED = {"rtol": 2**-4 + 1e-6, "atol": 1e-4}  # Half a step of e4m3.


def quantize(x, dtype=E4M3):
    top = torch.finfo(dtype).max
    scale = x.abs().amax().clamp(min=1e-12) / top
    return (x / scale).clamp(-top, top).to(dtype), scale


def shards(*shapes, dtype=E4M3, device="cpu"):
    """Lists of codes and of scales. The second scale is the largest."""
    sizes = (1.0, 4.0, 0.2, 0.5, 2.0)
    pairs = [quantize(sizes[i % 5] * torch.randn(shape, device=device), dtype) for i, shape in enumerate(shapes)]
    return [q for q, _ in pairs], [s for _, s in pairs]


def three():
    return shards((4, 8), (4, 8), (4, 8))


def values(codes, scales):
    return [q.to(s.dtype) * s for q, s in zip(codes, scales, strict=True)]


def largest(scales):
    return torch.stack(scales).max()


def dequantized(codes, scales):
    return torch.cat(codes).float() * largest(scales)


def handed_on(codes, scales):
    return torch.cat(codes), largest(scales)


def joined(codes, scales):
    return torch.cat(values(codes, scales))


def decode(codes, scale):
    return codes.double() * scale.double()


def as_bytes(codes):
    return [q.view(torch.uint8) for q in codes]


# Dequantized in the graph


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_dequantized_parts_lose_nothing(dtype):
    codes, scales = shards((4, 8), (2, 8), (3, 8), dtype=dtype)
    scales = [scale.requires_grad_() for scale in scales]
    assert_repaired(RULE, dequantized, codes, scales, exact=joined, mended=joined, rtol=1e-5)


# Each with the same joining of the true values.
JOINS = {
    "columns": (lambda q: torch.concat(q, dim=-1), None),
    "keywords": (lambda q: torch.concatenate(tensors=q, axis=1), None),
    "hstack": (torch.hstack, None),
    "vstack": (torch.vstack, None),
    "stack": (torch.stack, None),
    "stack last": (lambda q: torch.stack(q, -1), None),
    "nested": (lambda q: torch.cat([torch.cat(q[:2]), q[2]]), None),
    "views before": (lambda q: torch.cat([x.T[None] for x in q]), None),
    "views after": (lambda q: torch.stack(q, 1).flatten(0, 1).T.contiguous()[1:], None),
    "chunked": (lambda q: torch.cat(q).chunk(2)[1], None),
    "looked up": (lambda q: torch.cat(q)[torch.arange(12).flip(0)], None),
    "bytes": (lambda q: torch.cat(as_bytes(q)).view(E4M3), torch.cat),
    "widened first": (lambda q: torch.cat([x.bfloat16() for x in q]), torch.cat),
    "widened and back": (lambda q: torch.cat([x.float() for x in q]).to(E4M3), torch.cat),
}


@pytest.mark.parametrize("name", JOINS)
def test_ways_to_join(name):
    join, exact_join = JOINS[name]

    def exact(codes, scales):
        return (exact_join or join)(values(codes, scales))

    assert_repaired(RULE, lambda q, s: largest(s) * join(q).float(), *three(), exact=exact, rtol=1e-6, codegen=False)
    assert_repaired(
        RULE,
        lambda q, s: (join(q).to(E4M3), largest(s)),
        *three(),
        exact=exact,
        decode=decode,
        codegen=False,
        **REQUANTIZED,
    )


APPLICATIONS = {
    "amax": lambda w, s: w * torch.amax(torch.stack(s), 0, keepdim=True),
    "max over a dimension": lambda w, s: w * torch.stack(s).max(dim=0).values,
    "nested maximum": lambda w, s: w * torch.maximum(s[2], s[1].maximum(s[0])),
    "binary max": lambda w, s: w.mul(functools.reduce(torch.max, s)),
    "builtin max": lambda w, s: w * max(s[0], max(s[1], s[2])),
    "one-element scales": lambda w, s: w * torch.cat([x.view(1) for x in reversed(s)]).max().view(1, 1),
    "new tensor": lambda w, s: w * torch.tensor(s).max(),
    "with a floor": lambda w, s: w * largest(s).clamp(min=1e-12),
    "in place": lambda w, s: w.mul_(largest(s)),
    "expanded": lambda w, s: w * largest(s).expand(12, 1),
    "over the inverse": lambda w, s: w / largest(s).reciprocal(),
    "over the least inverse": lambda w, s: w / torch.stack([1 / x for x in s]).min(),
    "with constants": lambda w, s: (w * 0.5) * (largest(s) * 2),
}


@pytest.mark.parametrize("name", APPLICATIONS)
def test_ways_to_scale(name):
    def defective(codes, scales):
        return APPLICATIONS[name](torch.cat(codes).float(), scales)

    assert_repaired(RULE, defective, *three(), exact=joined, rtol=1e-6, codegen=False)


@pytest.mark.parametrize("pick", [torch.max, torch.min])
def test_scales_that_divide(pick):
    codes, scales = three()

    def defective(codes, inverses):
        return torch.cat(codes).float() / pick(inverses)

    inverses = 1 / torch.stack(scales)
    assert_repaired(RULE, defective, codes, inverses, exact=lambda q, s: joined(q, 1 / s), rtol=1e-6, codegen=False)


def test_scale_applied_after_a_product():
    def defective(x, codes, scales):
        return F.linear(x, torch.cat(codes).float()) * largest(scales)

    x = torch.randn(5, 8, requires_grad=True)
    assert_repaired(RULE, defective, x, *three(), exact=lambda x, q, s: x @ joined(q, s).T, rtol=1e-5, atol=1e-5)


def test_codes_stored_as_bytes():
    codes, scales = three()

    def defective(data, scales):
        return torch.cat(data).view(E4M3).float() * largest(scales)

    def exact(data, scales):
        return joined([q.view(E4M3) for q in data], scales)

    assert_repaired(RULE, defective, as_bytes(codes), scales, exact=exact, rtol=1e-6, codegen=False)


@pytest.mark.parametrize("defective", [dequantized, handed_on, lambda q, s: torch.cat(q).float() / (1 / largest(s))])
def test_zero_scales_give_no_nan(defective):
    codes, scales = three()
    compiled = torch.compile(defective, backend=Spy(codegen=False))
    for zeros in ([0], [0, 1, 2]):
        scales = [scale * (index not in zeros) for index, scale in enumerate(scales)]
        result = compiled(codes, scales)
        got = decode(*result) if defective is handed_on else result.double()
        torch.testing.assert_close(got, joined(codes, scales).double(), **REQUANTIZED)


# Pairing


class Fused(nn.Module):
    """Lists the scales in another order than the weights."""

    def __init__(self):
        super().__init__()
        for name, codes, scale in zip("qkv", *three(), strict=True):
            self.add_module(name, nn.Module())
            getattr(self, name).weight = nn.Parameter(codes, requires_grad=False)
            getattr(self, name).register_buffer("weight_scale", scale)

    def forward(self, x):
        weight = torch.cat([self.q.weight, self.k.weight, self.v.weight])
        return F.linear(x, weight.float() * largest([self.v.weight_scale, self.q.weight_scale, self.k.weight_scale]))


def test_pairs_by_module():
    model = Fused()
    weight = torch.cat([decode(part.weight, part.weight_scale) for part in model.children()])
    x = torch.randn(2, 8, requires_grad=True)
    assert_repaired(RULE, model, x, exact=lambda x: x @ weight.T, rtol=1e-5, atol=1e-5, codegen=False)


def test_pairs_slices_by_index():
    def defective(w, s):
        return dequantized([w[0], w[1], w[2]], [s[2], s[0], s[1]])

    assert_repaired(RULE, defective, *map(torch.stack, three()), exact=joined, rtol=1e-6, codegen=False)


def quantize_by_inverse(x):
    inverse = 448 / x.abs().max().clamp(min=1e-12)
    return (x * inverse).to(E4M3), inverse


@pytest.mark.parametrize(
    ("quantizer", "finish", "decoder"),
    [
        (quantize, lambda q, s: q.float() * s.max(), None),
        (quantize, lambda q, s: (q, s.max()), decode),
        (quantize, lambda q, s: (q, 1 / s.max()), lambda q, s: decode(q, 1 / s)),
        (quantize_by_inverse, lambda q, s: q.float() / s.max(), None),
        (quantize_by_inverse, lambda q, s: (q, s.max()), lambda q, s: decode(q, 1 / s)),
        (quantize_by_inverse, lambda q, s: (q, s.min()), lambda q, s: decode(q, 1 / s)),
    ],
)
def test_pairs_by_quantizer(quantizer, finish, decoder):
    def defective(a, b):
        (p, s), (q, t) = quantizer(a), quantizer(b)
        return finish(torch.cat([p, q]), torch.stack([t, s]))

    inputs = torch.randn(4, 8), 5 * torch.randn(4, 8)
    assert_repaired(
        RULE, defective, *inputs, exact=lambda *x: torch.cat(x), decode=decoder, rtol=0.13, atol=1e-3, codegen=False
    )


def test_appending_to_a_cache():
    def defective(cache, cache_scale, x):
        codes, scale = quantize(x)
        return torch.cat([cache, codes]), torch.maximum(scale, cache_scale)

    inputs = *quantize(torch.randn(4, 8)), 5 * torch.randn(1, 8)
    assert_repaired(
        RULE,
        defective,
        *inputs,
        exact=lambda q, s, x: torch.cat([q * s, x]),
        decode=decode,
        codegen=False,
        **REQUANTIZED,
    )


@pytest.mark.parametrize(
    "program",
    [
        lambda q, s: dequantized(q[:2], s[1:]),
        lambda q, s: torch.cat(q[::-1]).float() * torch.stack(s).exp().max(),
        lambda q, s: (torch.cat(q), torch.stack(s).min()),
        lambda q, s: (torch.cat(q), torch.stack(s), largest(s)),
    ],
    ids=["other owners", "parts out of order", "convention unknown", "all scales returned too"],
)
def test_doubt_is_only_reported(program):
    assert_left_alone(program, *three(), reported=RULE)


# Leaving the graph


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dim", "count", "dynamic"), [(0, 3, False), (1, 10, True)])
def test_leaving_the_graph(device, dim, count, dynamic):
    codes, scales = shards(*[(24, 40)] * count, device=device)

    def defective(codes, scales):
        return torch.cat(codes, dim), largest(scales)

    def exact(codes, scales):
        return torch.cat(values(codes, scales), dim)

    assert_repaired(RULE, defective, codes, scales, exact=exact, decode=decode, dynamic=dynamic, **REQUANTIZED)


@pytest.mark.parametrize("device", DEVICES)
def test_the_part_with_the_largest_scale_keeps_its_bits(device):
    codes, scales = shards((24, 40), (24, 40), device=device)
    (result, scale), sources = run_and_get_code(evaluate, handed_on, (codes, scales), Spy())
    assert torch.equal(*as_bytes([result[24:], codes[1]])) and scale == scales[1]
    launches = re.findall(r"(\w+)\.run\(", sources[0])
    assert ["_cat_requantize_kernel" in name for name in launches] == ([True] if device == "cuda" else [])


def test_two_stacks_leave_with_their_own_scales():
    def defective(k_codes, k_scales, v_codes, v_scales):
        return *handed_on(k_codes, k_scales), *handed_on(v_codes, v_scales)

    def exact(k_codes, k_scales, v_codes, v_scales):
        return joined(k_codes, k_scales), joined(v_codes, v_scales)

    def decode_both(*results):
        return decode(*results[:2]), decode(*results[2:])

    assert_repaired(RULE, defective, *three(), *three(), exact=exact, decode=decode_both, codegen=False, **REQUANTIZED)


def test_stored_in_buffers():
    def defective(codes, scales, weight, scale):
        weight.copy_(torch.cat(codes))
        scale.copy_(largest(scales))
        return weight, scale

    buffers = torch.zeros(12, 8, dtype=E4M3), torch.zeros(())
    assert_repaired(
        RULE,
        defective,
        *three(),
        *buffers,
        exact=lambda q, s, *_: joined(q, s),
        decode=decode,
        codegen=False,
        **REQUANTIZED,
    )


# Scaled matmuls


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=BF16):
    return torch._scaled_mm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=out_dtype)


def public_scaled_mm(a, b, scale_a, scale_b, bias=None):
    recipe = F.ScalingType.TensorWise
    return F.scaled_mm(a, b, scale_a, recipe, scale_b, recipe, bias=bias)


def product_case(layout, multiply=scaled_mm, rows=16, finish=lambda y: y, device="cpu"):
    """A defective product, its inputs, and its exact form."""
    shapes, dim, is_left = {
        "weights": ([(64, 64), (32, 64), (16, 64)], 0, False),
        "ragged weights": ([(20, 64), (7, 64), (5, 64)], 0, False),
        "activations": ([(3, 64), (8, 64), (5, 64)], 0, True),
        "contracted weights": ([(48, 16), (48, 32), (48, 16)], 1, False),
        "contracted activations": ([(48, 16), (48, 32), (48, 16)], 1, True),
    }[layout]
    codes, scales = shards(*shapes, device=device)
    x, x_scale = quantize(torch.randn(rows, 64, device=device))
    bias = torch.randn(rows if is_left else len(torch.cat(codes, dim)), dtype=BF16, device=device)

    def defective(x, x_scale, codes, scales, bias):
        w, scale = torch.cat(codes, dim), largest(scales)
        return finish(multiply(w, x.t(), scale, x_scale, bias) if is_left else multiply(x, w.T, x_scale, scale, bias))

    def exact(x, x_scale, codes, scales, bias):
        w, x = torch.cat(values(codes, scales), dim), x * x_scale
        return finish((w @ x.T if is_left else x @ w.T) + bias)

    return defective, (x, x_scale, codes, scales, bias), exact


def assert_product_repaired(defective, inputs, exact, **settings):
    """Returns the products in the repaired graph. Requantized codes would fail the tolerance."""
    spy = assert_repaired(RULE, defective, *inputs, exact=exact, rtol=2**-7, atol=0.05, **settings)
    return re.findall(r"scaled_mm\w*", spy.after[0])


COLUMNS, ONE, THREE = ["scaled_mm_columns"], ["scaled_mm"], ["scaled_mm"] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layout", "want"), [("weights", COLUMNS), ("contracted weights", THREE), ("contracted activations", THREE)]
)
def test_separate_products(layout, want, device):
    codegen = device == "cuda" or "weights" in layout
    assert assert_product_repaired(*product_case(layout, device=device), codegen=codegen) == want


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace F.scaled_mm")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["weights", "activations", "contracted weights", "contracted activations"])
def test_public_scaled_mm(layout, device):
    case = product_case(layout, public_scaled_mm, device=device)
    assert assert_product_repaired(*case, codegen=layout == "contracted weights") in (COLUMNS, THREE)


@pytest.mark.parametrize("device", DEVICES)
def test_a_product_that_is_split_again(device):
    case = product_case("weights", rows=256, finish=lambda y: y.split([64, 32, 16], -1), device=device)
    assert assert_product_repaired(*case, dynamic=True, codegen=device == "cuda") == COLUMNS


@pytest.fixture(params=DEVICES)
def row_scale_device(request, monkeypatch):
    if request.param == "cpu":
        if torch.__version__ < "2.12":
            pytest.skip("the CPU takes only one scale for each operand")
        monkeypatch.setattr(products, "scales_rows", lambda device, second, out: True)
    return request.param


def test_stacked_activations_take_one_scale_for_each_row(row_scale_device):
    case = product_case("activations", device=row_scale_device)
    assert assert_product_repaired(*case, codegen=row_scale_device == "cuda") == ONE


@pytest.mark.gpu
def test_weights_that_cublas_cannot_take_apart_get_one_scale_for_each_row():
    assert assert_product_repaired(*product_case("ragged weights", device="cuda")) == ONE


def test_a_shared_scale_that_is_expanded_to_rows(row_scale_device):
    def multiply(a, b, scale_a, scale_b, bias):
        return scaled_mm(a, b, scale_a.repeat(len(a), 1), scale_b.expand(1, b.shape[1]).contiguous(), bias)

    case = product_case("weights", multiply, device=row_scale_device)
    assert assert_product_repaired(*case, codegen=row_scale_device == "cuda") == ONE


def scaled_afterwards(x, s, q, t):
    one = torch.ones(())
    return scaled_mm(x, torch.cat(q).T, one, one, out_dtype=torch.float32) * s * largest(t)


PRODUCTS = {
    "stacked and flattened": lambda x, s, q, t: scaled_mm(x, torch.stack(q).flatten(0, 1).mT, s, largest(t)),
    "transposed first": lambda x, s, q, t: scaled_mm(x, torch.cat([w.T for w in q], 1).T.contiguous().T, s, largest(t)),
    "bytes": lambda x, s, q, t: scaled_mm(x, torch.cat(as_bytes(q)).t().view(E4M3), s, largest(t).reshape(1)),
    "scales merged": lambda x, s, q, t: scaled_mm(x, torch.cat(q).T, s * largest(t), torch.ones(())),
    "scaled afterwards": scaled_afterwards,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_ways_to_multiply(name):
    inputs = *quantize(torch.randn(16, 32)), *shards(*[(16, 32)] * 3)
    found = assert_product_repaired(PRODUCTS[name], inputs, lambda x, s, q, t: x * s @ joined(q, t).T, codegen=False)
    assert found == COLUMNS


def test_both_operands_are_stacks():
    def defective(a, a_scales, b, b_scales):
        return scaled_mm(torch.cat(a), torch.cat(b).T, largest(a_scales), largest(b_scales))

    def exact(a, a_scales, b, b_scales):
        return joined(a, a_scales) @ joined(b, b_scales).T

    inputs = *shards((16, 32), (16, 32)), *shards((16, 32), (32, 32))
    assert assert_product_repaired(defective, inputs, exact, codegen=False) == COLUMNS * 2


@pytest.mark.parametrize("device", DEVICES)
def test_interleaved_parts_are_requantized(device):
    def defective(x, x_scale, codes, scales):
        return scaled_mm(x, torch.stack(codes, 1).flatten(0, 1).T, x_scale, largest(scales), out_dtype=torch.float32)

    def exact(x, x_scale, codes, scales):
        return x * x_scale @ torch.stack(values(codes, scales), 1).flatten(0, 1).T

    inputs = *quantize(torch.eye(32, device=device)), *shards((16, 32), (16, 32), device=device)
    spy = assert_repaired(RULE, defective, *inputs, exact=exact, codegen=device == "cuda", **REQUANTIZED)
    assert "requantized" in spy.findings[0].outcome


# Tensor subclasses


class Float8(torch.Tensor):
    """Its `cat` has the defect."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"Float8({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], inner["scale"])

    @classmethod
    def join(cls, parts, dim=0):
        return cls(torch.cat([part.codes for part in parts], dim), largest([part.scale for part in parts[::-1]]))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if func is aten.cat.default:
            return cls.join(*args)
        if func in (aten.detach.default, aten.clone.default, aten.t.default):
            return cls(func(args[0].codes), args[0].scale)
        if func is aten.mm.default and isinstance(args[0], cls):
            return scaled_mm(args[0].codes, args[1].codes, args[0].scale, args[1].scale, out_dtype=torch.float32)
        if func is aten.mm.default:
            return args[0] @ (args[1].codes.float() * args[1].scale)
        raise NotImplementedError(func)


class FunctionalFloat8(Float8):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.cat:
            return cls.join(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [Float8, FunctionalFloat8])
@pytest.mark.parametrize("reader", ["caller", "dequantizer", "scaled matmul"])
def test_the_cat_of_a_tensor_subclass(reader, kind, device):
    codes, scales = shards((32, 32), (16, 32), (16, 32), device=device)
    x = torch.eye(32, device=device)

    def defective(x, parts):
        return torch.cat(parts) if reader == "caller" else torch.mm(x, torch.cat(parts).t()).t()

    spy = Spy()
    x = kind(*quantize(x)) if reader == "scaled matmul" else x
    result = torch.compile(defective, backend=spy, fullgraph=True)(x, list(map(kind, codes, scales)))
    got = decode(result.codes, result.scale) if reader == "caller" else result.double()
    is_lossless = reader != "caller" and kind is Float8
    torch.testing.assert_close(
        got, joined(codes, scales).double(), **{"rtol": 1e-3, "atol": 0} if is_lossless else REQUANTIZED
    )
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(RULE, True)}
    assert not spy.not_analysed


def test_gradients_flow_past_the_cat_of_a_tensor_subclass():
    codes, scales = three()
    parts = list(map(Float8, codes, scales))
    x = torch.eye(8, requires_grad=True)
    result = torch.compile(lambda x: x.mm(torch.cat(parts).t()), backend=Spy(), fullgraph=True)(x)
    (gradient,) = torch.autograd.grad(result, x, torch.eye(8, 12))
    torch.testing.assert_close(result.T, joined(codes, scales), **REQUANTIZED)
    torch.testing.assert_close(gradient, joined(codes, scales)[:8], **REQUANTIZED)


# Correct programs


def rescaled(codes, scales, to=None):
    to = largest(scales) if to is None else to
    return [(q.float() * (s / to)).clamp(-448, 448).to(E4M3) for q, s in zip(codes, scales, strict=True)]


def shared_from_the_start(q, s):
    parts = values(q, s)
    own = [x.abs().max().clamp(min=1e-12) / 448 for x in parts]
    return handed_on([(x / largest(own)).clamp(-448, 448).to(E4M3) for x in parts], own)


def corrected_by_rows(q, s):
    rows = torch.stack(s).repeat_interleave(4)[:, None]
    return dequantized(q, s) * (rows / largest(s))


CORRECT = {
    "requantized": lambda q, s: dequantized(rescaled(q, s), s),
    "requantized, and handed on": lambda q, s: handed_on(rescaled(q, s), s),
    "all but the largest requantized": lambda q, s: dequantized([*rescaled(q[:1], s[:1], s[1]), q[1]], s[:2]),
    "quantized with the shared maximum": shared_from_the_start,
    "rescaled when widened": lambda q, s: joined(q, [x / largest(s) for x in s]) * largest(s),
    "corrected afterwards": corrected_by_rows,
    "one scale for each part": lambda q, s: torch.stack(q).float() * torch.stack(s)[:, None, None],
    "all scales returned": lambda q, s: (torch.cat(q), torch.stack(s)),
    "split again": lambda q, s: (joined(torch.cat(q).chunk(3), s), largest(s)),
    "one scale": lambda q, s: torch.cat(q).float() * s[0],
    "one scale, twice": lambda q, s: dequantized(q[:2], [s[0], s[0]]),
    "one scale with a floor": lambda q, s: torch.cat(q[:2]).float() * torch.maximum(s[0], torch.tensor(1e-12)),
    "no FP8": lambda q, s: dequantized([x.view(torch.int8).float() for x in q], s),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs(name):
    assert_left_alone(CORRECT[name], *three())


@pytest.mark.parametrize("program", [dequantized, handed_on])
def test_codes_rescaled_at_load_time_are_reported(program):
    codes, scales = three()
    assert_left_alone(program, rescaled(codes, scales), scales, reported=RULE)
    stacked = torch.stack(rescaled(codes, scales)), torch.stack(scales)
    assert_left_alone(lambda q, s: program(q.unbind(), s.unbind()), *stacked, reported=RULE)


@pytest.mark.parametrize("program", [dequantized, handed_on])
def test_a_fused_checkpoint(program):
    codes, scales = three()
    placeholders = [scales[0], *[torch.tensor(torch.finfo(torch.float32).min) for _ in range(2)]]
    assert_left_alone(program, codes, placeholders)

    compiled = torch.compile(program, backend=Spy(codegen=False))
    compiled(codes, scales)
    torch.testing.assert_close(compiled(codes, placeholders), program(codes, placeholders), rtol=0, atol=0)


def test_snapshot():
    def fused(a, a_scale, b, b_scale):
        return torch.cat([a, b]), torch.maximum(a_scale, b_scale)

    assert_expected_inline(
        snapshot(fused, *quantize(torch.randn(4, 8)), *quantize(4 * torch.randn(2, 8))),
        """\
# before
%0: f8_e4m3fn[6, 8] = cat(a, b)
%1: f32[] = maximum(a_scale, b_scale)
return %0, %1
# after
%0: f8_e4m3fn[6, 8] = fixed_inductor::cat_requantize(a, b, a_scale, b_scale, dim=0)
%1: f8_e4m3fn[6, 8] = getitem(%0, index=0)
%2: f32[] = getitem(%0, index=1)
return %1, %2""",
    )
