"""A repair saves no more for backward than stock Inductor does."""

import pytest
import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing.running import compiled
from fixed_inductor.testing.spy import Spy


def half(*shape):
    return torch.randn(shape).half().requires_grad_()


def heads():
    return [half(1, 2, 256, 32) for _ in range(3)]


def saved_bytes(program, backend, inputs):
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.add(x.untyped_storage()) or x, lambda x: x):
        compiled(program, backend)(*inputs)
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
@cases(
    {
        "attention that stock fuses": (lambda q, k, v: (q @ k.transpose(-2, -1) / 6.0).softmax(-1) @ v, heads),
        "a trained temperature for each head": (
            lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v,
            lambda: [*heads(), torch.tensor([5.0, 7]).view(2, 1, 1).half().requires_grad_()],
        ),
        "int8 weights with a divisor for each channel": (
            lambda x, codes, divisor: F.linear(x, codes.half()) / divisor,
            lambda: [half(2, 256), torch.randint(-99, 99, (256, 256)).char(), torch.full((256,), 300.0).half()],
        ),
    },
    "program, make",
)
def test_saved_bytes(program, make):
    inputs, spy = make(), Spy()
    assert saved_bytes(program, spy, inputs) <= 1.05 * saved_bytes(program, "inductor", inputs)
    assert [finding.fixed for finding in spy.findings] == [True]
