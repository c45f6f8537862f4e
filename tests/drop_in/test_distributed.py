"""Two gloo ranks. They start once, and each kind of parallelism is judged on what rank 0 saved."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, str(rank), folder]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "results.pt")


@pytest.mark.slow
def test_every_kind_of_parallelism_trains_to_the_mended_weights(results):
    assert set(results) == {"ddp", "fsdp2", "tensor parallel"}
    for kind, result in results.items():
        assert result["fixed"] == ["embedding-recast", "log-of-exp"], kind
        assert all(not torch.equal(a, b) for a, b in zip(result["start"], result["mended"], strict=True)), kind
        torch.testing.assert_close(result["repaired"], result["mended"], msg=lambda text, kind=kind: f"{kind}: {text}")
    assert results["ddp"]["graphs"] > 1
