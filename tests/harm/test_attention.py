"""Attention that one fused call must compute just as it was written."""

import math

import torch
import torch.nn.functional as F

from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy
from harm.support import F16, OVERFLOW, data, flags, fuses, fuses_these, keeps, leaf, qkv


def test_sequence_first_result_is_viewed_as_tokens():
    """The reshape copies in the source, so the view after it is allowed."""

    def program(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        context = (q @ k.mT / 8**0.5).softmax(-1) @ v
        return context.permute(2, 0, 1, 3).reshape(5, 2, 24).view(10, 24)

    fuses(program, *(leaf(2, 5, 3, 8, dtype=F16) for _ in range(3)))


def test_causal_mask_aligned_with_the_last_key():
    def program(q, k, v):
        visible = torch.ones(3, 7, dtype=torch.bool).tril(4)
        return (q @ k.mT * 0.35).masked_fill(~visible, -math.inf).softmax(-1) @ v

    fuses(program, *qkv(3, 7))


def test_triangle_with_more_queries_than_keys():
    def program(q, k, v):
        return (q @ k.mT * 0.35).masked_fill(torch.ones(6, 3).tril() == 0, -3e4).softmax(-1) @ v

    fuses(program, *qkv(6, 3))


def test_triangle_that_hides_the_past():
    def program(q, k, v):
        return torch.where(torch.ones(5, 5).triu().bool(), q @ k.mT / 3, -math.inf).softmax(-1) @ v

    fuses_these(program, *qkv())


def test_triangle_with_a_prefix_opened_in_place():
    def program(q, k, v):
        hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
        hidden[:, :3] = False
        return (q @ k.mT / 3).masked_fill(hidden, -math.inf).softmax(-1) @ v

    fuses_these(program, *(x.detach() for x in qkv()))


def test_sliding_window():
    def program(q, k, v):
        band = torch.ones(5, 5).triu(-1).tril().bool()
        return (q @ k.mT / 3).masked_fill(~band, -math.inf).softmax(-1) @ v

    fuses_these(program, *qkv())


def test_infinite_causal_fill_and_finite_padding_fill():
    """With padding on the left, the first queries see padded keys alone."""

    def program(q, k, v, padded):
        scores = (q @ k.mT / 3).masked_fill(padded[:, None, None], -1e4)
        return scores.masked_fill(torch.ones(5, 5).triu(1).bool(), -math.inf).softmax(-1) @ v

    fuses_these(program, *qkv(), torch.arange(5) < torch.tensor([[0], [2]]))


def test_two_finite_fills_of_different_depth():
    def program(q, k, v, near, real):
        return (q @ k.mT / 3).masked_fill(~near, -5e3).masked_fill(~real, -5e4).softmax(-1) @ v

    fuses_these(program, *qkv(), torch.eye(5, dtype=torch.bool), ~flags(2, 1, 1, 5))


def test_mask_over_queries_alone():
    def program(q, k, v, real):
        return (q @ k.mT / 3).masked_fill(~real[:, None, :, None], -1e4).softmax(-1) @ v

    fuses_these(program, *qkv(), flags(2, 5))


def test_integer_distances_are_subtracted():
    def program(q, k, v):
        steps = torch.arange(5)
        return (q @ k.mT / 3 - (steps[:, None] - steps).abs()).softmax(-1) @ v

    fuses(program, *qkv())


def test_boolean_tensor_is_added_as_a_bonus():
    fuses(lambda q, k, v, linked: (q @ k.mT / 3 + linked).softmax(-1) @ v, *qkv(), flags(5, 5))


def test_bias_between_two_scales():
    fuses(lambda q, k, v, bias: ((q @ k.mT / 8 + bias) * 1.5).softmax(-1) @ v, *qkv(), data(2, 5, 5, dtype=F16))


def test_one_tensor_is_queries_keys_and_values():
    fuses(lambda x: (x @ x.mT / 8).softmax(-1) @ x, leaf(2, 5, 8, dtype=F16))


def test_memory_with_no_batch_is_read_by_linear():
    fuses(lambda q, k, v: F.linear((F.linear(q, k) / 3).softmax(-1), v.T), leaf(2, 3, 8, dtype=F16), *qkv(batch=())[1:])


def test_windows_with_a_mask_each():
    def program(q, k, v, shift):
        scores = (q @ k.mT / 3).view(2, 3, 2, 4, 4) + shift[None, :, None]
        return scores.view(6, 2, 4, 4).softmax(-1) @ v

    fuses(program, *qkv(4, 4, (6, 2)), (~flags(3, 4, 4) * -100.0).half())


def test_one_map_of_weights_for_a_batch_of_values():
    q, k, _ = qkv(batch=(1, 2))
    keeps(lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v, q, k, leaf(3, 2, 5, 8, dtype=F16), repaired=[OVERFLOW])


def test_learned_temperature():
    fuses_these(lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v, *qkv(), torch.tensor(3.0, requires_grad=True))


def test_scale_that_grows_with_the_position():
    def program(q, k, v):
        return (q @ k.mT / 8 * torch.arange(2, 7).log()[:, None].half()).softmax(-1) @ v

    fuses(program, *qkv())


def test_teacher_weights_are_computed_without_gradients():
    def program(q, k, v):
        with torch.no_grad():
            weights = (q @ k.mT / 3).softmax(-1)
        return weights @ v + q

    keeps(program, *qkv(), repaired=[OVERFLOW])


def test_queries_are_updated_before_the_values_are_read():
    def program(q, k, v):
        weights = (q @ k.mT / 3).softmax(-1)
        q.mul_(0.5)
        return weights @ v

    keeps(program, *(x.detach() for x in qkv()), repaired=[OVERFLOW])


def test_cache_is_filled_and_then_read():
    def program(q, k, v, keys, values):
        keys[:, :, -1:], values[:, :, -1:] = k, v
        return (q @ keys.mT / 3).softmax(-1) @ values

    fuses(program, *(x.detach() for x in (*qkv(1, 1), *qkv()[1:])))


def test_residual_is_added_to_the_result_in_place():
    def program(q, k, v):
        context = (q @ k.mT / 3).softmax(-1) @ v
        context += q
        return context

    fuses(program, *qkv())


def test_blocks_of_queries_are_written_into_one_result():
    def program(q, k, v):
        context = torch.empty_like(q)
        for start in (0, 3):
            context[:, :, start : start + 3] = (q[:, :, start : start + 3] @ k.mT / 3).softmax(-1) @ v
        return context

    fuses(program, *qkv())


def test_one_mask_is_narrowed_between_two_layers():
    def program(q, k, v, keep):
        hidden = ~keep
        first = (q @ k.mT / 3).masked_fill(hidden, -1e4).softmax(-1) @ v
        hidden[..., -1] = True
        return (first @ k.mT / 3).masked_fill(hidden, -1e4).softmax(-1) @ v

    fuses_these(program, *(x.detach() for x in qkv()), flags(2, 1, 5, 5))


def test_cache_grows_between_calls():
    def program(q, k, v):
        visible = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril(k.size(2) - q.size(2))
        return (q @ k.mT / 3).masked_fill(~visible, -math.inf).softmax(-1) @ v

    fuses(program, *qkv(), later=[qkv(3, 7), qkv(1, 9)], dynamic=True)


def test_no_keys_to_attend_to():
    keeps(lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v, *qkv(3, 0), repaired=[OVERFLOW])


def test_temperature_is_annealed_far_down():
    """Large queries meet small keys, so no score comes near the end of the range."""

    def call(temperature):
        q, k, v = (x.detach() for x in qkv())
        return q * 200, k / 2000, v, torch.tensor(temperature)

    fuses_these(lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v, *call(4.0), later=[call(0.02)])


def test_padded_queries_hold_garbage_under_a_finite_fill():
    def program(q, k, v, real):
        pairs = real[:, None, :, None] & real[:, None, None, :]
        return (q @ k.mT / 3).masked_fill(~pairs, -1e4).softmax(-1) @ v

    q, k, v = (x.detach() for x in qkv())
    q[1, :, 3:], k[1, :, 3:] = math.nan, math.inf
    fuses_these(program, q, k, v, torch.arange(5) < torch.tensor([[5], [3]]))


def test_a_query_that_autocast_overflows_spoils_no_other_row():
    def program(q, k, v, temperature):
        with torch.autocast("cpu", F16):
            return (q @ k.mT / temperature).softmax(-1) @ v

    q, k, v = data(3, 2, 2, 5, 8)
    want = program(q, k, v, temperature := torch.tensor(3.0))
    q[0, 0, 0, 0] = 1e30
    (got,) = evaluate(program, (q, k, v, temperature), spy := Spy(codegen=False))
    torch.testing.assert_close(got[:, :, 1:], want[:, :, 1:], rtol=2**-7, atol=2**-7)
    assert [finding.fixed for finding in spy.findings] == [True]
