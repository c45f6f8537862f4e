import argparse
import collections
import dataclasses
import math
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs import Centre
from torch import nn
from torch._dynamo.testing import CompileCounter

from fixed_inductor import DefectWarning, FixedInductor, scan

pytestmark = pytest.mark.filterwarnings("error::fixed_inductor.DefectWarning")


def preference_loss(margin):
    return -margin.sigmoid().log()


class Preference(nn.Module):
    def forward(self, margin):
        return preference_loss(margin)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.last = x.mul_(2)
        self.history.append(x.sum())
        return F.dropout(self.norm(self.linear(x)))


def rules(findings):
    return [finding.rule for finding in findings]


def test_a_finding_names_its_line_and_is_not_fixed():
    [finding] = result = scan(preference_loss, margin=torch.randn(4))
    assert (finding.rule, finding.fixed, finding.filename) == ("log-of-exp", False, __file__)
    assert finding.lineno == preference_loss.__code__.co_firstlineno + 1
    assert "+" in finding.diff
    assert result.not_analysed == []


def test_clean_code_is_an_empty_list_and_generates_no_code(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    result = scan(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4))
    assert result == [] and repr(result) == "[]"


def test_code_behind_a_defect_is_analysed():
    def model(ids, table):
        return preference_loss(F.embedding(ids, table).to(ids.dtype) @ table.T)

    assert sorted(rules(scan(model, torch.tensor([1]), torch.randn(4, 4)))) == ["embedding-recast", "log-of-exp"]


def test_a_hand_written_backward_is_analysed():
    x = torch.randn(2, 8, dtype=torch.bfloat16, requires_grad=True)
    assert rules(scan(lambda x: Centre.apply(x), x)) == ["premature-downcast"]
    assert x.grad is None


@pytest.mark.parametrize("kind", ["module", "function", "in place", "behind a break"])
def test_code_that_is_already_compiled(kind):
    theirs, x, model = CompileCounter(), torch.randn(4), Preference()
    if kind == "in place":
        model.compile(backend=theirs)
    elif kind == "behind a break":
        inner = torch.compile(preference_loss, backend=theirs)
        model = torch.compiler.disable(lambda x: inner(x))
    else:
        model = torch.compile(model if kind == "module" else preference_loss, backend=theirs, fullgraph=True)
    model(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert rules(scan(model, x)) == ["log-of-exp"]
    model(x)
    assert theirs.frame_count == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_scans_repeat_and_leave_later_compilations_alone(is_compiled):
    sizes = []

    def theirs(gm, inputs):
        sizes.append(gm.graph.find_nodes(op="placeholder")[-1].meta["example_value"].shape[0])
        return gm.forward

    compiled = torch.compile(preference_loss, backend=theirs, fullgraph=True)
    if is_compiled:
        compiled(torch.randn(3))
    for size in range(4, 6 + torch._dynamo.config.recompile_limit):
        assert rules(scan(preference_loss, torch.randn(size))) == ["log-of-exp"]
    compiled(torch.randn(3))
    compiled(torch.randn(3, dtype=torch.float64))
    assert [type(size) for size in sizes] == [int, int]


def test_a_function_at_its_recompile_limit_is_still_analysed():
    with torch._dynamo.config.patch(recompile_limit=1):
        for dtype in (torch.float32, torch.float64):
            torch.compile(preference_loss, backend="eager")(torch.randn(3, dtype=dtype))
        assert rules(scan(preference_loss, torch.randn(3))) == ["log-of-exp"]


def test_a_training_step_leaves_no_trace():
    model, x = Stateful(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    grad = model.linear.weight.grad = torch.ones(4, 4)

    def step(x):
        (model(x).square().sum() * random.random()).backward()
        optimizer.step()

    def state():
        return [t.clone() for t in (*model.state_dict().values(), x, grad, torch.get_rng_state())]

    before, python_state = state(), random.getstate()
    with pytest.warns(DefectWarning, match="backward"):
        scan(step, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert model.linear.weight.grad is grad and model.linear.bias.grad is None
    assert (model.calls, model.history, hasattr(model, "last"), len(optimizer.state)) == (0, [], False, 0)


def test_an_input_with_a_history_keeps_it():
    x = torch.randn(4, requires_grad=True)
    y = x.exp()
    assert rules(scan(lambda y: preference_loss(y.sub_(100)), y)) == ["log-of-exp"]
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.exp())


def test_an_error_of_the_model_is_raised_and_its_changes_are_undone():
    def model(x):
        x.add_(1)
        raise KeyError("theirs")

    x = torch.zeros(2)
    with pytest.raises(KeyError, match="theirs"):
        scan(model, x)
    assert not x.any()


def test_code_that_was_not_analysed_does_not_read_as_clean():
    hidden = torch.compiler.disable(preference_loss)

    def model(x):
        return hidden(x + 1)

    for _ in range(2):
        with pytest.warns(DefectWarning, match="The scan is incomplete"):
            result = scan(model, torch.randn(4))
        assert result == [] and "not_analysed=[Gap(kind='graph break'" in repr(result)


def test_compiling_nothing_is_a_gap():
    with torch._dynamo.config.patch(disable=True), pytest.warns(DefectWarning, match="nothing was compiled"):
        assert scan(preference_loss, torch.randn(4)).not_analysed


def test_bad_models_get_a_clear_error():
    with pytest.raises(TypeError, match="must be a module or a function, not str"):
        scan("gpt2")
    with pytest.raises(ValueError, match="lazy parameters"):
        scan(nn.LazyLinear(2), torch.randn(2))


POOLING_BESIDE_A_CUSTOM_BACKWARD = """
import torch
from fixed_inductor import scan
from programs import Centre

x = torch.randn(2, 3, 8, dtype=torch.bfloat16, requires_grad=True)
print(*(finding.rule for finding in scan(lambda x: torch.nn.functional.max_pool1d(Centre.apply(x), 2), x)))
"""


def test_in_a_process_that_has_compiled_nothing():
    command = [sys.executable, "-c", POOLING_BESIDE_A_CUSTOM_BACKWARD]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert output.split() == ["premature-downcast"]


def test_a_backend_scans_with_its_own_rules_and_passes_every_keyword_on():
    def loss(x, ignore):
        return x.sigmoid().log() * ignore

    x, backend = torch.ones(2), FixedInductor(action="error")
    assert [finding.rule for finding in backend.scan(loss, x, ignore=2)] == ["log-of-exp"]
    assert not backend.findings
    assert not FixedInductor(ignore=["log-of-exp"]).scan(loss, x, ignore=2)


def test_slots_containers_schedulers_and_generators_are_put_back():
    @dataclasses.dataclass(slots=True)
    class Cache:
        keys: torch.Tensor
        length: int = 0
        last: int = dataclasses.field(init=False)

    numpy = pytest.importorskip("numpy")
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    window, seen, counts = collections.deque([1, 2], maxlen=2), {1}, numpy.zeros(2)
    options, steps = argparse.Namespace(step=0), 0
    python_random, numpy_random = random.Random(0), numpy.random.default_rng(0)

    @torch.compiler.disable
    def advance(cache):
        nonlocal steps
        cache.keys[0] = cache.length = cache.last = counts[0] = options.step = steps = 1
        optimizer.step(), scheduler.step(), window.append(3), seen.add(2), python_random.random(), numpy_random.random()

    def state():
        generators = python_random.getstate(), numpy_random.bit_generator.state
        return scheduler.state_dict(), list(window), set(seen), counts.tolist(), options.step, steps, generators

    cache, before = Cache(torch.zeros(2)), state()
    with pytest.warns(DefectWarning, match="incomplete"):
        scan(advance, cache)
    assert state() == before and optimizer.param_groups[0]["lr"] == 1
    assert (cache.keys.tolist(), cache.length, hasattr(cache, "last")) == ([0, 0], 0, False)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_put_back(layout):
    nested = torch.nested.nested_tensor([torch.ones(3), torch.ones(2)], layout=layout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DefectWarning)  # Dynamo does not trace the strided layout.
        scan(lambda x: x.mul_(2), nested)
    assert [part.tolist() for part in nested.unbind()] == [[1, 1, 1], [1, 1]]


def test_threads_take_turns_with_one_model():
    model, x = Stateful(), torch.randn(8, 4)
    functions = [model, lambda x: preference_loss(model(x))] * 2
    with ThreadPoolExecutor(len(functions)) as pool:
        results = list(pool.map(lambda function: rules(scan(function, x)), functions))
    assert results == [[], ["log-of-exp"]] * 2 and (model.calls, model.history) == (0, [])


def test_another_thread_keeps_its_backend_and_its_code():
    theirs, x, results = CompileCounter(), torch.tensor([-120.0]), []
    compiled = torch.compile(preference_loss, backend=theirs)

    @torch.compiler.disable
    def meanwhile(record=results.append):
        with ThreadPoolExecutor(1) as pool:
            record(pool.submit(compiled, x).result().item())

    def healthy(x):
        meanwhile()
        return x + 1

    with pytest.warns(DefectWarning, match="incomplete"):
        assert scan(healthy, x) == []
    assert results == [compiled(x).item()] == [math.inf] and theirs.frame_count == 1
