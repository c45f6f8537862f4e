"""`scan` of launches on tensors that no GPU holds."""

import pytest
import torch
import triton
import triton.language as tl

from fixed_inductor import scan
from kernel_stage.launching import reduce_rows
from kernel_stage.support import DEVICE


@triton.jit
def total(x, out, stride, width, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * stride + tl.arange(0, BLOCK))))


def rules(findings):
    return [finding.rule for finding in findings]


def test_a_launch_is_analysed_and_not_run():
    run = type(total).run
    findings = scan(lambda x: reduce_rows(total, x), torch.ones(2, 32).half())
    assert rules(findings) == ["narrow-accumulator"] and not findings.not_analysed
    assert type(total).run is run

    def into_zeros(x):
        out = x.new_zeros(2)
        total[(2,)](x, out, 32, 32, BLOCK=32)
        torch._assert_async((out == 0).all(), "it ran")

    assert not scan(into_zeros, torch.ones(2, 32))
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="it ran"):
            into_zeros(torch.ones(2, 32))


def test_what_follows_a_launch_has_no_evidence():
    def program(x, is_launched):
        totals = reduce_rows(total, x) if is_launched else x.sum(1)
        return totals.sigmoid().log()

    (before,), (behind,) = (scan(program, torch.full((2, 32), -9.0), is_launched) for is_launched in (False, True))
    assert before.evidence.manifest and behind.evidence is None
