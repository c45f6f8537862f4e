"""Calls that look like the ones that a rule knows, and compute something else."""

import math

import pytest
import torch
import torch.nn.functional as F

from fixed_inductor.testing import assert_left_alone
from harm.support import (
    AMAX,
    BF16,
    DOWNCAST,
    EPSILON,
    F16,
    LOG,
    OVERFLOW,
    TABLE,
    codes,
    data,
    dequantized,
    keeps,
    leaf,
    nf4_table,
)


def test_complement_broadcasts_one_probability():
    def program(logit, x):
        return (torch.ones_like(x) - logit.sigmoid()).sum(-1).log()

    assert_left_alone(program, leaf(3, 1), data(3, 4))


def test_exponentials_are_added_with_a_weight():
    assert_left_alone(lambda a, b: torch.add(a.exp(), b.exp(), alpha=3).log(), leaf(4), leaf(4))


def test_complement_of_a_damped_sigmoid():
    assert_left_alone(lambda x: torch.rsub(x.sigmoid(), 1, alpha=0.9).log(), leaf(4))


def test_softmax_picks_its_own_dimension():
    with pytest.warns(UserWarning, match="Implicit dimension"):
        keeps(lambda x: F.softmax(x).log10(), leaf(2, 3, 4), repaired=[LOG])


def test_softmin_in_double_precision():
    keeps(lambda x: F.softmin(x, 0, dtype=torch.float64).log2(), leaf(3, 4, dtype=BF16), repaired=[LOG])


def test_exponentials_of_integer_counts():
    keeps(lambda n: n.exp2().sum((0, -1)).log2(), codes(2, 3, 4, high=9, dtype=torch.int64), repaired=[LOG])


def test_sum_over_an_empty_list_of_dimensions():
    keeps(lambda x: x.exp().sum(dim=[], keepdim=True).log(), leaf(3, 4), repaired=[LOG])


def test_probabilities_are_looked_up_with_a_padding_row():
    def program(ids, logits):
        return F.embedding(ids, logits.softmax(0), padding_idx=0).log()

    keeps(program, torch.tensor([0, 2, 2, 1]), leaf(3, 4), repaired=[LOG])


def test_stick_breaking_joins_ones_and_sigmoids():
    def program(x):
        return torch.cat([torch.ones(3, 1), x.sigmoid()], -1).log()

    keeps(program, leaf(3, 4), repaired=[LOG])


def test_exponentials_on_the_diagonal_of_a_matrix():
    assert_left_alone(lambda x, w: (torch.diag(x.exp()) + w.abs()).sum(0).log(), leaf(4), leaf(4, 4))


def test_confident_ratio_of_large_exponentials():
    """The loss is small, and the exponents are not."""

    def program(positive, negative):
        return -(positive.exp() / (positive.exp() + negative.exp())).log()

    keeps(program, 70 + data(8, scale=0.3), 59 + data(8, scale=0.3), repaired=[LOG])


def test_entropy_of_transposed_probabilities():
    assert_left_alone(lambda p: p * p.T.log(), torch.rand(4, 4).requires_grad_())


def test_softmaxes_over_rows_and_columns():
    assert_left_alone(lambda x: x.softmax(0) * x.log_softmax(1), leaf(4, 4))


def test_sum_is_divided_with_rounding():
    assert_left_alone(
        lambda x: x - torch.div(x.sum(-1, keepdim=True), 8, rounding_mode="floor"), data(3, 8, dtype=BF16)
    )


def test_pooling_with_its_own_divisor():
    def program(x):
        return x - F.avg_pool2d(x, 3, 1, 1, divisor_override=4)

    assert_left_alone(program, leaf(1, 1, 4, 4, dtype=BF16))


def test_pooling_that_leaves_out_the_padding():
    keeps(
        lambda x: F.avg_pool1d(x, 3, 1, 1, count_include_pad=False) - x, leaf(2, 2, 6, dtype=BF16), repaired=[DOWNCAST]
    )


def test_mean_of_pixels_names_its_dtype():
    keeps(lambda x: x - x.mean(-1, keepdim=True, dtype=BF16), codes(3, 8), repaired=[DOWNCAST])


def test_means_of_groups_are_gathered():
    keeps(
        lambda x, group: x - x.view(2, 3, 4).mean(1)[group],
        leaf(6, 4, dtype=F16),
        torch.arange(6) // 3,
        repaired=[DOWNCAST],
    )


def test_mean_comes_with_its_deviation():
    def program(x):
        deviation, mean = torch.std_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / deviation

    keeps(program, leaf(3, 8, dtype=BF16), repaired=[DOWNCAST])


def test_einsum_with_an_implicit_transposed_result():
    keeps(
        lambda a, b: torch.einsum("zj,ja", a, b) / 8, leaf(3, 8, dtype=F16), leaf(8, 3, dtype=F16), repaired=[OVERFLOW]
    )


def test_einsum_that_broadcasts_a_summed_dimension():
    keeps(
        lambda a, b: torch.einsum("bij,bjk->bki", a, b) / 8,
        leaf(2, 3, 1, dtype=F16),
        leaf(1, 4, 3, dtype=F16),
        repaired=[OVERFLOW],
    )


def test_baddbmm_ignores_an_uninitialised_buffer():
    def program(buffer, a, b):
        return torch.baddbmm(buffer, a, b, beta=0, alpha=-2) / 16

    keeps(
        program,
        torch.full((2, 3, 3), math.nan, dtype=F16),
        leaf(2, 3, 8, dtype=F16),
        leaf(2, 8, 3, dtype=F16),
        repaired=[OVERFLOW],
    )


def test_product_is_divided_into_a_number():
    keeps(lambda a, b: 4 / (a @ b), data(3, 8, dtype=F16).abs(), data(8, 3, dtype=F16).abs(), repaired=[OVERFLOW])


def test_difference_of_a_product_and_its_transpose():
    def program(a, b):
        product = a @ b
        return (product - product.T) / 4

    keeps(program, leaf(3, 8, dtype=F16), leaf(8, 3, dtype=F16), repaired=[OVERFLOW])


def test_maximum_is_floor_divided_into_the_data():
    assert_left_alone(lambda x: torch.div(x, x.abs().max() / 4, rounding_mode="trunc"), data(3, 8))


def test_complex_signal_is_normalised_by_its_peak():
    def program(x):
        z = torch.view_as_complex(x)
        return torch.view_as_real(z / z.abs().amax(-1, keepdim=True))

    keeps(program, leaf(3, 4, 2), repaired=[AMAX])


def test_zero_point_is_subtracted_twice_by_alpha():
    assert_left_alone(
        lambda q, z, s: torch.sub(q, z, alpha=2).float() * s, codes(3, 4, low=16), codes(3, 1, high=8), data(3, 1)
    )


def test_normalised_by_the_one_norm_along_columns():
    keeps(lambda x: F.normalize(x, 1, 0), leaf(3, 4, dtype=F16), repaired=[EPSILON])


def test_table_is_read_by_columns():
    assert_left_alone(
        lambda ids, packed, absmax: dequantized(packed, absmax)[:, ids], torch.tensor([7, 0]), *nf4_table()
    )


def test_table_is_read_in_rows_of_an_odd_width():
    def program(ids, packed, absmax):
        return dequantized(packed, absmax).view(64, 3).half().float().index_select(0, ids)

    keeps(program, torch.tensor([63, 21, 1]), *nf4_table(), repaired=[TABLE])


def test_lookup_limits_the_norm_of_rows():
    def program(ids, packed, absmax):
        return F.embedding(ids, dequantized(packed, absmax), max_norm=1.0)

    assert_left_alone(program, torch.tensor([7, 0]), *nf4_table())
