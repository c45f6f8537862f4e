import pytest
import torch
from fp8_support import DEVICES, E4M3

from fixed_inductor.lowering.scaled_mm import scaled_mm_columns


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("rows", [1, 48])
def test_each_weight_keeps_its_scale(where, has_bias, rows):
    x, *weights = (torch.randn(n, 32, device=where).to(E4M3) for n in (rows, 64, 16, 32))
    x_scale, *scales = (torch.tensor(scale, device=where) for scale in (0.5, 0.25, 3.0, 0.01))
    bias = torch.randn(112, device=where, dtype=torch.bfloat16) if has_bias else None
    want = (x.double() * x_scale) @ torch.cat([w.double() * s for w, s in zip(weights, scales, strict=True)]).T
    want += bias if has_bias else 0

    def product(x, weights):
        return scaled_mm_columns(x, [weight.T for weight in weights], x_scale, scales, bias, torch.bfloat16, False)

    run = torch.compile(product, fullgraph=True, mode="reduce-overhead") if where == "cuda" else product
    for _ in range(3):
        torch.testing.assert_close(run(x, weights).double(), want, rtol=2**-7, atol=2**-6)
