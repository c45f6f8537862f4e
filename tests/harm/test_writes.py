"""Repairs that meet a write in place, a view or shared memory."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fixed_inductor.lowering.quantized_tensor import quantize
from fixed_inductor.testing import assert_keeps_contract, assert_left_alone
from fixed_inductor.testing.running import compiled, evaluate
from fixed_inductor.testing.spy import Spy
from harm.support import (
    AMAX,
    BF16,
    CAST,
    COPY,
    DOWNCAST,
    EPSILON,
    F16,
    LOG,
    MASK,
    OVERFLOW,
    TABLE,
    WRAP,
    codes,
    data,
    dequantized,
    flags,
    is_not_repaired,
    keeps,
    leaf,
    nf4_table,
    qkv,
)


def assert_caller_may_write(program, rule, *inputs):
    """Eager code scales the result in place, and then asks for gradients."""

    def gradients(run):
        return torch.autograd.grad(run(*inputs).mul_(0.5).float().square().sum(), inputs)

    spy = Spy()
    want = gradients(program)
    with pytest.warns(UserWarning, match=rule):
        got = gradients(compiled(program, spy))
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)


def test_caller_writes_to_the_result_of_attention():
    def program(q, k, v):
        return (q @ k.mT / 3).masked_fill(torch.eye(5, dtype=torch.bool), -1e4).softmax(-1) @ v

    assert_caller_may_write(program, OVERFLOW, *qkv())


def test_caller_writes_to_log_probabilities():
    assert_caller_may_write(lambda x, w: (x @ w).softmax(-1).log(), LOG, leaf(3, 4), leaf(4, 6))


def test_logits_are_reused_as_scratch_after_the_sigmoid():
    def program(logits):
        p = logits.sigmoid()
        logits.zero_()
        return p.log()

    keeps(program, data(3, 4), repaired=[LOG])


def test_probabilities_of_padding_are_set_to_one():
    def program(logits):
        p = logits.softmax(-1).clone()
        p[:, -1] = 1
        return p.log()

    assert_left_alone(program, leaf(3, 4))


def test_diagonal_of_exponentials_is_cleared_through_a_view():
    def program(similarity):
        weights = similarity.exp()
        weights.diagonal().zero_()
        return weights.sum(-1).log()

    assert_left_alone(program, data(4, 4))


def test_partition_function_is_accumulated_in_place():
    def program(chunks):
        total = chunks[0].exp().sum(-1)
        for chunk in chunks[1:]:
            total += chunk.exp().sum(-1)
        return total.log_()

    keeps(program, data(3, 2, 4), repaired=[LOG])


def test_log_probabilities_are_penalised_in_place():
    def program(logits):
        scores = logits.softmax(-1).log()
        scores[:, 0] -= 2
        return scores

    keeps(program, leaf(3, 4), repaired=[LOG])


def test_some_columns_of_an_input_are_centred_in_place():
    def program(points):
        xyz = points[:, :3]
        xyz -= xyz.mean(0)
        return points

    keeps(program, data(6, 5, dtype=BF16), repaired=[DOWNCAST])


def test_data_is_scaled_between_its_mean_and_the_subtraction():
    def program(x):
        mean = x.mean(-1, keepdim=True)
        x.mul_(2)
        return x - mean

    keeps(program, data(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_upcast_is_stale_after_a_write_through_a_view():
    def program(x):
        before = x.float().amax()
        x[0].neg_()
        return x - x.mean(0), before

    keeps(program, data(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_running_mean_must_match_what_was_subtracted():
    def program(x, running):
        mean = x.mean(0)
        running.lerp_(mean, 0.1)
        return x - mean

    assert_left_alone(program, data(6, 4, dtype=BF16), data(4, dtype=BF16))


def test_second_moment_is_kept_in_a_buffer():
    def program(grad, moment):
        moment.mul_(0.9).add_(grad * grad, alpha=0.1)
        return grad / moment.sqrt().add_(1e-8)

    spy = assert_keeps_contract(program, data(8, dtype=F16), data(8, dtype=F16).abs(), codegen=False)
    assert (EPSILON, True) in [(finding.rule, finding.fixed) for finding in spy.findings]


def test_gram_matrix_is_damped_through_its_diagonal():
    def program(x):
        gram = x.T @ x / 6
        gram.diagonal().add_(0.5)
        return gram

    keeps(program, leaf(6, 4, dtype=F16), repaired=[OVERFLOW])


def test_input_is_normalised_in_place():
    def program(x):
        x /= x.square().sum(-1, keepdim=True).sqrt()
        return x.T

    keeps(program, data(3, 8, dtype=F16), repaired=[OVERFLOW])


def test_tile_is_pasted_into_a_canvas():
    def program(canvas, tile):
        scaled = tile * 255
        canvas[1:3, ::2] = scaled
        return canvas[1], scaled

    keeps(program, codes(4, 6), torch.rand(2, 3), meant=pasted, repaired=[CAST])


def pasted(canvas, tile):
    canvas[1:3, ::2] = (tile * 255).clamp(0, 255)
    return canvas[1], tile * 255


def test_scale_is_stored_before_it_divides():
    def program(x, scales):
        scales.copy_(x.abs().amax(-1, keepdim=True) / 7)
        return x / scales

    keeps(program, data(3, 8), data(3, 1), repaired=[AMAX])


def test_zero_scales_are_patched_by_index():
    def program(x):
        peak = x.abs().amax(-1, keepdim=True)
        peak[peak == 0] = 1
        return x / peak

    assert_left_alone(program, data(3, 8))


def test_codes_are_refilled_after_the_subtraction():
    def program(staged, incoming, zero, scale):
        centred = staged - zero
        staged.copy_(incoming)
        return centred.T.float() * scale

    def meant(staged, incoming, zero, scale):
        centred = staged.int() - zero
        staged.copy_(incoming)
        return centred.T.float() * scale

    keeps(program, codes(3, 4, low=8), codes(3, 4), codes(3, 1, high=8), data(3), meant=meant, repaired=[WRAP])


def test_dead_channel_is_cleared_in_the_difference():
    def program(q, zero, scale):
        centred = q - zero
        centred[:, 0] = 0
        return centred.float() * scale

    is_not_repaired(program, codes(3, 4, low=8), codes(3, 1, high=8), data(3, 1))


def test_scales_of_a_table_change_before_the_lookup():
    def program(ids, packed, absmax):
        table = dequantized(packed, absmax)
        absmax.mul_(2)
        return F.embedding(ids, table)

    spy = assert_keeps_contract(program, torch.tensor([7, 0, 3]), *nf4_table(), codegen=False)
    assert [finding.rule for finding in spy.findings] == [TABLE]


def test_row_of_a_dequantized_table_is_replaced():
    def program(ids, packed, absmax, new):
        table = dequantized(packed, absmax)
        table[3] = new
        return table[ids]

    assert_left_alone(program, torch.tensor([7, 0, 3]), *nf4_table(), data(24))


def test_ids_advance_between_two_lookups():
    def program(ids, packed, absmax):
        table = dequantized(packed, absmax)
        first = table[ids]
        ids -= 1
        return first, table[ids]

    keeps(program, torch.tensor([7, 0, 3]), *nf4_table(), repaired=[TABLE])


def test_state_is_rolled_back_from_its_copy():
    def program(state, x):
        backup = copy.deepcopy(state)
        state["scale"].mul_(x.abs().mean())
        trial = x * state["scale"]
        state["scale"].copy_(backup["scale"])
        return trial

    keeps(program, {"scale": data(4)}, data(3, 4))


def test_slice_of_a_copied_state_is_returned():
    def program(state):
        mine = copy.deepcopy(state)
        return mine["absmax"].view(2, 4)[1], mine["offset"] + 1

    keeps(program, {"absmax": data(8), "offset": data(1)}, repaired=[COPY])


def test_one_layout_goes_to_a_cache():
    def program(x, cache):
        both = quantize(x, "mxfp8", rowwise=True, columnwise=True)
        cache.copy_(both.dequantize(columnwise=True))
        return both.dequantize()

    assert_left_alone(program, data(32, 32), data(32, 32))


def test_masked_scores_are_kept_for_the_next_layer():
    def program(scores, keep, carried):
        scores = scores + (~keep).half() * -1e9
        carried.copy_(scores)
        return scores.softmax(-1)

    keeps(program, data(3, 5, dtype=F16), flags(3, 5), data(3, 5, dtype=F16), repaired=[MASK])


def test_a_skipped_cast_still_copies():
    def program(ids, table):
        rows = F.embedding(ids, table)
        kept = rows.to(ids.dtype)
        rows[0] = 0
        return kept, rows

    ids, table = torch.tensor([1, 0]), data(2, 8)
    kept, rows = evaluate(program, (ids, table), Spy())
    assert torch.equal(kept, table[ids]) and not rows[0].any()


def test_masked_scores_that_are_written_by_index_are_not_saved_rounded():
    def program(scores, future, padding):
        scores = scores + future.half() * -65504.0
        scores[0] = 0
        return (scores + torch.where(padding, torch.finfo().min, 0.0).half()).softmax(-1)

    scores = data(3, 16, dtype=F16).requires_grad_()
    keeps(program, scores, flags(3, 16), flags(3, 16), reported=[MASK], codegen=True)
