"""Train FP8 linear layers that save their original input and quantize it again in backward.

Every `quantize` call below asks for both layouts. The `unused-fp8-layout` rule switches off those that nothing reads:
each use of the input needs only one, and so do the weight and the gradient of the first layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fixed_inductor import fixed_inductor
from fixed_inductor.lowering.block_formats import Layout
from fixed_inductor.lowering.quantized_tensor import QuantizedTensor, quantize

# Of the GPUs that have FP8, only Hopper multiplies 1 x 128 blocks.
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


def both_layouts(x: Tensor) -> tuple[Layout, Layout]:
    quantized = quantize(x, "1x128", rowwise=True, columnwise=True)
    assert quantized.rowwise is not None and quantized.columnwise is not None
    return quantized.rowwise, quantized.columnwise


def product(a: Layout, b: Layout) -> Tensor:
    """a @ b.T, for two matrices whose blocks run along the contracted dimension."""
    if a.codes.is_cuda and HOPPER:
        return torch._scaled_mm(a.codes, b.codes.T, a.scales, b.scales.T, out_dtype=torch.float32)
    return QuantizedTensor("1x128", a, None).dequantize() @ QuantizedTensor("1x128", b, None).dequantize().T


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_rows, _ = both_layouts(x)
        weight_rows, weight_columns = both_layouts(weight)
        ctx.save_for_backward(x, *weight_columns)
        return product(x_rows, weight_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, *weight_columns = ctx.saved_tensors
        _, x_columns = both_layouts(x)
        grad_rows, grad_columns = both_layouts(grad)
        return product(grad_rows, Layout(*weight_columns)), product(grad_columns, x_columns)


class Fp8Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return Fp8Product.apply(x, self.weight) + self.bias


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(Fp8Linear(256, 512), nn.GELU(), Fp8Linear(512, 128)).to(device)
    x = torch.randn(512, 256, device=device)
    target = x @ torch.randn(256, 128, device=device) / 16

    compiled = torch.compile(model, backend=fixed_inductor, fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(10):
        loss = F.mse_loss(compiled(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
