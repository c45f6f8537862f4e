"""What `scan` and `verify` measure of each finding."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fixed_inductor import Finding, scan, verify

HALF, BF16 = torch.float16, torch.bfloat16


def attend(q, k):
    return ((q @ k.T) * 0.125).softmax(-1)


def log_sigmoid(x):
    return x.sigmoid().log()


def centre(x):
    return x - x.float().mean(-1, keepdim=True).to(x.dtype)


def evidence(fn, *inputs):
    (finding,) = scan(fn, *inputs)
    return finding.evidence


def rows(value):
    """Their dot product is 64 times its square."""
    return torch.full((2, 64), value, dtype=HALF)


@pytest.mark.parametrize(("value", "manifest"), [(2.0, False), (40.0, True)])
def test_headroom_is_how_far_a_product_may_grow(value, manifest):
    found = evidence(attend, rows(value), rows(value))
    assert (found.manifest, found.headroom) == (manifest, 65504 / (64 * value**2))
    assert (found.error_before, found.error_after) == (math.inf if manifest else 0, 0)


@pytest.mark.parametrize(("value", "manifest"), [(-20.0, False), (-120.0, True)])
def test_headroom_is_how_far_a_probability_may_shrink(value, manifest):
    found = evidence(log_sigmoid, torch.tensor([value, 1.0]))
    assert (found.manifest, math.isinf(found.error_before)) == (manifest, manifest)
    assert found.headroom == pytest.approx(1 / (1 + math.exp(-value)) / 2**-149, rel=1e-12)
    assert found.error_after < 2**-22


def test_the_sum_of_exponentials_has_less_headroom_than_they_do():
    found = evidence(lambda x: (weights := x.exp()) / weights.sum(-1, keepdim=True), rows(2.0).float())
    assert not found.manifest and found.headroom == pytest.approx(torch.finfo().max / (64 * math.exp(2)), rel=1e-12)


def test_a_masked_exponential_has_headroom_and_a_masked_root_has_none():
    x, mask = rows(2.0).requires_grad_(), torch.arange(64) < 60
    assert evidence(lambda x, mask: x.exp() * mask, x, mask).headroom == pytest.approx(65504 / math.exp(2), rel=1e-12)
    assert evidence(lambda x, mask: x.sqrt().where(mask, 0), x, mask).headroom is None


def test_rounding_is_measured_and_has_no_headroom():
    close, spread = torch.tensor([[1, 1 + 2**-7]], dtype=BF16), torch.randn(4, 64).to(BF16)
    assert vars(evidence(centre, close)) == {"manifest": True, "error_before": 1, "error_after": 0, "headroom": None}
    assert not evidence(centre, spread).manifest


def test_wrong_elements_show_beside_large_ones_that_are_masked_later():
    def centre_live(x, live):
        mean = (x * live).sum(-1, keepdim=True) / live.sum(-1, keepdim=True)
        return torch.where(live, x - mean, 0)

    x = torch.tensor([[1, 1 + 2**-7, 50, 50]], dtype=BF16)
    assert evidence(centre_live, x, x < 2).manifest


def test_a_cast_that_is_skipped_during_capture_is_measured():
    found = evidence(lambda ids, table: F.embedding(ids, table).to(ids.dtype), torch.tensor([0]), torch.rand(2, 8))
    assert (found.manifest, found.error_before, found.error_after) == (True, 1, 0)


def test_code_that_raises_shows(capsys):
    mask = torch.tensor([[False, True], [True, True]])
    found = evidence(lambda x: x.masked_fill(mask, -1e9).softmax(-1), torch.zeros(2, 2, dtype=HALF))
    assert (found.manifest, found.error_before, found.error_after) == (True, math.inf, 0)
    assert not capsys.readouterr().err


def test_a_gradient_that_is_not_finite_shows():
    def energy(x):
        return x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt().clamp(min=1)

    x = torch.zeros(2, 4, dtype=HALF)
    assert not any(finding.evidence.manifest for finding in scan(energy, x))
    assert any(finding.evidence.manifest for finding in scan(energy, x.requires_grad_()))


@pytest.mark.parametrize("gains", [(1, 4, 2), (1, 32, 2)])
def test_the_worst_layer_speaks_for_its_line(gains):
    found = evidence(lambda x: [attend(x * gain, x * gain) for gain in gains], rows(1.0))
    assert (found.manifest, found.headroom) == (max(gains) == 32, 65504 / (64 * max(gains) ** 2))


def test_a_region_is_given_what_its_input_held_at_the_time():
    def overwrite(x):
        y = log_sigmoid(x)
        x.zero_()
        return y

    assert evidence(overwrite, torch.tensor([-120.0])).manifest


def test_a_checkpointed_region_is_measured():
    x = torch.tensor([-120.0], requires_grad=True)
    assert evidence(lambda x: checkpoint(log_sigmoid, x, use_reentrant=False), x).manifest


def test_there_is_none_without_data_or_behind_a_transform():
    assert evidence(log_sigmoid, torch.empty(4, device="meta")) is None
    assert evidence(torch.vmap(log_sigmoid), torch.zeros(2, 2)) is None


def test_dropout_is_not_taken_for_a_defect():
    def attend_with_dropout(q):
        return F.dropout(((q @ q.mT) * 0.125).softmax(-1), 0.5) @ q

    found = evidence(attend_with_dropout, torch.randn(1, 2, 8, 64).half())
    assert found is None or not found.manifest


def test_the_report_puts_what_shows_first_and_concludes():
    def model(q, x, unknown):
        return attend(q, q), log_sigmoid(x), centre(unknown)

    result = scan(model, rows(2.0), torch.tensor([-120.0]), torch.empty(2, 4, dtype=BF16, device="meta"))
    assert [finding.rule for finding in result] == ["log-of-exp", "fp16-overflow", "premature-downcast"]
    first, second, third, conclusion = str(result).split("\n\n")
    assert "It shows on these inputs: the error is not finite" in first
    assert "It does not show" in second and "The headroom is 256x." in second and "these inputs" not in third
    assert conclusion == (
        "3 findings: 1 with wrong results on these inputs, 1 with no effect on these results (least headroom 256x), "
        "1 that could not be measured."
    )
    assert str(scan(nn.Linear(2, 2), torch.ones(2))) == "No findings."


def test_verify_has_evidence(no_code_generation):
    result = verify(attend, rows(2.0).requires_grad_(), rows(2.0))
    assert [(x.fixed, x.evidence.manifest, x.evidence.headroom) for x in result.findings] == [
        (True, False, 65504 / 256)
    ]
    assert str(result).endswith("1 finding: 1 with no effect on these results (least headroom 256x).")


def test_evidence_is_pickled_and_an_older_finding_has_none():
    (finding,) = scan(log_sigmoid, torch.tensor([-120.0]))
    assert pickle.loads(pickle.dumps(finding)).evidence == finding.evidence
    older = Finding.__new__(Finding)
    older.__setstate__({key: x for key, x in vars(finding).items() if key != "evidence"} | {"format": 2})
    assert older == finding and older.evidence is None
