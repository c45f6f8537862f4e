"""Wraps, infinities, integers and shared scales that a correct program relies on."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from fixed_inductor.testing import assert_left_alone
from harm.support import AMAX, BF16, E5M2, I8, U8, WRAP, codes, data, fp8_parts, is_not_repaired, keeps, leaf


def test_zero_point_is_added_after_the_cast():
    """A negative level wraps in uint8, and the zero point wraps it back."""
    is_not_repaired(lambda x, scale: (x / scale).round().to(U8) + 128, data(3, 8), torch.tensor(0.05))


def test_pixels_are_shifted_into_int8_after_the_cast():
    is_not_repaired(lambda image: (image * 255).round().to(I8) + (-128), torch.rand(3, 8))


def test_signed_residual_is_added_to_a_frame():
    is_not_repaired(
        lambda frame, residual: frame + (residual * 16).round().to(U8), codes(3, 8, low=100, high=150), data(3, 8)
    )


def test_height_is_split_into_two_bytes_by_division():
    def program(metres):
        level = (metres * 4).round().int() + 32768
        return (level // 256).to(U8), level.to(U8)

    is_not_repaired(program, data(3, 8, scale=100))


def test_signed_nibbles_are_packed():
    def program(x, scale):
        levels = (x / scale).round().clamp(-8, 7).to(U8)
        return (levels[:, ::2] & 15) | (levels[:, 1::2] << 4)

    assert_left_alone(program, data(3, 8), torch.tensor(0.3))


def test_signed_codes_travel_as_bytes():
    assert_left_alone(lambda x, scale: (x / scale).round().to(U8).view(I8), data(3, 8), torch.tensor(0.05))


def test_overflows_of_an_fp8_cast_are_counted():
    def program(x, scale):
        q = (x * scale).to(E5M2)
        return q, q.float().isinf().sum()

    assert_left_alone(program, data(3, 8), torch.tensor(5e4))


def test_phase_indexes_a_wavetable():
    """The table has 256 entries, so each further turn starts again at the first."""

    def program(time, frequency, table):
        return table[(time * frequency * 256).long().to(U8).long()]

    is_not_repaired(program, torch.rand(8), torch.tensor(3.0), data(256))


def test_unsigned_codes_are_subtracted_as_int8():
    """Both wrap on the way to int8, and so does their difference, which fits."""

    def program(q, zero, scale):
        return (q.to(I8) - zero.to(I8)).float() * scale

    is_not_repaired(program, codes(3, 8, low=70, high=190), codes(3, 1, low=120, high=136), data(3, 1))


def test_difference_is_read_as_signed():
    assert_left_alone(
        lambda q, z, s: (q - z).view(I8) * s, codes(3, 8, low=70, high=190), codes(3, 1, low=120, high=136), data(3, 1)
    )


def test_wrap_is_undone_by_hand_in_floating_point():
    def program(q, zero, scale):
        return ((q - zero).float() * scale) - (q < zero) * 256 * scale

    is_not_repaired(program, codes(3, 8), codes(3, 1, low=120, high=136), data(3, 1))


def test_absolute_difference_of_frames():
    assert_left_alone(
        lambda a, b, gain: (torch.maximum(a, b) - torch.minimum(a, b)) * gain, codes(3, 8), codes(3, 8), data(3, 1)
    )


def test_negative_of_an_image():
    assert_left_alone(lambda image, gain: (255 - image).float() * gain, codes(3, 8), data(3, 1))


def test_ring_buffer_distance_is_a_fraction_of_a_turn():
    assert_left_alone(lambda slots, head: (slots - head).float() / 256, codes(3, 8), codes(3, 1), reported=WRAP)


def test_time_step_of_a_fluid_at_rest():
    """With no flow the advective limit is infinite, and the diffusive one alone counts."""

    def program(velocity, diffusive):
        advective = 0.1 / velocity.abs().max()
        return 1 / (1 / advective + 1 / diffusive)

    is_not_repaired(program, torch.zeros(3, 8), torch.tensor(0.5))


def test_inverse_of_the_multiplier_is_returned():
    """The scale that dequantizes an all-zero row is 0."""

    def program(x):
        multiplier = 127 / x.abs().amax(-1, keepdim=True)
        return (x * multiplier).round().to(I8), multiplier.reciprocal()

    keeps(program, data(3, 8), repaired=[AMAX])


def test_decay_over_an_infinite_time():
    is_not_repaired(lambda rates: torch.exp(-2 / rates.abs().amax(-1)), torch.zeros(3, 8))


def test_slope_of_a_flat_row_is_a_right_angle():
    is_not_repaired(lambda x: torch.atan(1 / x.abs().amax(-1)), torch.zeros(3, 8))


def test_silent_clip_falls_back_to_itself():
    def program(x):
        peak = x.abs().amax(-1, keepdim=True)
        return torch.where(peak > 1, x / peak, x)

    assert_left_alone(program, data(3, 8) * torch.tensor([[0], [0.1], [3]]))


def test_labels_are_coloured_from_a_palette():
    def program(labels, palette):
        return (F.embedding(labels, palette) * 255).to(labels.dtype)

    is_not_repaired(program, codes(2, 3, high=5, dtype=torch.int64), torch.rand(5, 3))


def test_fixed_point_cosine_transform_matrix():
    def program(n):
        return (torch.cos((n[None] + 0.5) * n[:, None] * (math.pi / 8)) * 4096).to(n.dtype)

    is_not_repaired(program, torch.arange(8, dtype=torch.int32))


def test_chord_is_rendered_as_integer_samples():
    def program(ticks, pitches):
        return (torch.sin(ticks[:, None] * pitches).mean(-1) * 32767).to(ticks.dtype)

    is_not_repaired(program, torch.arange(8, dtype=torch.int32), torch.rand(3))


def test_learned_offsets_pick_neighbours():
    def program(ids, offsets, x):
        steps = (F.embedding(ids, offsets).abs() * 2).to(ids.dtype)
        return x.gather(1, steps.clamp(max=7))

    assert_left_alone(program, torch.tensor([0, 2, 1]), nn.Parameter(data(3, 8)), leaf(3, 8))


def test_learned_durations_become_class_targets():
    def program(ids, table, logits):
        return F.cross_entropy(logits, F.embedding(ids, table).to(ids.dtype))

    assert_left_alone(program, torch.tensor([0, 2]), torch.rand(3, 8) * 4, leaf(2, 4, 8))


def test_hash_buckets_from_a_random_projection():
    def program(ids, planes):
        return (F.embedding(ids, planes) * 10).to(ids.dtype).sum(-1) % 16

    assert_left_alone(program, torch.tensor([0, 2, 1]), data(3, 8))


def test_looked_up_sizes_are_written_to_an_integer_buffer():
    def program(ids, sizes, out):
        out[:, :8] = (F.embedding(ids, sizes) * 1.5).to(ids.dtype)
        return out

    assert_left_alone(program, torch.tensor([0, 2]), torch.rand(3, 8) * 9, torch.zeros(2, 9, dtype=torch.long))


def test_looked_up_counts_are_totalled_in_place():
    def program(ids, counts, totals):
        totals += F.embedding(ids, counts).to(ids.dtype).sum(0)
        return totals

    assert_left_alone(program, torch.tensor([0, 2]), torch.rand(3, 8) * 9, torch.zeros(8, dtype=torch.long))


def test_looked_up_counts_are_scattered_into_bins():
    def program(ids, counts, bins):
        return bins.index_add(0, ids, F.embedding(ids, counts).to(ids.dtype))

    is_not_repaired(program, torch.tensor([0, 2]), torch.rand(3, 8) * 9, torch.zeros(3, 8, dtype=torch.long))


def test_looked_up_sizes_are_multiplied_by_integer_strides():
    def program(ids, sizes, strides):
        return (F.embedding(ids, sizes).to(ids.dtype) * strides).sum(-1)

    is_not_repaired(program, torch.tensor([0, 2]), torch.rand(3, 8) * 9, 10 ** torch.arange(8))


def test_token_map_is_stored_as_floats():
    def program(ids, table):
        return (F.one_hot(ids, 3).float() @ table).to(ids.dtype)

    assert_left_alone(program, torch.tensor([0, 2]), torch.arange(24.0).view(3, 8))


def test_each_part_is_corrected_after_the_product_is_split():
    def program(x, parts, scales):
        shared = torch.maximum(*scales)
        gate, up = (x @ torch.cat(parts).float().T * shared).chunk(2, -1)
        return gate * (scales[0] / shared), up * (scales[1] / shared)

    is_not_repaired(program, data(2, 8), *fp8_parts())


def test_activations_carry_the_ratios_of_the_scales():
    def program(a, b, parts, scales):
        shared = torch.maximum(*scales)
        x = torch.cat([a * (scales[0] / shared), b * (scales[1] / shared)], -1)
        return x @ torch.cat(parts).float() * shared

    is_not_repaired(program, data(2, 4), data(2, 4), *fp8_parts())


def test_compensated_sum_of_batch_means():
    def program(x, total, lost):
        term = x.mean(0) - lost
        new = total + term
        return new, (new - total) - term

    assert_left_alone(
        program,
        data(6, 4, dtype=BF16),
        data(4, dtype=BF16, scale=50),
        data(4, dtype=BF16, scale=0.01),
    )


def test_mean_is_sent_beside_the_residual():
    def program(x):
        header = x.mean(-1, keepdim=True).half()
        return header.view(torch.int16), x - header

    assert_left_alone(program, data(3, 8))
