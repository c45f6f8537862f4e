"""Small defective programs with exact right values, for the tests of the backend as a whole."""

import torch

ROW = torch.tensor([1, 1.0078125], dtype=torch.bfloat16).repeat(2, 32)
CENTRED = torch.tensor([-0.00390625, 0.00390625], dtype=torch.bfloat16).repeat(2, 32)
MARGINS = torch.tensor([-200.0, -120.0, 120.0])
LOG_SIGMOID = torch.tensor([-200.0, -120.0, 0.0])


def log_sigmoid(x):
    """Repaired at the forward stage."""
    return x.sigmoid().log()


def look_up(ids, table):
    """Repaired at the capture stage."""
    return table[ids].to(ids.dtype)


class HalfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mean = x.float().mean(-1)
        ctx.save_for_backward(x, mean.to(x.dtype))
        return (x.float() - mean[:, None]).square().sum() / 2

    @staticmethod
    def backward(ctx, grad):
        x, mean = ctx.saved_tensors
        # With no view between the casts, stock Inductor may drop them, and be right by accident.
        return (grad * (x.float() - mean[:, None].float())).to(x.dtype)


def half_squares(x):
    """Repaired at the joint stage. Its gradient is `x` less its mean."""
    return HalfSquares.apply(x)


class Centre(torch.autograd.Function):
    """Its backward alone has a defect."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.float().mean(-1, keepdim=True).to(grad.dtype)


def gradient(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x), x)[0]


def rules_fixed(backend):
    return [finding.rule for finding in backend.findings if finding.fixed]
