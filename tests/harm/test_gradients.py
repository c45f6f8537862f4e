"""Repairs that could give the right values and the wrong gradients."""

import copy
import math

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fixed_inductor.testing import assert_left_alone
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy
from harm.support import (
    AMAX,
    BF16,
    CAST,
    COPY,
    DOWNCAST,
    E5M2,
    EPSILON,
    F16,
    LOG,
    MASK,
    OVERFLOW,
    POSITIONS,
    STACK,
    WRAP,
    codes,
    data,
    flags,
    fp8_parts,
    is_not_repaired,
    keeps,
    leaf,
)


def test_complement_is_taken_without_gradients():
    """The weight of each example is a constant of the loss."""

    def program(logits):
        p = logits.sigmoid()
        with torch.no_grad():
            miss = 1 - p
        return -miss.log() * p

    keeps(program, leaf(3, 4), repaired=[LOG])


def test_negation_for_log1p_is_taken_without_gradients():
    def program(logits):
        p = logits.sigmoid()
        with torch.no_grad():
            minus = -p
        return minus.log1p() * logits

    keeps(program, leaf(3, 4), repaired=[LOG])


def test_normaliser_is_detached():
    keeps(lambda x: (x.exp() / x.exp().sum(-1, keepdim=True).detach()).log(), leaf(3, 4), repaired=[LOG])


def test_importance_ratio_against_a_frozen_copy():
    def program(logits, actions):
        p = logits.softmax(-1)
        with torch.no_grad():
            old = p.gather(1, actions)
        return (p.gather(1, actions) / old).log()

    keeps(program, leaf(3, 4), torch.tensor([[0], [3], [1]]), repaired=[LOG])


def test_straight_through_sample_picks_a_probability():
    def program(logits):
        p = logits.softmax(-1)
        hard = F.one_hot(p.argmax(-1), 4) + p - p.detach()
        return (hard * p).sum(-1).log()

    assert_left_alone(program, leaf(3, 4))


def test_mixture_with_a_component_switched_off():
    def program(gates, log_densities, active):
        weights = gates.masked_fill(~active, -math.inf).softmax(-1)
        return (weights * log_densities.exp()).sum(-1).log()

    keeps(program, leaf(3, 4), leaf(3, 4), flags(3, 4), repaired=[LOG])


def test_risk_sets_that_start_with_censored_rows():
    def program(risk, at_risk):
        return (risk.exp() * at_risk).cumsum(0)[2:].log()

    keeps(program, leaf(6), torch.tensor([False, False, True, False, True, True]), repaired=[LOG])


def test_soft_labels_are_learned_through_xlogy():
    labels = torch.tensor([[0.0, 0.25, 0.75], [1, 0, 0]], requires_grad=True)
    keeps(lambda t, x: torch.xlogy(t, x.softmax(-1)), labels, leaf(2, 3), repaired=[LOG])


def test_entropy_with_detached_weights():
    keeps(lambda p: p.detach() * p.log2(), torch.rand(3, 4).requires_grad_(), repaired=[LOG])


def test_divergence_trains_the_reference():
    keeps(lambda p, q: (p * (p / q).log()).sum(-1), *(torch.rand(3, 4).requires_grad_() for _ in "pq"), repaired=[LOG])


def test_gradient_of_probabilities_is_reversed():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    assert_left_alone(lambda x: Reverse.apply(x.sigmoid()).log(), leaf(3, 4), reported=LOG)


def test_hook_scales_the_gradient_of_probabilities():
    def program(logits):
        p = logits.sigmoid()
        p.register_hook(lambda grad: grad * 0.1)
        return p.log()

    is_not_repaired(program, leaf(3, 4))


def test_checkpointed_preference_loss():
    def program(a, b):
        return checkpoint(lambda a, b: -(a - b).sigmoid().log(), a, b, use_reentrant=False) * a

    keeps(program, leaf(5), leaf(5), repaired=[LOG])


def test_baseline_is_averaged_without_gradients():
    def program(rewards):
        with torch.no_grad():
            baseline = rewards.mean(-1, keepdim=True)
        return (rewards - baseline) * rewards

    keeps(program, leaf(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_only_the_cast_of_the_mean_is_without_gradients():
    def program(x):
        mean = x.float().mean(-1, keepdim=True)
        with torch.no_grad():
            centre = mean.to(x.dtype)
        return x - centre, mean

    keeps(program, leaf(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_mean_is_subtracted_with_and_without_gradients():
    def program(x):
        mean = x.mean(0)
        with torch.no_grad():
            signs = (x - mean).tanh()
        return (x - mean) * signs

    keeps(program, leaf(6, 4, dtype=F16), repaired=[DOWNCAST])


def test_backward_centres_the_gradient():
    class Centralise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w * 1

        @staticmethod
        def backward(ctx, grad):
            return grad - grad.mean(-1, keepdim=True)

    keeps(lambda w, x: Centralise.apply(w) * x, leaf(3, 8, dtype=BF16), data(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_straight_through_rounding_of_a_mean():
    def program(x):
        mean = x.mean(-1, keepdim=True)
        return x - (mean + (mean.bfloat16().float() - mean).detach())

    assert_left_alone(program, leaf(3, 8))


def test_straight_through_quantizer_with_a_live_scale():
    def program(w):
        step = w.abs().amax(-1, keepdim=True) / 7
        levels = w / step
        return (levels + (levels.round() - levels).detach()) * step

    keeps(program, leaf(3, 8), repaired=[AMAX])


def test_scale_is_measured_without_gradients():
    def program(x):
        with torch.no_grad():
            gain = x.abs().amax(-1, keepdim=True).reciprocal()
        return x * gain

    keeps(program, leaf(3, 8), repaired=[AMAX])


def test_learned_scale_of_an_fp8_cast():
    def program(x, scale):
        return (x / scale).to(E5M2).float() * scale

    keeps(program, leaf(3, 8), torch.tensor(0.5, requires_grad=True), repaired=[CAST])


def test_scale_and_zero_point_of_frozen_codes():
    def program(x, q, zero, scale):
        return F.linear(x, (q - zero) * scale)

    def meant(x, q, zero, scale):
        return F.linear(x, (q.int() - zero) * scale)

    keeps(program, leaf(2, 4), codes(3, 4, low=8), codes(3, 1, high=8), leaf(3, 1), meant=meant, repaired=[WRAP])


def test_product_is_upcast_and_then_averaged_over_many_rows():
    """The quotient is far below what fp16 can hold, and is never in fp16."""
    inputs = leaf(6, 4, dtype=F16, scale=0.05), leaf(6, 4, dtype=F16, scale=0.05)
    keeps(lambda a, b: (a.T @ b).float() / 1_000_000, *inputs, repaired=[OVERFLOW])


def test_loss_scale_reaches_an_upcast_product():
    """The gradient fits fp16 only once it has been divided."""

    def program(a, b):
        return (a @ b.T).float() / 64 * 2.0**18

    keeps(program, leaf(3, 8, dtype=F16, scale=0.1), leaf(3, 8, dtype=F16, scale=0.1), repaired=[OVERFLOW])


def test_norm_is_a_constant_of_the_loss():
    keeps(lambda x: x / x.square().sum(-1, keepdim=True).detach().sqrt(), leaf(3, 8, dtype=F16), repaired=[OVERFLOW])


def test_guarded_target_is_normalised_without_gradients():
    def program(online, target):
        with torch.no_grad():
            target = F.normalize(target)
        return F.normalize(online) * target

    keeps(program, leaf(3, 8, dtype=F16), leaf(3, 8, dtype=F16), repaired=[EPSILON])


def test_learned_frequencies_under_rounded_positions():
    def program(frequencies):
        return (torch.arange(250, 262).to(BF16)[:, None] * frequencies).sin()

    keeps(program, leaf(4, dtype=BF16, scale=0.1), repaired=[POSITIONS])


def test_prior_is_added_beside_an_overflowing_mask():
    def program(logits, prior, keep):
        return (logits + prior + torch.where(keep, 0.0, -1e9).half()).log_softmax(-1)[:, 0]

    keeps(program, leaf(3, 5, dtype=F16), leaf(5, dtype=F16), flags(3, 5), repaired=[MASK])


def test_scales_of_equal_parts_are_trained():
    parts, _ = fp8_parts()

    def program(parts, scales):
        return (
            torch.cat([part.float() * scale for part, scale in zip(parts, scales, strict=True)])
            / torch.stack(scales).max()
        )

    assert_left_alone(program, parts, [torch.tensor(x, requires_grad=True) for x in (0.01, 0.02)])


def test_copied_scale_is_read_by_backward():
    def program(x, state):
        mine = copy.deepcopy(state)
        return x * mine["scale"]

    keeps(program, leaf(3, 4), {"scale": data(4), "spare": data(4)}, repaired=[COPY])


def test_joined_codes_are_detached_and_their_scale_is_trained():
    def program(parts, scales):
        return torch.cat(parts).float().detach() * torch.maximum(*scales)

    parts, scales = fp8_parts()
    _, *gradients = evaluate(program, (parts, [scale.requires_grad_() for scale in scales]), spy := Spy(codegen=False))
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(STACK, True)]
    assert gradients[1] != 0


def share_of_a_clamped_sum(weights):
    return weights[:, :1] / weights.sum(-1, keepdim=True).clamp(min=1e-3)


#: In each row a sum is NaN, and the clamp keeps that from the gradient of the third element.
SPOILED_ROWS = [[200, 200, -200], [math.inf, math.inf, 1], [math.inf, math.nan, 1], [math.nan, 0, 1]]


def test_a_kept_element_overflows_under_a_clamp():
    def program(x, live):
        return share_of_a_clamped_sum((x.exp() + 1) * live)

    x = torch.tensor(SPOILED_ROWS, requires_grad=True)
    keeps(program, x, torch.tensor([True, False, True]).repeat(4, 1), reported=["masked-infinity"])


def test_a_clamp_stops_the_gradient_of_a_spoiled_softmax():
    def program(x, live):
        return share_of_a_clamped_sum(x.exp() * live)

    x = torch.tensor(SPOILED_ROWS, requires_grad=True)
    inputs = x, torch.tensor([True, False, True]).repeat(4, 1)
    keeps(program, *inputs, repaired=["unshifted-softmax"])
    _, gradient = evaluate(program, inputs, Spy(codegen=False))
    assert not gradient[:, 2].any()


def test_a_cast_under_no_grad_still_stops_the_gradient_of_a_logarithm():
    def program(x):
        p = x.sigmoid()
        with torch.no_grad():
            target = p.double()
        return target.log() * x

    keeps(program, leaf(4, 8), repaired=[LOG], codegen=True)


def test_dual_tensors_are_only_reported():
    def program(x, tangent):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual((forward_ad.make_dual(x, tangent).exp() + tangent.exp()).log()))

    keeps(program, data(4, 8), data(4, 8), reported=[LOG])


def test_a_cast_that_changes_nothing_keeps_the_gradient_under_no_grad():
    def program(x):
        mean = x.mean(-1, keepdim=True)
        with torch.no_grad():
            mean = mean.to(x.dtype)
        return x - mean

    keeps(program, leaf(4, 64, dtype=BF16), repaired=[DOWNCAST])
