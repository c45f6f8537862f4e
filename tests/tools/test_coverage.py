import json
import sys

import pytest

from fixed_inductor.passes.adapters import module_calls

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")

MODEL = """\
import sys, torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x).relu()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.unused = nn.ModuleList(Block() for _ in range(5)), Block()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

net, x = Net(), torch.ones(2, requires_grad=True)
"""
HIDE = "for i in 0, 1, 2, 4:\n    net.blocks[i].forward = torch.compiler.disable(net.blocks[i].forward)\n"


def summary(run, source):
    status, out, err = run(source, "--strict", "--format", "json")
    result = json.loads(out)
    assert result["exit_status"] == 0, err
    return status, result["module_calls"], [x["reason"] for x in result["not_analysed"] if x["kind"] == "eager module"]


@pytest.mark.parametrize(
    "call", ["torch.compile(net)(x)", "net.compile(); net(x)", "torch.compile(lambda x: net(x))(x)"]
)
def test_a_model_in_one_graph(run, call):
    assert summary(run, f"{MODEL}{call}\nnet.unused(x)") == (0, {"analysed": 11, "eager": 0}, [])


def test_eager_modules_are_counted_and_named(run):
    source = MODEL + HIDE + "torch.compile(net, backend='fixed_inductor')(x)"
    status, calls, reasons = summary(run, source)
    assert (status, calls) == (1, {"analysed": 2, "eager": 9})
    assert reasons == [
        "Net ran eagerly, though some of what it calls was compiled",
        "Net.blocks.0-2,4 (Block) ran eagerly, with all that it calls",
    ]
    assert "Analysed 2 of 11 module calls (18%); the others ran eagerly." in run(source)[2]


def test_a_container_of_torchs_is_no_work(run):
    source = MODEL + HIDE + "torch.compile(nn.Sequential(*net.blocks[2:4]))(x)"
    reasons = ["Sequential.0 (Block) ran eagerly, with all that it calls"]
    assert summary(run, source) == (1, {"analysed": 2, "eager": 2}, reasons)


def test_another_backends_calls_are_not_watched(run):
    assert summary(run, MODEL + HIDE + "torch.compile(net, backend='eager')(x)")[1:] == (None, [])


def test_the_watch_ends_with_the_call_even_if_that_raises(run):
    source = """
def step(x):
    y = x + 1
    torch._dynamo.graph_break()
    raise KeyError
try:
    torch.compile(step)(x)
except KeyError:
    print(sys.getprofile())
"""
    assert run(MODEL + source)[1] == "None\n"


def test_the_watch_ends_inside_a_call_that_goes_on(run, monkeypatch):
    monkeypatch.setattr(module_calls, "_MAX_EVENTS", 1000)
    source = """
@torch.compiler.disable
def train(x):
    for _ in range(100):
        net(x)
    print(sys.getprofile())
torch.compile(lambda x: train(x + 1))(x)
"""
    assert run(MODEL + source)[1] == "None\n"


def test_a_profiler_of_the_scripts_own_is_left_in_place(run):
    source = "import cProfile\nwith cProfile.Profile() as profile:\n    before = sys.getprofile()\n"
    source += "    torch.compile(lambda x: x + 1)(x)\n    assert sys.getprofile() is before\n"
    assert summary(run, MODEL + source) == (0, None, []) and sys.getprofile() is None
