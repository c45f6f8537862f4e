import copy
import dataclasses
import json
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixed_inductor import Finding, FixedInductor, Gap, Measurement, Verification, verify
from fixed_inductor.measure import progress
from fixed_inductor.measure.float64 import Float64Mode
from fixed_inductor.measure.metrics import count_non_finite, error_and_size, peak_bytes, relative_error

pytestmark = pytest.mark.filterwarnings("error::fixed_inductor.DefectWarning")


def in_float64(fn, *inputs):
    mode = Float64Mode()
    with mode.active():
        result = fn(*inputs)
    return mode.exact(result), mode.unpromoted


def assert_exact(got, want, amplification=64):
    """Equal but for the order of float64 sums, whose errors are relative to the largest element and not to each."""
    tolerance = amplification * torch.finfo(torch.float64).eps * want.abs().max().item()
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


def test_a_defect_is_measured_forward_and_backward():
    def embed(ids, table):
        return F.embedding(ids, table).to(ids.dtype)

    table = torch.rand(8, 64, requires_grad=True)
    result = verify(embed, torch.tensor([1, 5]), table=table)
    assert [row.name for row in result.rows] == ["eager", "stock Inductor", "fixed-inductor"]
    assert [(row.output_error, row.gradient_error) for row in result.rows] == [(1, 1), (1, 1), (0, 0)]
    assert all(row.seconds > 0 and row.peak_bytes >= 2 * 64 * 4 and row.non_finite == 0 for row in result.rows)
    assert [(finding.rule, finding.fixed) for finding in result.findings] == [("embedding-recast", True)]
    assert table.grad is None
    assert json.loads(json.dumps(dataclasses.asdict(result)))["rows"][2]["output_error"] == 0
    diff = result.findings[0].diff.splitlines()[-1]
    assert diff in result.report(diff=True) and diff not in str(result)


def test_a_variant_that_raises_is_a_row():
    def attend(scores, mask):
        return scores.masked_fill(mask, -1e9).softmax(-1)

    mask = torch.tensor([[False, True], [True, True]])
    result = verify(attend, torch.zeros(2, 2, dtype=torch.float16), mask)
    eager, _, fixed = result.rows
    assert eager.raised.startswith("RuntimeError") and eager.raised in str(result)
    assert (fixed.output_error, fixed.gradient_error, fixed.non_finite) == (0, None, 0)


def test_every_variant_starts_from_the_same_state_and_leaves_it():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)).requires_grad_(False)
    x = torch.randn(16, 8)
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])
    result = verify(torch.compile(model, backend="eager"), x)
    assert all(0 < row.output_error < 1e-6 for row in result.rows), result
    assert "No findings." in str(result)
    torch.testing.assert_close([model.state_dict(), x, torch.get_rng_state()], before, rtol=0, atol=0)


def test_a_training_step_with_a_graph_break(no_code_generation):
    linear = nn.Linear(8, 8, dtype=torch.bfloat16)
    optimizer, before = torch.optim.SGD(linear.parameters(), lr=0.1), linear.weight.clone()

    def step(x):
        loss = linear(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    result = verify(step, torch.randn(4, 8, dtype=torch.bfloat16))
    assert all(0 < row.gradient_error < 0.01 for row in result.rows), result
    assert "No findings in the code that was analysed." in str(result) and "Not analysed (graph break)" in str(result)
    assert torch.equal(linear.weight, before) and linear.weight.grad is None


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    penalty: torch.Tensor
    loss: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda y, loss: (loss, y),
        lambda y, loss: {"sum": y.mean(), "loss": loss},
        lambda y, loss: Output(y, y.mean(), loss),
    ],
)
def test_only_the_loss_is_differentiated(pack, no_code_generation):
    def model(x):
        return pack(x * 300 * 300, x.sum())  # Any gradient of the first would overflow.

    result = verify(model, torch.zeros(64, dtype=torch.float16, requires_grad=True))
    assert [(row.gradient_error, row.non_finite) for row in result.rows] == [(0, 0)] * 3


def test_the_tensors_behind_the_worst_figures_are_named(no_code_generation):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.exact, self.rounded = (nn.Parameter(torch.ones(4, dtype=torch.bfloat16)) for _ in range(2))

        def forward(self, x):
            return {"double": self.exact * 2, "third": [x * self.rounded / 3]}

    result = verify(Model(), torch.ones(4, dtype=torch.bfloat16))
    assert {(row.worst_output, row.worst_gradient) for row in result.rows} == {("result['third'][0]", "rounded")}
    assert result.rows[0].output_error == pytest.approx(2**-9, rel=1e-4)  # A third is 171/512 in bf16.
    assert "is in result['third'][0] (eager)" in str(result) and "mainly from rounded" in str(result)


def test_only_a_long_run_says_what_it_is_doing(no_code_generation, monkeypatch, capsys):
    @torch.compiler.disable
    def wait_for_the_timer():
        for timer in threading.enumerate():
            if isinstance(timer, threading.Timer) and not timer.interval:
                timer.join()

    def model(x):
        wait_for_the_timer()
        return x + 1

    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 3600)
    verify(model, torch.ones(2))
    assert "verify:" not in capsys.readouterr().err
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    verify(model, torch.ones(2))
    said = capsys.readouterr().err
    assert "verify: computing the reference" in said and "verify: compiling with stock Inductor" in said


def test_control_flow(no_code_generation):
    result = verify(lambda x: torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y - 1, (x,)), torch.ones(2))
    assert [row.output_error for row in result.rows] == [0, 0, 0], result


def test_the_reference_has_the_repairs_of_the_joint_stage(no_code_generation):
    result = verify(torch.vmap(lambda x: x.sigmoid().log()), torch.tensor([[-1000.0]]))
    assert (result.rows[0].output_error, result.rows[0].non_finite) == (math.inf, 1), result


def test_a_call_that_fails_everywhere_raises():
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        verify(lambda x, y: x + y, torch.ones(2))


def test_the_reference_promotes_casts_autocast_and_gradients():
    x, weight = torch.randn(4, 8), torch.randn(8, 8, dtype=torch.bfloat16, requires_grad=True)

    def gradient(x, weight, narrow=True):
        with torch.autocast("cpu", enabled=narrow):
            y = (x.half().float() if narrow else x) @ weight @ weight
        y[1:].mul_(0.1)
        y = F.scaled_dot_product_attention(*[y[None, None]] * 3)
        return torch.autograd.grad(y.sin().sum(), weight)[0]

    got, unpromoted = in_float64(gradient, x, weight)
    # A softmax and a sine each multiply an error by the size of their argument, after three sums of 8 terms.
    y = (x.double() @ weight.double() @ weight.double()).abs().max().item()
    amplification = 3 * 8 * (8**0.5 * y**2) * y
    assert amplification < 2**24  # Far less than a single rounding to float32 would need.
    assert_exact(got, gradient(x.double(), weight.double(), narrow=False), amplification)
    assert not unpromoted


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_reference_still_quantizes(dtype):
    x = torch.randn(64, dtype=torch.bfloat16)
    got, _ = in_float64(lambda x: (x * 10.1).to(dtype).to(x.dtype) / 10.1, x)
    assert_exact(got, (x.double() * 10.1).to(dtype).double() / 10.1)


def test_the_reference_keeps_the_dtypes_and_bits_that_the_program_reads():
    def truncate(x):
        return (x.view(torch.int32) & -65536).view(torch.float32) + torch.finfo((x * 2).dtype).eps

    x = torch.randn(8)
    truncated = (x.view(torch.int32) & -65536).view(torch.float32)
    assert_exact(in_float64(truncate, x)[0], truncated.double() + 2**-23)


def test_the_reference_lists_an_op_that_it_cannot_promote():
    @torch.library.custom_op("verify_test::third_", mutates_args=["x"])
    def third_(x: torch.Tensor) -> None:
        x.div_(3)

    def fn(x):
        third_(y := x + 1)
        return y

    x = torch.ones(4, dtype=torch.bfloat16)
    got, unpromoted = in_float64(fn, x)
    assert_exact(got, fn(x).double())
    assert unpromoted == {"verify_test::third_"}


def test_errors_and_non_finite_values():
    want = torch.tensor([3.0, 4.0, -math.inf])
    assert relative_error([error_and_size(torch.tensor([3.0, 5.0, -math.inf]), want)]) == pytest.approx(0.2)
    assert relative_error([error_and_size(torch.tensor([3.0, math.nan, 0.0]), want)]) == math.inf
    assert relative_error([error_and_size(torch.ones(2), want)]) == math.inf
    assert count_non_finite(torch.tensor([math.inf, math.nan, -math.inf]), want) == 2


def test_peak_memory_is_the_most_that_is_held_at_once():
    def run():
        torch.empty(1000)
        return torch.empty(600), torch.empty(500)

    assert peak_bytes(run) == 4400


def test_the_users_text_stays_text():
    text = "<b>\x1b[2J"
    finding, gap = Finding("a-rule", True, text, 1, text, diff=text), Gap("opaque op", text, 1, text)
    result = Verification([Measurement("eager", raised=text)], [finding], [gap], [text])
    assert "\x1b" not in result.report(diff=True)
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()


def test_a_backend_measures_the_repairs_that_it_opts_in_to(no_code_generation):
    def waves(frequency):
        return (torch.arange(999).to(frequency.dtype) * frequency).sin()

    backend = FixedInductor("report", opt_in=["narrow-positions"])
    result = backend.verify(waves, torch.ones(1, dtype=torch.bfloat16))
    eager, stock, fixed = (row.output_error for row in result.rows)
    assert fixed <= torch.finfo(torch.bfloat16).eps / 2 < min(eager, stock)  # Only the result is rounded.
    assert [finding.fixed for finding in result.findings] == [True] and not backend.findings
