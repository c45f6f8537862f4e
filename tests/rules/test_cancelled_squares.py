import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired

RULE = "cancelled-squares"
STEPS = torch.tensor([[0.0, 1, 3, 4, 2, 2, 7, 5], [1, 1, 0, 2, 6, 3, 3, 0]])


def check(program, *inputs, **settings):
    return assert_repaired(RULE, program, *inputs, **{"exact": program, "codegen": False, **settings})


def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


def far_from_zero(dtype):
    """The mean of each row is exact, so all that is left is the last rounding."""
    return (STEPS + (2**13 if dtype == torch.float32 else 2**6)).to(dtype).requires_grad_()


@pytest.mark.parametrize(("dtype", "codegen"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_variance(dtype, codegen):
    rtol = max(torch.finfo(dtype).eps, 1e-3 if codegen else 0)  # Inductor's running mean is rounded at 2^13.
    check(variance, far_from_zero(dtype), rtol=rtol, atol=1e-3, codegen=codegen, mended=lambda x: x.var(-1))


def normalised(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()


MOMENTS = {
    "a norm": normalised,
    "of all": lambda x: -(x.mean() ** 2) + (x**2).mean(),
    "sums": lambda x: x.pow(2).sum(1) / x.shape[1] - (x.sum(1) / x.shape[1]) ** 2,
    "a covariance": lambda x: (x[0] * x[1]).mean() - x[1].mean() * x[0].mean(),
}


@cases(MOMENTS)
def test_moments(program):
    check(program, far_from_zero(torch.float32).detach(), rtol=1e-5, dynamic=program is MOMENTS["sums"])


def test_means_in_float64():
    def program(x):
        return (x * x).mean(-1, dtype=torch.float64) - x.mean(-1, dtype=torch.float64) ** 2

    check(program, far_from_zero(torch.float32), rtol=1e-6)


def test_a_mean_that_passes_no_gradient():
    def program(x):
        with torch.no_grad():
            mean = x.mean(-1)
        return x.square().mean(-1) - mean.square()

    assert_left_alone(program, STEPS.clone().requires_grad_(), reported=RULE)


def test_a_divisor_that_is_not_the_count():
    x = far_from_zero(torch.bfloat16)
    check(lambda x: x.square().sum(1) / 8.125 - (x.sum(1) / 8.125).square(), x, rtol=torch.finfo(x.dtype).eps)


WINDOWS = {
    "a pool": lambda x: F.avg_pool1d(x, 4, 1),
    "a convolution": lambda x: F.conv1d(x, torch.full((2, 1, 4), 0.25, dtype=x.dtype), groups=2),
    "two passes": lambda x: F.conv1d(F.conv1d(x, w := torch.full((2, 1, 2), 0.5).to(x.dtype), groups=2), w, groups=2),
    "weights that do not add up once rounded": lambda x: F.conv1d(x, torch.ones(2, 1, 3).to(x) / 3, groups=2),
}


@cases(WINDOWS, "blur")
def test_windows(blur):
    x = far_from_zero(torch.bfloat16).detach()
    check(lambda x: blur(x * x) - blur(x).pow(2), x, rtol=torch.finfo(x.dtype).eps)
    assert_left_alone(lambda x: blur(x * x) - blur(x).pow(2), x.float())


@pytest.mark.parametrize("dynamic", [False, True])
def test_windows_of_one_batch(dynamic):
    def moments(x, y):
        return WINDOWS["a convolution"](torch.cat([x, y, x * x, x * y])).split(len(x))

    def covariances(x, y):
        mean_x, mean_y, squares, products = moments(x, y)
        return squares - mean_x**2, products - mean_x * mean_y

    x = far_from_zero(torch.bfloat16).detach().repeat(3, 1, 1)
    check(covariances, x, x.flip(-1), rtol=torch.finfo(x.dtype).eps, dynamic=dynamic)
    assert_left_alone(lambda x, y: (parts := moments(x, y))[2] - parts[1] ** 2, x, x.flip(-1))


def lengths(x):
    return x.square().sum(-1)


def from_gram(a, b):
    products = a @ a.T
    return products.diag()[:, None] - 2 * products + products.diag()


SQUARES = {
    "plain": lambda a, b: lengths(a)[:, None] + lengths(b) - 2 * a @ b.T,
    "the product first": lambda a, b: torch.einsum("ic,jc->ij", a, b) * -2 + (a * a).sum(1, True) + lengths(b),
    "addmm": lambda a, b: (lengths(a)[:, None] + lengths(b)).addmm_(a, b.T, beta=1, alpha=-2),
    "norms": lambda a, b: a.norm(dim=1, keepdim=True) ** 2 - 2 * F.linear(a, b) + b.norm(dim=1) ** 2,
    "row by row": lambda a, b: lengths(a) + lengths(b) - 2 * (a * b).sum(-1),
    "of products": lambda a, b: SQUARES["plain"](a * a.sign(), b * b.sign()),
    "a Gram matrix": from_gram,
    "unit vectors": lambda a, b: 2 - 2 * F.normalize(a) @ F.normalize(b).T,
}


@cases(SQUARES, "squared")
def test_equal_points(squared):
    """Their lengths are powers of two, so each square is exactly 0."""

    def exact(a, b):
        return (x := squared(a, b)).masked_fill(x <= 0, 1).sqrt().masked_fill(x <= 0, 0)

    a, b = (torch.tensor([[1.0, 1, 1, 1], [0, 4, 0, 0]], requires_grad=True) for _ in range(2))
    check(lambda a, b: squared(a, b).sqrt(), a, b, exact=exact, rtol=1e-5, atol=1e-5)


def test_lengths_with_another_reader():
    def program(a, root=torch.sqrt):
        both = lengths(a)[:, None] + lengths(a)
        return root(both - 2 * a @ a.T), both

    check(program, torch.randn(32, 64), exact=lambda a: program(a, lambda x: x.abs().sqrt()), rtol=1e-6, atol=0.02)


def test_a_sum_of_exponentially_many_terms():
    def program(x):
        for _ in range(40):
            x = x + x
        return x.sqrt()

    assert_left_alone(program, STEPS)


def test_a_square_below_zero():
    """Rounding leaves a few units in the last place of 2 * 64, and the root of that."""
    a = torch.randn(32, 64)
    check(lambda a: (SQUARES["plain"](a, a) + 1e-12) ** 0.5, a, exact=lambda a: torch.cdist(a, a), rtol=0, atol=0.02)


LOOKALIKES = {
    "wider than the data": lambda a, b: variance(a.bfloat16().float()),
    "pixels": lambda a, b: variance(a.clamp(0, 255).byte().float()),
    "float64": lambda a, b: variance(a.double()),
    "clamped in fp32": lambda a, b: variance(a).clamp(min=0),
    "other data": lambda a, b: a.square().mean(-1) - b.mean(-1).square(),
    "another dimension": lambda a, b: a[:, :2].square().mean(0) - a[:, :2].mean(1).square(),
    "the square of a sum": lambda a, b: a.square().sum(-1) - a.sum(-1).square(),
    "no root": lambda a, b: SQUARES["plain"](a, b).topk(1, largest=False),
    "the nearest": lambda a, b: SQUARES["plain"](a, b).sqrt().argmin(-1),
    "a floor": lambda a, b: SQUARES["plain"](a, b).clamp(min=1e-12).sqrt(),
    "a floor of 0": lambda a, b: SQUARES["plain"](a, b).relu().sqrt(),
    "a multiquadric": lambda a, b: (SQUARES["plain"](a, b) + 1).sqrt(),
    "a discriminant": lambda a, b: (lengths(a) - 4 * (a * b).sum(-1)).sqrt(),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, STEPS, STEPS.flip(1))
