import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

# Triton reads this when a kernel is defined, so it has to be set before any test module is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
