"""What is reported as repaired has lost its symptom, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fixed_inductor.testing.running import evaluate, in_float64
from fixed_inductor.testing.spy import Spy
from harm.support import (
    AMAX,
    BF16,
    CAST,
    DOWNCAST,
    EPSILON,
    F16,
    LOG,
    MASK,
    OVERFLOW,
    RECAST,
    U8,
    WRAP,
    codes,
    data,
    flags,
    leaf,
)


def assert_cured(program, *inputs, repaired, exact=None, codegen=False, tolerance=0.02):
    """Eager mode is far from float64, and the compiled program is near it."""

    def are_near(got):
        pairs = zip(got, want, strict=True)
        return [bool((a.double() - b).abs().max() <= tolerance * b.abs().max()) for a, b in pairs]

    spy, want = Spy(codegen), [x.double() for x in evaluate(exact or program, in_float64(inputs))]
    got = evaluate(program, inputs, spy)
    assert not all(are_near(evaluate(program, inputs)))
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(rule, True) for rule in repaired}
    assert all(are_near(got))


def softmax_by_hand(scores, padding, segments):
    scores = scores + padding + segments
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize("emulate", [False, True])
def test_softmax_by_hand_under_two_masks(emulate):
    mask = torch.zeros(3, 6, dtype=F16).masked_fill(~flags(3, 6), torch.finfo(F16).min)
    mask[1] = torch.finfo(F16).min
    inputs, spy = (leaf(3, 6, dtype=F16), mask, mask.clone()), Spy()
    assert not evaluate(softmax_by_hand, inputs)[1].isfinite().all()
    weights, gradient = evaluate(softmax_by_hand, inputs, spy, options={"emulate_precision_casts": emulate})
    assert (MASK, True) in [(finding.rule, finding.fixed) for finding in spy.findings]
    assert gradient.isfinite().all()
    torch.testing.assert_close(weights.sum(-1), torch.ones(3, dtype=F16), rtol=0, atol=4e-3)


def test_softmax_by_hand_under_a_constant_beyond_float16():
    def program(scores, keep):
        scores = scores + (1 - keep.to(scores.dtype)) * -1e9
        weights = torch.exp(scores - scores.max(-1, keepdim=True).values)
        return weights / weights.sum(-1, keepdim=True)

    keep, spy = flags(3, 6), Spy()
    keep[1] = False
    inputs = leaf(3, 6, dtype=F16), keep
    got, want = evaluate(program, inputs, spy), evaluate(program, in_float64(inputs))
    assert (MASK, True) in [(finding.rule, finding.fixed) for finding in spy.findings]
    for a, b in zip(got, want, strict=True):
        assert a.isfinite().all()
        torch.testing.assert_close(a[::2].double(), b[::2], rtol=0, atol=2e-3)


def test_info_nce_in_float16():
    def program(a, b):
        similarity = (F.normalize(a) @ F.normalize(b).T / 0.05).exp()
        return -(similarity.diagonal() / similarity.sum(-1)).log().mean()

    a = data(6, 8, dtype=F16)
    b = a + data(6, 8, dtype=F16)
    assert_cured(program, a.requires_grad_(), b.requires_grad_(), repaired=[LOG, EPSILON, OVERFLOW], codegen=True)


def test_contrastive_loss_that_masks_out_each_sample_itself():
    def program(z):
        similarity = torch.exp(z @ z.T / 0.07) * ~torch.eye(6, dtype=torch.bool)
        return -torch.log(torch.exp((z * z.roll(3, 0)).sum(-1) / 0.07) / similarity.sum(-1)).mean()

    assert_cured(program, F.normalize(data(6, 8)).half().requires_grad_(), repaired=[LOG, OVERFLOW])


def test_binary_cross_entropy_by_hand():
    def program(logits, labels):
        p = logits.sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log())

    logits = torch.tensor([-120.0, 30, 0.5, 120], requires_grad=True)

    def exact(logits, labels):
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    assert_cured(program, logits, torch.tensor([1.0, 0, 1, 1]), exact=exact, repaired=[LOG])


def test_entropy_of_a_masked_policy():
    def program(logits, legal):
        p = logits.masked_fill(~legal, -math.inf).softmax(-1)
        return -(p * p.log()).sum(-1)

    def exact(logits, legal):
        log_p = logits.masked_fill(~legal, -1e4).log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)

    assert_cured(program, leaf(3, 6), flags(3, 6), exact=exact, repaired=[LOG])


def test_divergence_where_both_sides_are_masked():
    def program(student, teacher, legal):
        p, q = (x.masked_fill(~legal, -math.inf).softmax(-1) for x in (student, teacher))
        return (p * (p.log() - q.log())).sum(-1)

    def exact(student, teacher, legal):
        log_p, log_q = (x.masked_fill(~legal, -1e4).log_softmax(-1) for x in (student, teacher))
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    assert_cured(program, leaf(3, 6), leaf(3, 6), flags(3, 6), exact=exact, repaired=[LOG])


def test_divergence_of_histograms_with_a_shared_empty_bin():
    def exact(p, q):
        return p * (p.clamp(min=1e-300).log() - q.clamp(min=1e-300).log()) * (p > 0)

    p, q = torch.tensor([0, 0.25, 0.75]), torch.tensor([0, 0.5, 0.5], requires_grad=True)
    assert_cured(lambda p, q: p * (p.log() - q.log()), p, q, exact=exact, repaired=[LOG])


def test_zero_point_that_is_stored_less_one():
    def exact(q, zero, scale):
        return (q.int() - zero - 1) * scale

    inputs = codes(3, 8, high=16), codes(3, 1, low=6, high=9), data(3, 1)
    assert_cured(lambda q, zero, scale: (q - zero - 1) * scale, *inputs, exact=exact, repaired=[WRAP])


def test_both_factors_of_an_integer_product_have_zero_points():
    def program(a, b, scale):
        return ((a - 128).int() @ (b - 120).int()) * scale

    def exact(a, b, scale):
        return ((a.int() - 128) @ (b.int() - 120)) * scale

    assert_cured(program, codes(3, 8), codes(8, 2), data(2), exact=exact, repaired=[WRAP])


def test_zero_row_under_a_scale_that_is_inverted_twice():
    def program(x):
        gain = 7 / x.abs().amax(-1, keepdim=True)
        return (x * gain).round() / gain

    def exact(x):
        gain = 7 / x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        return (x * gain).round() / gain

    assert_cured(program, data(3, 8) * torch.tensor([[1], [0], [1]]), exact=exact, repaired=[AMAX])


def test_zero_block_under_two_levels_of_scales():
    def program(x):
        blocks = x.abs().amax(-1, keepdim=True)
        whole = blocks.amax()
        relative = blocks / whole
        return x / (relative * whole) + 1

    assert_cured(program, torch.zeros(3, 8), exact=lambda x: x + 1, repaired=[AMAX])


def test_layer_norm_by_hand_far_from_zero():
    def program(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-12).sqrt()

    x = (data(3, 8, scale=300) + 2e4).half().requires_grad_()
    assert_cured(program, x, repaired=[DOWNCAST, OVERFLOW])


def test_cosine_by_hand_of_large_vectors():
    def program(a, b):
        return (a * b).sum(-1) / ((a * a).sum(-1).sqrt() * (b * b).sum(-1).sqrt())

    assert_cured(program, leaf(3, 8, dtype=F16, scale=200), leaf(3, 8, dtype=F16, scale=200), repaired=[OVERFLOW])


def test_dice_loss_of_an_empty_mask():
    def program(p, target):
        return 1 - (2 * (p * target).sum(-1) + 1e-8) / (p.sum(-1) + target.sum(-1) + 1e-8) / 2

    p = (torch.rand(3, 8) * torch.tensor([[1], [0], [1]])).half()
    assert_cured(program, p, (p > 0.5).half(), repaired=[OVERFLOW])


def test_bright_pixels_in_bfloat16():
    def exact(x):
        return (x * 127.5 + 128).clamp(0, 255).to(U8)

    x = torch.tensor([-1.2, -1, 0, 0.996, 1, 1.2], dtype=BF16)
    assert_cured(lambda x: (x * 127.5 + 128).to(U8), x, exact=exact, repaired=[CAST])


def test_embedding_is_recast_inside_a_checkpoint():
    def program(ids, table):
        return checkpoint(lambda ids: F.embedding(ids, table).to(ids.dtype), ids, use_reentrant=False) * 0.5

    def exact(ids, table):
        return F.embedding(ids, table) * 0.5

    assert_cured(program, torch.tensor([0, 2, 2]), leaf(3, 8), exact=exact, repaired=[RECAST])


def test_positions_are_cast_to_the_dtype_of_a_recast_embedding():
    def program(ids, table, positions):
        tokens = F.embedding(ids, table, padding_idx=0).type_as(ids)
        return tokens + positions.to(tokens.dtype)

    def exact(ids, table, positions):
        return F.embedding(ids, table, padding_idx=0) + positions

    assert_cured(program, torch.tensor([0, 2, 2]), leaf(3, 8), leaf(3, 8), exact=exact, repaired=[RECAST])


@pytest.mark.parametrize("codegen", [False, True])
def test_a_distance_from_itself_under_a_lost_epsilon_has_a_finite_gradient(codegen):
    """Whole numbers cancel exactly, which leaves the epsilon alone under the root."""

    def distances(x):
        lengths = x.square().sum(-1)
        return (lengths[:, None] + lengths - 2 * x @ x.T + 1e-12).sqrt()

    x = torch.randint(-4, 5, (6, 16)).half().requires_grad_()
    _, want = evaluate(distances, in_float64([x]))
    _, got = evaluate(distances, [x], Spy(codegen))
    torch.testing.assert_close(got.double(), want, rtol=2**-8, atol=2**-6)
