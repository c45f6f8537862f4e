"""A verdict that rests on data is asked for again when the data may have changed, and only then."""

import pytest
import torch
from fp8_support import DEVICES, E4M3
from programs import look_up

from fixed_inductor.patterns.analysis.samples import Sample
from fixed_inductor.testing.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
IDS = torch.tensor([2, 0, 1])


def fractions(device="cpu"):
    return torch.randn(4, 16, device=device)


def whole_numbers():
    return torch.randint(50, (4, 16)).float()


def dequantize(codes, scales):
    return torch.cat(codes).float() * torch.stack(scales).max()


def checkpoint(is_rescaled, device="cpu"):
    """Codes, scales, and the values that they stand for."""
    weights = [torch.randn(4, 16, device=device) * size for size in (1, 0.25, 0.05)]
    scales = [x.abs().max() / 448 for x in weights]
    divisors = [max(scales)] * 3 if is_rescaled else scales
    codes = [(x / divisor).to(E4M3) for x, divisor in zip(weights, divisors, strict=True)]
    return codes, scales, torch.cat([x.float() * divisor for x, divisor in zip(codes, divisors, strict=True)])


@pytest.fixture
def questions(monkeypatch):
    asked, ask = [], Sample.ask
    monkeypatch.setattr(Sample, "ask", lambda self, *tensors: asked.append(self) or ask(self, *tensors))
    return asked


@pytest.mark.parametrize("in_place", [False, True])
def test_a_table_that_is_loaded_later(in_place):
    compiled, table = torch.compile(look_up, backend=Spy(codegen=False)), torch.zeros(4, 16)
    for loaded, dtype in ((table, torch.int64), (fractions(), torch.float32), (whole_numbers(), torch.int64)) * 2:
        table = table.copy_(loaded) if in_place else loaded
        torch.testing.assert_close(compiled(IDS, table), table[IDS].to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_fp8_weights_that_are_loaded_later(first, in_place):
    compiled, (codes, scales, _) = torch.compile(dequantize, backend=Spy(codegen=False)), checkpoint(first)
    for is_rescaled in first, not first, first:
        *loaded, want = checkpoint(is_rescaled)
        if in_place:
            loaded = [list(map(torch.Tensor.copy_, old, new)) for old, new in zip((codes, scales), loaded, strict=True)]
        torch.testing.assert_close(compiled(*loaded), want, rtol=2**-22, atol=0)


def test_data_is_read_once_for_each_tensor_and_write(questions):
    spy, layers = Spy(codegen=False), [fractions() for _ in range(3)]
    compiled = torch.compile(look_up, backend=spy)

    def reads_of_one_pass():
        questions.clear()
        for table in layers:
            compiled(IDS.clone(), table)
        return len(questions)

    assert reads_of_one_pass() > 0
    assert reads_of_one_pass() == 0
    layers[1].mul_(0.5)
    assert reads_of_one_pass() == len(set(questions)) > 0
    assert reads_of_one_pass() == 0
    assert len(spy.before) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("program", [look_up, dequantize])
def test_unchanged_tensors_need_no_wait_for_the_device(program, device, questions):
    inputs = (IDS.to(device), fractions(device)) if program is look_up else checkpoint(False, device)[:2]
    compiled = torch.compile(program, backend=Spy(codegen=device == "cuda"))
    want = [compiled(*inputs) for _ in range(2)][-1]
    assert any(question.is_guarded for question in questions)
    questions.clear()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        got = compiled(*inputs)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert not questions and torch.equal(got, want)
