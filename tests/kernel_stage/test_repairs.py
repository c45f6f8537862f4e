import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as language
from triton.language import constexpr

from fixed_inductor.patterns.location import Location
from kernel_stage import defective
from kernel_stage.support import COLUMNS, DEVICE, ROWS, arguments_for, centred, close_rows, output_of, reviewed

has_loop_bounds = pytest.mark.skipif(
    DEVICE == "cpu" and triton.__version__.startswith("3.6"), reason="this interpreter fails on a loop's tensor bound"
)


@pytest.mark.parametrize("kernel", defective.CENTRING, ids=lambda kernel: kernel.__name__)
def test_repair_is_exact(kernel):
    x = close_rows(torch.float16)
    repaired, review = reviewed(kernel, arguments_for(kernel, x))

    (finding,) = review.findings
    assert finding.fixed and not review.gaps
    assert finding.filename == defective.__file__
    assert Location(finding.filename, finding.lineno).text.endswith("# here")
    assert torch.equal(output_of(repaired, arguments_for(kernel, x)), centred(x))
    assert not torch.equal(output_of(kernel, arguments_for(kernel, x)), centred(x))


def test_bfloat16():
    kernel, x = defective.widened_again, close_rows(torch.bfloat16)
    repaired, review = reviewed(kernel, arguments_for(kernel, x))

    assert "bfloat16" in review.findings[0].message
    assert torch.equal(output_of(repaired, arguments_for(kernel, x)), centred(x))
    assert not torch.equal(output_of(kernel, arguments_for(kernel, x)), centred(x))


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [(defective.subtracted_in_half, centred), (defective.log_softmax, lambda x: x.double().log_softmax(-1))],
    ids=["mean", "logsumexp"],
)
def test_random_rows_are_rounded_once(kernel, reference):
    x = (torch.randn(ROWS, COLUMNS) + 50).to(DEVICE, torch.float16)
    repaired, _ = reviewed(kernel, arguments_for(kernel, x))

    def within_one_rounding(kernel):
        return torch.allclose(output_of(kernel, arguments_for(kernel, x)), reference(x), rtol=2**-11, atol=1e-5)

    assert within_one_rounding(repaired)
    assert not within_one_rounding(kernel)


@has_loop_bounds
@pytest.mark.parametrize("columns", [1, 8, 32])
def test_loops_that_run_to_an_argument(columns):
    x = close_rows(torch.float16)[:, :columns].contiguous()
    arguments = arguments_for(defective.looped, x, n=columns)
    repaired, _ = reviewed(defective.looped, arguments)
    assert torch.equal(output_of(repaired, arguments), centred(x))


@has_loop_bounds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_liger_sparsemax_backward(dtype):
    from liger_kernel.ops.sparsemax import _sparsemax_backward_kernel as kernel

    eps = torch.finfo(dtype).eps
    rows = ([0.5, 0.5, 0], [1, 1 + eps, 5], [0, 0, 0], [-eps / 2, eps / 2, 0])
    y, upstream, result, exact = (torch.tensor([row] * ROWS, dtype=dtype, device=DEVICE) for row in rows)
    arguments = {"o_ptr": y, "go_ptr": upstream, "gi_ptr": result, "stride": 3, "n_cols": 3, "BLOCK_SIZE": 4}
    repaired, _ = reviewed(kernel, arguments)

    for launched, is_right in ((repaired, True), (kernel, False)):
        launched[(ROWS,)](*arguments.values(), 4)
        assert torch.equal(result, exact) == is_right


def test_weighted_sum_keeps_its_products_wide():
    kernel, x = defective.weighted_in_half, close_rows(torch.float16)
    weights = torch.rand(ROWS, COLUMNS).mul(20).softmax(-1).to(x)
    exact = x.double() - (x.double() * weights.double()).sum(-1, keepdim=True)
    repaired, _ = reviewed(kernel, arguments_for(kernel, x))

    for launched, is_right in ((repaired, True), (kernel, False)):
        result = output_of(launched, arguments_for(kernel, x, y_ptr=weights))
        assert torch.allclose(result, exact, rtol=2**-11, atol=4e-6) == is_right


def test_later_elementwise_work_stays_wide():
    kernel = defective.reversed_and_scaled
    _, review = reviewed(kernel, arguments_for(kernel, close_rows(torch.float16)))

    added = [line[1:].strip() for line in review.findings[0].diff.splitlines() if line.startswith("+ ")]
    assert added == [
        "gap = (tl.sum(x.to(tl.float32)) / N).to(tl.float32) - x  # here",
    ]


def test_alias_of_the_language_and_a_closure():
    half = constexpr(language.float16)

    @triton.jit
    def kernel(x_ptr, out_ptr, N: constexpr):
        offsets = language.program_id(0) * N + language.arange(0, N)
        x = language.load(x_ptr + offsets)
        language.store(out_ptr + offsets, x - language.cast(language.sum(x.to(language.float32)) / N, half))

    x = close_rows(torch.float16)
    repaired, review = reviewed(kernel, arguments_for(kernel, x))

    assert "tl." not in review.findings[0].diff
    assert torch.equal(output_of(repaired, arguments_for(kernel, x)), centred(x))


def test_repairs_pass_the_real_compiler(monkeypatch):
    """The interpreter checks few types, and a process that has started it cannot compile."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-m", "kernel_stage.compile_offline"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
