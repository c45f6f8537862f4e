"""What the first call holds, or how large it is, must not decide what later calls compute."""

import math

import pytest
import torch
import torch.nn.functional as F

from fixed_inductor.lowering.quantized_tensor import quantize
from fixed_inductor.testing.running import compiled
from fixed_inductor.testing.spy import Spy
from harm.support import (
    AMAX,
    BF16,
    CAST,
    DOWNCAST,
    E4M3,
    E5M2,
    EPSILON,
    F16,
    F32,
    I8,
    LAYOUT,
    LOG,
    MASK,
    OVERFLOW,
    POSITIONS,
    STACK,
    TABLE,
    WRAP,
    codes,
    data,
    dequantized,
    flags,
    fp8_parts,
    is_not_repaired,
    keeps,
    leaf,
    nf4_table,
)


def test_covariance_of_a_long_batch_and_then_a_short_one():
    def program(x):
        return x.T @ x / x.size(0)

    later = [(data(2, 3, dtype=F16, scale=0.02),)]
    keeps(program, data(4096, 3, dtype=F16, scale=0.02), later=later, dynamic=True, repaired=[OVERFLOW])


def test_divisor_of_a_product_is_a_python_argument():
    a, b = data(3, 8, dtype=F16, scale=0.03), data(8, 3, dtype=F16, scale=0.03)
    keeps(lambda a, b, count: a @ b / count, a, b, 50_000, later=[(a, b, 3)], dynamic=True, repaired=[OVERFLOW])


def test_temperature_of_logits_goes_from_high_to_low():
    a, b = leaf(3, 8, dtype=F16), leaf(3, 8, dtype=F16)
    later = [(a, b, torch.tensor(0.05))]
    keeps(lambda a, b, t: (a @ b.T / t).log_softmax(-1), a, b, torch.tensor(20.0), later=later, repaired=[OVERFLOW])


def test_root_mean_square_of_no_rows():
    keeps(
        lambda x: (x.square().sum(-1) / 8).sqrt(),
        leaf(0, 8, dtype=F16),
        later=[(leaf(3, 8, dtype=F16),)],
        repaired=[OVERFLOW],
    )


def test_queue_of_negatives_starts_empty():
    def program(positive, negatives):
        return (positive.exp() + negatives.exp().sum(-1)).log() - positive

    keeps(program, leaf(3), leaf(3, 0), later=[(leaf(3), leaf(3, 4))], repaired=[LOG])


def test_log_of_a_mean_over_a_batch_that_varies():
    keeps(
        lambda t: t.exp().mean(0).log(), leaf(5, 3), later=[(leaf(9, 3),), (leaf(1, 3),)], dynamic=True, repaired=[LOG]
    )


def test_log_of_a_sum_over_a_symbolic_count():
    keeps(lambda t: (t.exp().sum() / t.numel()).log(), leaf(5, 3), later=[(leaf(2, 7),)], dynamic=True, repaired=[LOG])


def test_log_of_a_sum_of_one_scalar():
    keeps(lambda t: t.exp().sum(0).log(), leaf(), repaired=[LOG])


def test_weight_of_a_mixture_is_a_python_argument():
    def program(a, b, weight):
        return (weight * a.sigmoid() + b.sigmoid()).log()

    a, b = leaf(4), leaf(4)
    keeps(program, a, b, 2, later=[(a, b, 0), (a, b, 5)], dynamic=True)


def test_mask_of_a_partition_function_turns_soft():
    def program(x, weights):
        return (x.exp() * weights).sum(-1).log()

    is_not_repaired(program, leaf(3, 4), flags(3, 4).float(), later=[(leaf(3, 4), torch.rand(3, 4))])


def test_signed_values_follow_log_probabilities():
    keeps(
        lambda x: x.exp() * x,
        data(3, 4).log_softmax(-1).requires_grad_(),
        later=[(leaf(3, 4, scale=5),)],
        repaired=[LOG],
    )


def test_weights_of_a_mean_start_as_flags():
    def program(x, weights):
        return x - (x * weights).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)

    x = leaf(3, 8, dtype=BF16)
    keeps(program, x, flags(3, 8).to(BF16), later=[(x, torch.rand(3, 8).to(BF16))], repaired=[DOWNCAST])


def test_reciprocal_of_a_count_that_only_matches_at_first():
    def program(x):
        return x - x.sum(-1, keepdim=True) * 0.125

    keeps(program, leaf(3, 8, dtype=BF16), later=[(leaf(3, 5, dtype=BF16),)], dynamic=True, repaired=[DOWNCAST])


def test_scalar_loss_minus_a_scalar_mean():
    keeps(lambda x, y: y.sum() - x.mean(), leaf(8, dtype=F16), leaf(2, dtype=BF16), repaired=[DOWNCAST])


def test_offset_binary_with_the_offset_as_an_argument():
    """Unsigned codes are kept in int8, and taking 128 away turns them into signed ones."""
    is_not_repaired(
        lambda q, offset, scale: (q - offset).float() * scale, codes(3, 4).view(I8), 128, data(3, 1), dynamic=True
    )


def test_zero_point_is_a_python_argument():
    def program(q, zero, scale):
        return (q - zero).float() * scale

    q, scale = codes(3, 4, low=16), data(3, 1)

    def meant(q, zero, scale):
        return (q.int() - zero).float() * scale

    keeps(program, q, 8, scale, later=[(q, 3, scale), (q, 0, scale)], dynamic=True, meant=meant, repaired=[WRAP])


def test_expert_with_no_tokens_is_quantized():
    def program(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(E4M3), scale

    keeps(program, data(0, 8), later=[(data(3, 8),)], dynamic=True, repaired=[AMAX])


def test_number_of_levels_is_a_python_argument():
    def program(x, levels):
        step = x.abs().max() / levels
        return (x / step).round() * step

    keeps(program, data(3, 8), 7, later=[(data(3, 8), 127)], dynamic=True, repaired=[AMAX])


def test_scalar_is_cast_to_fp8():
    keeps(lambda x, s: (x * s).to(E5M2).float(), data(dtype=F16), torch.tensor(4.0), repaired=[CAST])


def test_epsilon_in_a_tensor_is_raised_later():
    def program(x, eps):
        return x / (x.abs().mean(-1, keepdim=True) + eps)

    x = leaf(3, 8, dtype=F16)
    keeps(program, x, torch.tensor(1e-9), later=[(x, torch.tensor(0.5))], repaired=[EPSILON])


def test_given_mask_turns_from_finite_to_infinite():
    def program(scores, mask):
        return (scores + mask.to(scores.dtype)).softmax(-1)

    hidden, scores = ~flags(3, 5), leaf(3, 5, dtype=BF16)
    first, *later = ((scores, torch.zeros(3, 5).masked_fill(hidden, x)) for x in (torch.finfo(F32).min, -math.inf, -2))
    keeps(program, *first, later=later, repaired=[MASK])


def test_offset_of_positions_advances():
    def program(x, start):
        positions = torch.arange(start, start + x.size(0)).to(x.dtype)
        return x * (positions[:, None] * 0.5 ** torch.arange(4).to(x.dtype)).cos()

    keeps(program, leaf(3, 4, dtype=BF16), 300, later=[(leaf(5, 4, dtype=BF16), 2)], dynamic=True, repaired=[POSITIONS])


def test_lookup_of_no_ids_and_then_of_some():
    def program(ids, packed, absmax):
        return F.embedding(ids, dequantized(packed, absmax))

    table = nf4_table()
    keeps(program, torch.zeros(0, 2, dtype=torch.long), *table, later=[(torch.tensor(5), *table)], repaired=[TABLE])


def test_table_of_whole_numbers_is_replaced_by_larger_ones():
    """Beyond 2^24, only the cast makes the sum exact."""

    def program(ids, table):
        return F.embedding(ids, table).to(ids.dtype) + 1

    ids, spy = torch.tensor([2, 0]), Spy(codegen=False)
    run = compiled(program, spy)
    for table in (torch.arange(24.0).view(3, 8), torch.arange(24.0).view(3, 8) * 2**24):
        assert torch.equal(run(ids, table), program(ids, table))
    assert not spy.findings


def test_parts_share_one_scale_and_then_do_not():
    def program(parts, scales):
        return torch.cat(parts).float() * torch.maximum(*scales)

    def meant(parts, scales):
        return torch.cat(
            [
                part.float() * torch.where(s < 0, torch.maximum(*scales), s)
                for part, s in zip(parts, scales, strict=True)
            ]
        )

    parts, scales = fp8_parts()
    spy = Spy(codegen=False)
    run = compiled(program, spy)
    with pytest.warns(UserWarning, match=STACK):
        for each in ([scales[0], scales[0].clone()], scales, scales[::-1]):
            torch.testing.assert_close(run(parts, each), meant(parts, each))


def test_unread_layout_with_rows_that_vary():
    def program(x):
        return quantize(x, "mxfp8", rowwise=True, columnwise=True).dequantize(columnwise=True)

    keeps(program, data(32, 64), later=[(data(96, 64),)], dynamic=True, repaired=[LAYOUT])
