"""Unmodified code of public libraries: wrong under stock Inductor, and right under the backend."""

import pytest
import torch

from fixed_inductor.testing.running import evaluate, in_float64
from fixed_inductor.testing.spy import Spy

BF16, FP16 = torch.bfloat16, torch.float16
imports_monai = pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs torch.jit.interface")


def error(got, want):
    """The worst relative L2 error of the value and the gradients. A NaN counts as infinite."""
    errors = [(a.double() - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "inductor"])
def check(request):
    """The quick form generates no code, on either side."""

    def check(rule, loss, prediction, target, *, tolerance):
        inputs, spy = (prediction.requires_grad_(), target), Spy(codegen=request.param)
        want = evaluate(loss, in_float64(inputs))
        backends = ("inductor" if spy.codegen else None, spy)
        before, after = (error(evaluate(loss, inputs, backend, fullgraph=False), want) for backend in backends)
        assert after < tolerance and before > 0.1
        assert {(finding.rule, finding.fixed) for finding in spy.findings} == {(rule, True)}

    return check


def bright_images():
    target = 0.8 + 0.1 * torch.rand(1, 1, 16, 16)
    return (target + 0.01 * torch.randn_like(target)).to(BF16), target.to(BF16)


def test_torchmetrics_log_cosh(check):
    loss = pytest.importorskip("torchmetrics.functional").log_cosh_error
    check("log-of-exp", loss, torch.linspace(-100, 100, 8), torch.zeros(8), tolerance=1e-6)


def test_torchmetrics_ssim(check):
    ssim = pytest.importorskip("torchmetrics.functional.image").structural_similarity_index_measure
    check("cancelled-squares", lambda x, y: ssim(x, y, data_range=1.0), *bright_images(), tolerance=1e-2)


def test_pytorch_msssim(check):
    loss = pytest.importorskip("pytorch_msssim").SSIM(data_range=1.0, channel=1)
    check("cancelled-squares", loss, *bright_images(), tolerance=1e-2)


@imports_monai
def test_monai_contrastive_loss(check):
    loss = pytest.importorskip("monai.losses").ContrastiveLoss(temperature=0.01)
    views = torch.randn(16) + 0.2 * torch.randn(2, 4, 16)
    check("log-of-exp", loss, *views.unbind(), tolerance=1e-4)


@imports_monai
def test_monai_dice_loss(check):
    """The loss is scaled, as in any training in fp16."""
    loss = pytest.importorskip("monai.losses").DiceLoss(sigmoid=True)
    logits, mask = torch.randn(1, 1, 384, 384).to(FP16), (torch.rand(1, 1, 384, 384) > 0.3).to(FP16)
    check("fp16-overflow", lambda x, y: 1024 * loss(x, y), logits, mask, tolerance=5e-3)


@pytest.mark.parametrize("name", ["sparsemax", "entmax15"])
def test_entmax(check, name):
    """The gradient that comes in has a large mean, which the backward subtracts."""
    normalise = getattr(pytest.importorskip("entmax"), name)
    scores, costs = (torch.randn(8, 16) / 2).to(BF16), (100 + torch.randn(8, 16)).to(BF16)
    check("premature-downcast", lambda x, y: (normalise(x) * y).sum(), scores, costs, tolerance=2e-2)
