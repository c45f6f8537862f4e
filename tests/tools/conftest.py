import pytest


@pytest.fixture
def no_code_generation(monkeypatch):
    """Inductor returns the graph that it is given, which saves seconds a graph."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *args, **kwargs: gm.forward)
