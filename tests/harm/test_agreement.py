"""Values that agree in the source still do after a repair, and values that differ are not taken for one."""

import math

import pytest
import torch
import torch.nn.functional as F

from fixed_inductor.testing.running import assert_no_rule_failed, compiled
from fixed_inductor.testing.spy import Spy
from harm.support import AMAX, BF16, CAST, DOWNCAST, E4M3, F16, LOG, MASK, OVERFLOW, U8, WRAP, data, flags, keeps, leaf

E8M0 = torch.float8_e8m0fnu


def run(program, *inputs, codegen=False):
    result = compiled(program, spy := Spy(codegen))(*inputs)
    assert_no_rule_failed(spy)
    return result, {(finding.rule, finding.fixed) for finding in spy.findings}


def test_a_threshold_that_is_taken_from_rounded_positions_keeps_its_keys():
    def kept(scores):
        scores = scores + torch.arange(300).to(scores.dtype) * 0.5
        return (scores >= scores.topk(4).values[:, -1:]).sum(-1)

    counts, findings = run(kept, data(64, 300, dtype=BF16))
    assert counts.min() >= 4 and findings == {("narrow-integers", False)}


WINNERS = {
    "both widened": lambda votes: votes.float() == votes.max().float(),
    "one widened": lambda votes: votes.float() == votes.max(),
    "none widened": lambda votes: votes == votes.max(),
    "by a sort": lambda votes: votes.float() - votes.sort().values[-1].float() == 0,
    "by magnitude": lambda votes: votes.abs() == votes.abs().max(),
    "by rank": lambda votes: votes.float() == votes.kthvalue(4).values,
    "beside a mask": lambda votes: votes == (votes + votes.new_tensor([0, 0, 0, -1e4])).max(),
    "nearly": lambda votes: votes.isclose(votes.max()),
    "between two bounds": lambda votes: (votes == torch.stack([votes.min(), votes.max()])[:, None]).any(-1).all(),
}


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("winner", WINNERS.values(), ids=WINNERS)
def test_a_total_equals_its_own_maximum(winner, codegen):
    def elect(weights, choices):
        return winner(weights.new_zeros(4).index_add_(0, choices, weights))

    won, findings = run(elect, torch.rand(200).to(BF16), torch.arange(200) % 7 % 4, codegen=codegen)
    assert won.sum() >= 1 and findings == {("narrow-accumulator", True)}


def test_a_drawdown_is_never_negative():
    def drawdown(returns):
        wealth = returns.cumsum(-1)
        return wealth.cummax(-1).values.float() - wealth.float()

    result, findings = run(drawdown, data(4, 64, dtype=BF16), codegen=True)
    assert result.min() == 0 and findings == {("narrow-accumulator", True)}


def test_no_total_exceeds_the_largest_magnitude():
    def shares(x):
        steps = x.cumsum(-1)
        return (steps[:, 1:] - torch.cat([-steps.abs().amax(-1, keepdim=True)] * 63, -1)).amin(-1)

    result, findings = run(shares, -torch.rand(32, 64).to(BF16), codegen=True)
    assert not result.any() and findings == {("narrow-accumulator", True)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_backward_of_a_maximum_finds_its_total(device):
    """Each column's gradient goes to the terms of its largest totals, and adds up to their number for one total."""

    def readout(messages, nodes):
        return messages.new_zeros(4, 8).index_add(0, nodes, messages).relu().amax(0)

    messages = torch.rand(128, 8, device=device).to(BF16).requires_grad_()
    result, findings = run(readout, messages, torch.arange(128, device=device) % 4, codegen=True)
    (gradient,) = torch.autograd.grad(result.sum(), messages)
    torch.testing.assert_close(gradient.float().sum(0).cpu(), torch.full((8,), 32.0), rtol=2**-8, atol=0)
    assert findings == {("narrow-accumulator", True)}


SCORES = {
    "centred": (DOWNCAST, lambda x: x - x.logsumexp(-1, keepdim=True)),
    "normalised": (OVERFLOW, lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-4).rsqrt()),
    "scaled": (OVERFLOW, lambda x: x @ x.flip(0).T / x.abs().amax()),
}


@pytest.mark.parametrize("rule, scores", SCORES.values(), ids=SCORES)
def test_widened_scores_reach_their_own_threshold(rule, scores):
    def kept(x):
        y = scores(x)
        return (y.float() >= y.topk(4).values[:, -1:]).sum(-1)

    counts, findings = run(kept, data(32, 16, dtype=F16))
    assert counts.min() >= 4 and findings == {(rule, True)}


def test_equal_rewards_have_no_advantage():
    """A mean of four equal numbers is exact."""

    def advantages(parts):
        rewards = parts.mean(-1)
        return rewards - rewards.view(-1, 4).mean(1).repeat_interleave(4), rewards

    (result, _), findings = run(advantages, torch.rand(2, 24).to(BF16).repeat_interleave(4, 0))
    assert not result.any() and findings == {(DOWNCAST, True)}


AVERAGES = {
    "convolution": lambda x: F.conv2d(x, torch.full((1, 1, 4, 4), 1 / 16, dtype=BF16)),
    "pool": lambda x: F.avg_pool2d(x, 3, 1),
    "mean": lambda x: x.mean(-1),
}


@pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)
def test_an_image_is_as_similar_to_itself_as_can_be(average):
    """Moments near 1 are off by 2^-23 in fp32, beside a denominator of 9e-4. The quotient is rounded to bf16."""

    def structure(x, y):
        a, b = average(x), average(y)
        return (2 * (average(x * y) - a * b) + 9e-4) / (average(x * x + y * y) - (a * a + b * b) + 9e-4)

    image = (0.7 + 0.2 * torch.rand(1, 1, 8, 8)).to(BF16)
    similarity, findings = run(structure, image, image.clone())
    assert (similarity - 1).abs().max() <= 2**-6 and findings == {("cancelled-squares", True)}


SHARES = {
    "in the total": lambda own, rest: own / (own.detach() + rest),
    "in the numerator": lambda own, rest: own.detach() / (own + rest),
}


@pytest.mark.parametrize("share", SHARES.values(), ids=SHARES)
def test_a_detached_term_of_a_share_gets_no_gradient(share):
    keeps(lambda x, y: -share(x.exp(), y.exp().sum(-1)).log(), leaf(4), leaf(4, 3), repaired=[LOG])


def test_a_covariance_with_a_detached_copy_is_no_variance():
    def covariance(x, gain):
        a, b = x * gain, x.detach() * gain
        return (a * b).mean(0) - a.mean(0) * b.mean(0)

    keeps(covariance, leaf(8, 3), leaf(3), repaired=["cancelled-squares"])


@pytest.mark.parametrize("prior", [torch.tensor(0.25), torch.tensor(0.25).double(), torch.tensor([1, 2, 3, 4])])
def test_a_divergence_from_a_prior_of_another_dtype_keeps_its_own(prior):
    def divergence(logits, prior, weights):
        p = logits.softmax(-1)
        return (p * (p / prior).log()) @ weights

    result, findings = run(divergence, leaf(2, 4, dtype=BF16), prior, data(4, 1, dtype=BF16))
    assert result.dtype == BF16 and findings == {(LOG, True)}


ROUNDED_FIRST = {
    "exp2": (lambda scale: scale.log2().ceil().exp2(), E8M0),
    "a power, with an offset": (lambda scale: 2 ** (scale.log2().floor() + 1), E8M0),
    "bits": (lambda scale: (scale.view(torch.int32) & 0x7F800000).view(torch.float32) * 2, E8M0),
    "a round trip": (lambda scale: scale.clamp(2**-6, 448).to(E4M3).float(), E4M3),
}


@pytest.mark.parametrize("rounded, dtype", ROUNDED_FIRST.values(), ids=ROUNDED_FIRST)
def test_a_scale_that_is_rounded_first_may_be_stored_in_a_byte(rounded, dtype):
    def quantize(x):
        scale = rounded(x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448)
        return (x / scale).clamp(-448, 448).to(E4M3), scale.to(dtype)

    assert run(quantize, data(2, 4))[1] == set()


def test_a_masked_blend_with_a_trained_scalar_weight_is_repaired():
    def blend(x, y, keep, weight):
        return torch.where(keep, torch.lerp(x.exp(), y, weight), 0)

    keep, weight = flags(2, 3), torch.tensor(0.5, requires_grad=True)
    keep[0, 1] = False
    x = data(2, 3, dtype=BF16).masked_fill(~keep, math.inf).requires_grad_()
    result, findings = run(blend, x, leaf(2, 3, dtype=BF16), keep, weight)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(result.sum(), (x, weight)))
    assert findings == {("masked-infinity", True)}


def test_one_factor_for_all_elements_is_not_hidden_by_a_mask():
    keeps(lambda x, keep: x * keep * x.float().square().mean().rsqrt(), data(4, 8, dtype=BF16), flags(4, 8))


STEPS = {
    "clamped": lambda speed, cell: (0.9 / speed.abs().max() * cell[0]).clamp(max=0.5),
    "the least": lambda speed, cell: (cell * (1 / speed.abs().amax(-1))).min(),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_an_infinite_time_step_loses_to_its_limit(step):
    keeps(step, data(2, 8), torch.full((2,), 0.1))


def test_the_inverse_of_a_scale_with_a_margin_stays_zero():
    def quantize(x):
        scale = 448 / x.abs().amax(-1, keepdim=True) * 0.5
        return x * scale, 1 / scale

    (scaled, inverse), findings = run(quantize, torch.zeros(2, 4))
    assert not scaled.any() and not inverse.any() and findings == {(AMAX, True)}


def test_a_counter_may_wrap_between_readings():
    ticks = torch.tensor([250, 253, 1, 4, 9], dtype=U8)
    keeps(lambda t, period: (t[1:] - t[:-1]).float() * period, ticks, torch.tensor(0.5), reported=[WRAP])


def test_a_label_of_zero_may_wrap_to_the_ignore_index():
    keeps(lambda x: ((x * 255).round().long() - 1).to(U8), torch.arange(4) / 255, reported=[CAST])


LOWEST = torch.finfo(torch.float32).min


def masked(scores, first, second):
    return scores + torch.where(first, 0, LOWEST) + torch.where(second, 0, LOWEST)


SHIFTS = {
    "rounded": lambda x: x - x.amax(-1, keepdim=True).to(BF16),
    "with the only gradient": lambda x: x.detach() - x.amax(-1, keepdim=True),
}


@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_a_maximum_that_differs_from_the_scores_own_is_kept(shift):
    keeps(lambda *inputs: shift(masked(*inputs)).exp(), leaf(4, 8), flags(4, 8), flags(4, 8), reported=[MASK])


def test_masked_log_probabilities_stay_as_low_as_they_were():
    first, second = flags(4, 8), flags(4, 8)
    result, findings = run(lambda *inputs: masked(*inputs).log_softmax(-1), data(4, 8), first, second)
    assert torch.equal(result > LOWEST, first & second) and findings == {(MASK, True)}


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("probability", [torch.sigmoid, lambda x: x.softmax(-1)], ids=["sigmoid", "softmax"])
def test_a_student_that_equals_its_teacher_has_no_divergence(probability, dtype):
    def divergence(student, teacher):
        return F.kl_div(probability(student).log().t(), probability(teacher).t(), reduction="batchmean")

    logits = data(4, 8, dtype=dtype, scale=10)
    result, findings = run(divergence, logits, logits.clone(), codegen=True)
    assert result == 0 and findings == {(LOG, True)}


def test_the_divergence_of_a_sigmoid_from_itself_has_no_gradient():
    def divergence(x):
        return F.kl_div((p := x.sigmoid()).log(), p, reduction="sum")

    x = leaf(4, 8, scale=20)
    result, findings = run(divergence, x, codegen=True)
    assert not torch.autograd.grad(result, x)[0].any() and findings == {(LOG, True)}


def test_a_point_is_at_no_distance_from_itself_with_lengths_that_are_given():
    """The products are whole numbers that fp32 holds, so they round to fp16 as the given lengths did."""

    def distances(x, lengths):
        return (lengths[:, None] + lengths - 2 * x @ x.T).sqrt().diagonal()

    x = torch.randint(10, 20, (32, 16)).to(F16)
    result, findings = run(distances, x, x.float().square().sum(-1).half(), codegen=True)
    assert not result.any() and not findings


def test_a_maximum_tells_apart_what_only_the_rounding_would_tie():
    def best(x):
        variance = x.square().mean(-1) - x.mean(-1).square()
        return variance.max(0).indices

    x = (torch.tensor([[1.0], [3], [2]]) * torch.tensor([300.0, -300])).to(F16)
    assert run(best, x, codegen=True)[0] == 1


def test_a_prediction_that_is_broadcast_keeps_its_batch_size():
    def divergence(prior, logits):
        return F.kl_div(prior.softmax(-1).log(), logits.softmax(-1), reduction="batchmean")

    keeps(divergence, leaf(1, 16), leaf(8, 16), repaired=[LOG])


@pytest.mark.parametrize("codegen", [False, True])
def test_a_widened_difference_is_below_zero_only_where_it_is_so_in_float16(codegen):
    """In the first column, 1 - (1 + 2^-12) is 0 in fp16. In the second, the NaN means that there is no solution."""

    def root(a, b):
        return (a.square().sum(0) - b.square().sum(0)).sqrt()

    a, b = torch.tensor([[[1, 1], [0, 0]], [[1, 1], [2**-6, 1]]], dtype=F16)
    result, findings = run(root, a, b, codegen=codegen)
    assert result[0] == 0 and result[1].isnan() and findings == {(OVERFLOW, True)}
