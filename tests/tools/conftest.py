import sys
from pathlib import Path

import pytest
import torch

from fixed_inductor.cli.commands import main


@pytest.fixture
def no_code_generation(monkeypatch):
    """Inductor returns the graph that it is given, which saves seconds a graph."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: gm.forward)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd, no_code_generation):
    """Runs a script, and returns the status and both streams."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(source, *flags, name="train.py", arguments=(), command="run"):
        Path(name).write_text(source)
        torch.compiler.reset()
        return main([command, *flags, name, *arguments]), *capfd.readouterr()

    return run
