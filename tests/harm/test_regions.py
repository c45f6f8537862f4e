"""Repairs inside transforms and subgraphs, and fp32 regions that take in unusual ops."""

import copy
import math

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.testing.running import compiled, evaluate, in_float64
from fixed_inductor.testing.spy import Spy
from harm.support import (
    BF16,
    CAST,
    DOWNCAST,
    E5M2,
    EPSILON,
    F16,
    F32,
    LOG,
    OVERFLOW,
    POSITIONS,
    U8,
    data,
    flags,
    fuses,
    is_not_repaired,
    keeps,
    leaf,
    qkv,
)


def assert_generated_code_is_right(program, *inputs, repaired):
    """For repairs that come after autograd, which only generated code holds."""
    spy = Spy()
    for got, want in zip(evaluate(program, inputs, spy), evaluate(program, in_float64(inputs)), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=2**-8)
    assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(rule, True) for rule in repaired}


def test_attention_in_a_checkpoint():
    def attend(q, k, v):
        return (q @ k.mT / 3).softmax(-1) @ v

    spy = keeps(lambda *x: checkpoint(attend, *x, use_reentrant=False), *qkv(), repaired=[OVERFLOW])
    assert not spy.second_pass


def test_attention_mapped_over_heads():
    def attend(q, k, v):
        return (q @ k.T / 3).softmax(1) @ v

    assert_generated_code_is_right(torch.vmap(attend), *(x.detach() for x in qkv(batch=(2,))), repaired=[OVERFLOW])


def test_latent_queries_are_expanded_over_the_batch():
    def program(latents, k, v):
        return (latents.expand(2, 2, -1, -1) @ k.mT / 3).softmax(-1) @ v

    fuses(program, leaf(3, 8, dtype=F16), *qkv()[1:])


def test_only_the_scores_are_computed_under_autocast():
    def program(q, k, v):
        with torch.autocast("cpu", F16):
            scores = q @ k.mT / 3
        return scores.float().softmax(-1) @ v

    keeps(program, leaf(2, 5, 8), leaf(2, 5, 8), leaf(2, 5, 8), repaired=[OVERFLOW])


def test_only_the_values_are_mixed_under_autocast():
    def program(q, k, v):
        weights = (q @ k.mT / 3).softmax(-1, dtype=F32)
        with torch.autocast("cpu", F16):
            return weights @ v

    fuses(program, *qkv()[:2], leaf(2, 2, 5, 8))


def test_centring_in_one_branch():
    def program(x, is_training):
        return torch.cond(is_training, lambda x: x - x.mean(0), lambda x: x * 2, (x,))

    x = data(6, 4, dtype=BF16)
    keeps(program, x, torch.tensor(True), later=[(x, torch.tensor(False))], repaired=[DOWNCAST])


def test_score_function_of_a_mixture():
    score = torch.func.grad(lambda x, means: (-(x - means).square()).exp().sum().log())
    keeps(lambda x, means: score(x, means), data(), data(4))


def test_directional_derivative_of_a_log_likelihood():
    def program(x, direction):
        return torch.func.jvp(lambda x: x.sigmoid().log(), (x,), (direction,))

    keeps(program, data(4), data(4), repaired=[LOG])


def test_directional_derivative_of_attention():
    def program(q, k, v, direction):
        return torch.func.jvp(lambda q: (q @ k.mT / 3).softmax(-1) @ v, (q,), (direction,))

    assert_generated_code_is_right(program, *(x.detach() for x in (*qkv(), qkv()[0])), repaired=[OVERFLOW, DOWNCAST])


def test_directional_derivative_has_a_float64_reference():
    x, w, direction = (data(3, 3, dtype=F16) for _ in range(3))
    mode = Float64Mode()
    with mode.active():
        _, slope = torch.func.jvp(lambda x: x @ w, (x,), (direction,))
    torch.testing.assert_close(mode.exact(slope), direction.double() @ w.double())


def test_gradient_of_a_quantizer_is_taken_in_the_graph():
    def program(x):
        return torch.func.grad(lambda x: ((x * 4).to(E5M2).float() * x).sum())(x)

    keeps(program, data(3, 8), repaired=[CAST])


def test_squares_are_scattered_before_their_root():
    def program(x, slots):
        return x.new_ones(3, 6).scatter(1, slots, x.square()).sqrt()

    keeps(program, leaf(3, 2, dtype=F16), torch.tensor([[0, 5], [1, 2], [4, 3]]), repaired=[OVERFLOW])


def test_window_sums_from_a_padded_running_sum():
    def program(x):
        running = F.pad(x.cumsum(-1), (1, 0))
        return (running[:, 4:] - running[:, :-4]) / 4

    keeps(program, leaf(3, 8, dtype=F16), repaired=[OVERFLOW])


def test_distances_hide_the_diagonal_with_the_largest_number():
    def program(x):
        squares = (x[:, None] - x).square().sum(-1)
        return squares.masked_fill(torch.eye(4, dtype=torch.bool), torch.finfo(x.dtype).max).sqrt().amin(-1)

    keeps(program, leaf(4, 3, dtype=F16), repaired=[OVERFLOW])


def test_products_that_are_no_plain_matmul():
    def program(a, b):
        return torch.tensordot(a, b, ([0], [0])) / 8, torch.linalg.vecdot(a, b) / 8, torch.outer(a[0], b[0]) / 8

    keeps(program, leaf(3, 4, dtype=F16), leaf(3, 4, dtype=F16), repaired=[OVERFLOW])


def test_root_of_a_squared_error_against_wider_targets():
    keeps(
        lambda x, y: F.mse_loss(x, y.type_as(x), reduction="sum").sqrt(),
        leaf(3, 8, dtype=F16),
        data(3, 8),
        repaired=[OVERFLOW],
    )


def test_mean_is_masked_with_a_zero_of_its_own_dtype():
    def program(x, real):
        mean = x.mean(-1, keepdim=True).expand_as(x)
        return x - torch.where(real, mean, mean.new_zeros(()))

    keeps(program, leaf(3, 8, dtype=F16), flags(3, 8), repaired=[DOWNCAST])


def test_empty_group_has_a_mean_of_zero():
    def program(x, member):
        return x - ((x * member).sum(-1, keepdim=True) / member.sum(-1, keepdim=True)).nan_to_num()

    keeps(program, data(3, 8, dtype=BF16), flags(3, 8) & torch.tensor([[True], [False], [True]]), repaired=[DOWNCAST])


def test_centred_channels_last_image_is_viewed():
    def program(x):
        x = x.permute(0, 3, 1, 2)
        return (x - x.mean((2, 3), keepdim=True)).permute(0, 2, 3, 1).view(2, -1)

    keeps(program, leaf(2, 3, 3, 4, dtype=BF16), repaired=[DOWNCAST])


def test_bits_of_a_centred_value_are_returned():
    keeps(lambda x: (x - x.mean(0)).view(torch.int16).view(BF16), data(6, 4, dtype=BF16), repaired=[DOWNCAST])


def test_half_input_is_scaled_in_place_and_cached_as_fp8():
    def program(x, cache):
        x *= 4
        cache[1:] = x
        return cache.float()

    keeps(program, data(3, 8, dtype=F16), data(4, 8, dtype=E5M2), repaired=[CAST])


def test_angle_is_stored_in_a_byte_and_read_by_a_sine():
    def program(angle):
        return ((angle * (128 / math.pi)).round().to(U8) * (math.pi / 128)).sin()

    is_not_repaired(program, data(3, 8))


def test_zeros_are_replaced_by_a_guard_before_a_division():
    keeps(lambda x, y: x / torch.where(y == 0, 1e-9, y), leaf(8, dtype=F16), leaf(8, dtype=F16), repaired=[EPSILON])


def test_actions_are_shrunk_before_their_inverse_tanh():
    keeps(lambda x: torch.atanh(x.tanh() * 0.999), leaf(8, dtype=BF16), repaired=[EPSILON])


def test_rotation_by_complex_numbers_of_rounded_positions():
    def program(frequencies):
        angles = torch.outer(torch.arange(300, 304).to(BF16), frequencies).float()
        return torch.view_as_real(torch.polar(torch.ones_like(angles), angles))

    keeps(program, data(4, dtype=BF16, scale=0.1), repaired=[POSITIONS])


def test_copied_state_holds_one_tensor_twice():
    def program(state):
        mine = copy.deepcopy(state)
        mine["forward"].mul_(2)
        return mine["backward"] + 0

    scale = data(4)
    state, spy = {"forward": scale, "backward": scale}, Spy(codegen=False)
    want, before = program(state), scale.clone()
    assert torch.equal(compiled(program, spy, fullgraph=False)(state), want) and torch.equal(scale, before)
    assert not spy.findings


def test_a_view_that_is_returned_still_shares_memory_with_a_widened_base():
    def program(x):
        total = x.cumsum(-1)
        earlier = total[:, :-1]
        return total, earlier, total[:, 1:] - earlier

    keeps(program, data(4, 64, dtype=BF16), repaired=["narrow-accumulator"], codegen=True)


def test_as_strided_reads_around_a_view_in_the_region():
    def program(x):
        total = x.cumsum(-1)
        later = total[:, 1:]
        return later - total[:, :-1], later.as_strided((4, 8), (64, 1)) + 0

    keeps(program, data(4, 64, dtype=BF16), reported=["narrow-accumulator"], codegen=True)
