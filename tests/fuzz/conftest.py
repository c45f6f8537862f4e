import pytest
import torch._dynamo.config
import torch._dynamo.guards


@pytest.fixture(autouse=True)
def cheap_compilations(monkeypatch):
    """After each graph, Dynamo collects garbage, and flushes the CPU's caches to time the guards for its log."""
    monkeypatch.setattr(torch._dynamo.guards, "profile_guard_manager", lambda *args: 0.0)
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
