"""fp16 attention becomes one fused call."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import cases
from torch._inductor.utils import run_and_get_code

from fixed_inductor.lowering.gradients import pin_layout
from fixed_inductor.testing import assert_keeps_contract, assert_left_alone
from fixed_inductor.testing.running import compiled, evaluate, in_float64
from fixed_inductor.testing.spy import Spy

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
LOWEST = torch.finfo(torch.float16).min
BATCH, HEADS, LENGTH, WIDTH = 2, 4, 12, 64


def inputs(device="cpu", dtype=torch.float16):
    """Each product is about 67000, give or take 8. The last three queries of the last sample see no key."""
    q, k, v = torch.randn(3, BATCH, HEADS, LENGTH, WIDTH, device=device)
    q[..., 0], k[..., 0] = 512, 130
    keep = torch.rand(BATCH, 1, LENGTH, LENGTH, device=device) > 0.3
    keep[..., 0], keep[-1, :, -3:] = True, False
    temperature = torch.tensor([6.0, 8, 10, 12], device=device).view(HEADS, 1, 1)
    return *(x.to(dtype).requires_grad_() for x in (q, k, v)), keep, temperature.to(dtype)


def additive(keep, dtype, lowest=LOWEST):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, lowest)


def later(q):
    return torch.ones(q.size(-2), q.size(-2), dtype=torch.bool, device=q.device).triu(1)


def textbook(q, k, v, keep, t):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


def grouped(q, k, v, keep, t):
    k, v = (x[:, :2, None].expand(-1, -1, 2, -1, -1).reshape(x.shape) for x in (k, v))
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.125 + additive(keep, q.dtype)
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    return torch.matmul(F.dropout(weights, 0.1, training=False), v).transpose(1, 2).contiguous().flatten(2)


def flattened_heads(q, k, v, keep, t):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT) / 8
    scores = scores.view(-1, HEADS, *scores.shape[1:]) + additive(keep, q.dtype)
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v.flatten(0, 1))


def with_baddbmm(q, k, v, keep, t):
    distance = torch.arange(k.size(-2), device=q.device).to(q.dtype)
    scores = torch.baddbmm(distance, q.flatten(0, 1), k.flatten(0, 1).mT, beta=2)
    return (scores / 8).softmax(-1) @ v.flatten(0, 1)


def in_place(q, k, v, keep, t):
    scores = q @ k.mT
    scores *= 0.125
    scores.masked_fill_(later(q), -math.inf)
    return scores.softmax(-1) @ v


def heads_last(q, k, v, keep, t):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("bihd,bjhd->bijh", q, k) / 8 + additive(keep, q.dtype).permute(0, 2, 3, 1)
    return torch.einsum("bijh,bjhe->bihe", scores.softmax(2), v)


def groups_by_einsum(q, k, v, keep, t):
    scores = torch.einsum("bhgid,bhjd->bhgij", q.unflatten(1, (2, 2)), k[:, :2]) * 0.125
    return torch.einsum("bhgij,bhjd->bhgid", (scores + additive(keep, q.dtype)[:, None]).softmax(-1), v[:, :2])


def long_distances(q, k, v, keep, t):
    """fp16 would round this bias to the nearest 2."""
    bias = 3000 + 0.7 * torch.arange(k.size(-2), device=q.device)
    return (q @ k.mT / 8 + bias).softmax(-1).to(v.dtype) @ v


def lowest_of_float32(q, k, v, keep, t):
    mask = additive(keep, torch.float32, torch.finfo(torch.float32).min)
    return (q @ k.mT / 8 + mask).softmax(-1).to(v.dtype) @ v


def two_masks(q, k, v, keep, t):
    mask = additive(keep, q.dtype) + additive(keep[:, :, :, :1], q.dtype)
    return (q @ k.mT / 8 + mask).softmax(-1) @ v


FUSED = {
    "textbook": textbook,
    "one head": lambda q, k, v, keep, t: textbook(q[0, 0], k[0, 0], v[0, 0], keep, t),
    "shared keys": lambda q, k, v, keep, t: textbook(q, k[:, :1], v[:, :1], keep, t),
    "one query": lambda q, k, v, keep, t: textbook(q[:, :, :1], k, v, keep, t),
    "keys first": lambda q, k, v, keep, t: v.mT @ (k @ q.mT / 8).softmax(-2),
    "grouped": grouped,
    "groups by einsum": groups_by_einsum,
    "flattened heads": flattened_heads,
    "baddbmm": with_baddbmm,
    "heads last": heads_last,
    "in place": in_place,
    "scale in a tensor": lambda q, k, v, keep, t: (q @ k.mT / t[1, 0, 0]).softmax(-1) @ v,
    "temperature of each head": lambda q, k, v, keep, t: (q @ k.mT / t.sqrt().square()).softmax(-1) @ v,
    "causal": lambda q, k, v, keep, t: torch.where(~later(q), q @ k.mT / 8, -65504).softmax(-1) @ v,
    "filled": lambda q, k, v, keep, t: (q @ k.mT / 8).masked_fill(keep == 0, -65504).softmax(-1) @ v,
    "filled before the scale": lambda q, k, v, keep, t: ((q @ k.mT).masked_fill(~keep, -6e4) / 8).softmax(-1) @ v,
    "a constant that fp16 lacks": lambda q, k, v, keep, t: (
        (q @ k.mT / 8 + (1 - keep.to(q.dtype)) * -1e9).softmax(-1) @ v
    ),
    "two masks": two_masks,
    "float32 bias": long_distances,
    "float32's minimum": lowest_of_float32,
}


def check(program, arguments, codegen, **settings):
    """Scores near 8400 have fp32 steps of 2^-10, or 2^-6 beside two masks. Weights and results are rounded to fp16."""
    spy = Spy(codegen)
    got, want = evaluate(program, arguments, spy, **settings), evaluate(program, in_float64(arguments))
    assert not evaluate(program, arguments)[0].isfinite().all()
    assert "fp16-overflow" in [finding.rule for finding in spy.findings] and all(x.fixed for x in spy.findings)
    assert "attention(" in spy.after[0] and not spy.second_pass
    for a, b in zip(got, want, strict=True):
        if a.shape[-1] == WIDTH and a.is_leaf and b.abs().max() > 0:  # The first feature's gradients nearly cancel.
            a, b = a[..., 1:], b[..., 1:]
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=2**-6 * b.abs().max().item())
    return spy


@DEVICES
@cases(FUSED)
def test_spellings(program, device):
    check(program, inputs(device), codegen=device == "cuda")


@pytest.mark.parametrize("name", ["textbook", "grouped", "filled", "float32's minimum"])
def test_generated_code(name):
    check(FUSED[name], inputs(), codegen=True)


@pytest.mark.parametrize("name", ["textbook", "flattened heads", "filled", "causal"])
def test_symbolic_sizes(name):
    check(FUSED[name], inputs(), codegen=False, dynamic=True)


@DEVICES
def test_autocast(device):
    def program(q, *others):
        with torch.autocast(device, torch.float16, enabled=q.dtype != torch.float64):
            return lowest_of_float32(q, *others)

    check(program, [x.half().float() if x.is_floating_point() else x for x in inputs(device)], codegen=True)


def test_a_small_factor_for_each_head():
    *others, t = inputs()
    check(lambda q, k, v, keep, s: (q @ k.mT * s).softmax(-1) @ v, (*others, torch.full_like(t, 0.125)), codegen=False)


def test_an_overflowing_mask_is_reported_too():
    spy = check(two_masks, inputs(), codegen=False)
    assert sorted(finding.rule for finding in spy.findings) == ["fp16-overflow", "mask-overflow"]


@DEVICES
def test_a_row_that_infinity_hides_gives_zero(device):
    def program(q, k, v, keep, t):
        return (q @ k.mT / 8).masked_fill(~keep, -math.inf).softmax(-1) @ v

    result, *gradients = evaluate(program, inputs(device), Spy())
    assert not result[-1, :, -3:].any() and all(x.isfinite().all() for x in (result, *gradients))


def test_a_hidden_key_may_hold_anything():
    q, k, v, keep, t = inputs()
    keep[..., 5], k.data[:, :, 5] = False, math.nan
    assert evaluate(FUSED["filled"], (q, k, v, keep, t), Spy(codegen=False))[0].isfinite().all()


HIDING_THE_FUTURE = {
    "a given mask": lambda q, k, v, hidden: (q @ k.mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ v,
    "a finite fill": lambda q, k, v, hidden: torch.where(hidden, LOWEST, q @ k.mT / 8).softmax(-1) @ v,
    "a triangle": lambda q, k, v, hidden: (q @ k.mT / 8).masked_fill(later(q), -math.inf).softmax(-1) @ v,
}


@DEVICES
@cases(HIDING_THE_FUTURE, "program")
def test_a_broken_key_reaches_only_the_queries_that_see_it(device, program):
    """Where an infinite key scores -inf, it gets no weight, and even those rows are finite."""
    q, k, v = torch.randn(3, BATCH, HEADS, LENGTH, WIDTH, device=device).half()
    q[..., 7] = q[..., 7].sign() + q[..., 7]
    k[0, 0, 5, 7], k[0, 1, 5, 7], k[1, 2, 9, 7], k[1, 2, 3, 7] = math.nan, math.inf, math.nan, -math.inf
    arguments = q.requires_grad_(), k, v, later(q)
    result, gradient = evaluate(program, arguments, spy := Spy())
    want, _ = evaluate(program, in_float64(arguments))
    assert "attention(" in spy.after[0]
    torch.testing.assert_close(result[want.isfinite()].double(), want[want.isfinite()], rtol=2**-7, atol=2**-8)
    assert result[0, 0, 5:].isnan().all() and gradient[0, 0, 5:].isnan().all() and not gradient[0, 1].isfinite().all()


@pytest.mark.gpu
def test_dropout_keeps_its_rate():
    q, k = torch.zeros(2, 4, 8, 64, 64, dtype=torch.float16, device="cuda")
    spy, identity = Spy(), torch.eye(64, dtype=torch.float16, device="cuda").expand_as(q)
    (weights,) = evaluate(lambda q, k, v: F.dropout((q @ k.mT / 8).softmax(-1), 0.25) @ v, (q, k, identity), spy)
    assert "attention(" in spy.after[0]
    assert abs((weights == 0).float().mean() - 0.25) < 6 * math.sqrt(0.25 * 0.75 / weights.numel())
    torch.testing.assert_close(weights.max().item(), 1 / 64 / 0.75, rtol=2**-6, atol=0)


@pytest.mark.gpu
def test_calls_that_differ_only_in_the_layout_of_their_gradients():
    def program(q, k, v, keep, t):
        return textbook(q, k, v, keep, t), textbook(q, k.flip(2), v, keep, t).transpose(1, 2).flatten(2)

    check(program, inputs("cuda"), codegen=True)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_a_pinned_gradient_is_laid_out_as_its_value(order):
    heads = torch.randn(2, 3, 4, 5).permute(order).requires_grad_()
    upstream = torch.randn(heads.shape[::-1]).permute(3, 2, 1, 0)
    (gradient,) = torch.autograd.grad(pin_layout(heads), heads, upstream)
    assert gradient.stride() == heads.stride() and torch.equal(gradient, upstream)


@pytest.mark.gpu
def test_a_bias_that_is_learned():
    def program(q, k, v, bias):
        return (q @ k.mT / 8 + bias).softmax(-1) @ v

    bias = torch.randn(HEADS, LENGTH, LENGTH, device="cuda").half().requires_grad_()
    check(program, (*inputs("cuda")[:3], bias), codegen=True)


def returns_weights(q, k, v, keep, t):
    return (weights := (q @ k.mT / t.clamp(2, 32)).softmax(-1)) @ v, weights


def both_kinds_of_mask(q, k, v, keep, t):
    return ((q @ k.mT / 8).masked_fill(later(q), LOWEST) + additive(keep, q.dtype, -1e4)).softmax(-1) @ v


def test_weights_with_another_reader_stay_in_float16():
    q, k, v, keep, t = inputs()
    q.data[..., 0], k.data[..., 0] = 0, 0
    spy = assert_keeps_contract(returns_weights, q, k, v, keep, t)
    assert [finding.fixed for finding in spy.findings] == [True]
    products = [line for line in spy.after[0].splitlines() if "bmm(" in line or "matmul(" in line]
    assert "scaled_bmm" in products[0] and all(": f16[" in line for line in products)


@cases(
    {
        "both kinds of mask": both_kinds_of_mask,
        "a fill that does not hide": lambda q, k, v, keep, t: (q @ k.mT / 8).masked_fill(keep, 0).softmax(-1) @ v,
        "a scale for each key": lambda q, k, v, keep, t: (q @ k.mT / t.repeat(1, 3, 1).flatten()).softmax(-1) @ v,
        "over queries": lambda q, k, v, keep, t: (q @ k.mT / 8).softmax(-2) @ v,
        "detached weights": lambda q, k, v, keep, t: (q @ k.mT / 8).softmax(-1).detach() @ v,
        "tested for NaN": lambda q, k, v, keep, t: ((q @ k.mT / 8 + keep.half().log()).softmax(-1) @ v).isnan(),
    }
)
def test_what_a_fused_call_would_change(program):
    spy = assert_keeps_contract(program, *inputs(), codegen=False)
    assert "attention(" not in spy.after[0] and spy.findings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes_have_no_defect(dtype):
    assert_left_alone(textbook, *inputs(dtype=dtype))


def test_a_scale_in_baddbmm_is_no_defect():
    assert_left_alone(
        lambda q, k, v: torch.baddbmm(q[..., :1], q, k.mT, alpha=0.125).softmax(-1) @ v, *(x[0] for x in inputs()[:3])
    )


@DEVICES
def test_the_generated_code_multiplies_nothing_else(device):
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled(grouped, Spy()), *inputs(device))
    assert "torch.ops.aten._scaled_dot_product" in code and "extern_kernels." not in code


OVERFLOWING_MASKS = {
    "a sum": (torch.float32, lambda keep, dtype, low: additive(keep, dtype, low) + additive(keep[..., :1], dtype, low)),
    "a cast": (torch.bfloat16, lambda keep, dtype, low: additive(keep, torch.float32, torch.finfo().min).to(dtype)),
}


@pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
@DEVICES
@cases(OVERFLOWING_MASKS, "dtype, mask")
def test_a_mended_mask_keeps_the_fusion_that_stock_makes(dtype, mask, device):
    dtype = torch.bfloat16 if device == "cuda" else dtype  # There, stock fuses float32 only under TF32.

    def program(q, k, v, keep):
        return (q @ k.transpose(-2, -1) / 8.0 + mask(keep, q.dtype, torch.finfo(dtype).min)).softmax(-1) @ v

    arguments = *torch.randn(3, BATCH, HEADS, LENGTH, WIDTH, device=device).to(dtype), inputs(device)[3]
    assert program(*arguments).isnan().any()
    _, (stock,) = run_and_get_code(compiled(program, "inductor"), *arguments)
    got, (ours,) = run_and_get_code(compiled(program, spy := Spy()), *arguments)
    assert "torch.ops.aten._scaled_dot_product" in stock and "torch.ops.aten._scaled_dot_product" in ours
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [("mask-overflow", True)]
    assert got.isfinite().all() and not spy.second_pass
    want = program(*in_float64(arguments))
    torch.testing.assert_close(
        got[0].double(), want[0], rtol=0, atol=LENGTH * torch.finfo(dtype).eps * want.abs().max()
    )


@pytest.mark.parametrize("codegen", [False, True])
@cases(OVERFLOWING_MASKS, "dtype, mask")
def test_a_mended_mask_where_nothing_is_fused(dtype, mask, codegen):
    def program(q, k, keep):
        return (q @ k.mT + mask(keep, q.dtype, torch.finfo(dtype).min)).softmax(-1)

    q, k = (torch.randn(BATCH, HEADS, LENGTH, 4).to(dtype).requires_grad_() for _ in range(2))
    weights, *gradients = evaluate(program, (q, k, inputs()[3]), Spy(codegen))
    assert (weights[-1, :, -3:] == torch.tensor(1 / LENGTH, dtype=dtype)).all()
    assert all(gradient.isfinite().all() for gradient in gradients)
