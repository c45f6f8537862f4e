"""`fixed-inductor scan` and `fixed-inductor diagnose`, on scripts that compile nothing."""

import functools
import json

import pytest
from scripts import PRELUDE
from torch import nn

TRAINING = """\
import sys, torch
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4), nn.Linear(4, 4)
    def forward(self, x, *, shift):
        return (self.linear(self.norm(x)) + shift).sigmoid().log()
torch.manual_seed(0)
model = Model()
optimizer = torch.optim.Adam(model.parameters())
for step in range(1, 7):
    optimizer.zero_grad()
    y = model(torch.randn(8, 4), shift=-200 if step == int(sys.argv[1]) else 0)
    nn.MSELoss()(y, torch.zeros(8, 4)).backward()
    optimizer.step()
print([x.tolist() for x in model.state_dict().values()], torch.rand(1).item())
"""
LINE = 8


@pytest.fixture
def diagnose(run):
    return functools.partial(run, command="diagnose")


@pytest.fixture
def scan(run):
    return functools.partial(run, command="scan")


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_script_computes_what_it_would_have_and_run_points_to_the_others(run, scan, diagnose):
    call = nn.Module.__call__
    _, want, err = run(TRAINING, arguments=["0"])
    assert "`fixed-inductor scan` or `fixed-inductor diagnose`" in err

    status, out, err = scan(TRAINING, arguments=["0"])
    assert (status, out) == (0, want) and nn.Module.__call__ is call
    assert [line.split()[-1] for line in err.splitlines() if "scanning" in line] == ["Model", "MSELoss", "Adam.step"]
    assert "1 finding in 3 calls" in err and "1 with no effect on these results" in err.splitlines()[-1]

    status, out, err = diagnose(TRAINING, "--check", arguments=["0"])
    assert (status, out) == (0, want) and "clean, no events in" in err
    progress = [line.removeprefix("fixed-inductor: ") for line in err.splitlines() if " step " in line]
    assert progress == ["shadowing step 1", "shadowing step 2", "shadowing step 3", "watching step 4"]


def test_scan_gives_evidence_as_json(scan):
    status, out, _ = scan(TRAINING, "--check", "--format", "json", arguments=["1"])
    (finding,) = strict_json(out)["findings"]
    assert (status, finding["rule"], finding["lineno"]) == (1, "log-of-exp", LINE)
    assert (finding["evidence"]["manifest"], finding["evidence"]["error_before"]) == (True, "inf")


def test_scan_finds_the_defect_of_an_optimizer(scan):
    source = """\
import torch
weight = torch.nn.Parameter(torch.ones(4).half())
weight.grad = torch.zeros(4).half()
torch.optim.AdamW([weight]).step()
"""
    findings = strict_json(scan(source, "--format", "json")[1])["findings"]
    assert (findings[0]["rule"], findings[0]["evidence"]["manifest"]) == ("vanishing-epsilon", True)
    assert "[vanishing-epsilon]" not in scan(source, "--ignore", "vanishing-epsilon")[2]


def test_a_scan_that_raises_is_a_gap_and_the_script_goes_on(scan):
    source = "import torch\ntry:\n    torch.nn.Linear(2, 2)(torch.ones(3))\nexcept RuntimeError:\n    print('caught')\n"
    status, out, err = scan(source, "--check")
    assert (status, out) == (1, "caught\n") and "the scan of Linear raised" in err


@pytest.mark.parametrize(("steps", "origin"), [("1-3", "log"), ("none", "log"), ("2,5", "sigmoid"), ("all", "sigmoid")])
def test_a_late_infinity_is_found_by_watching_and_explained_by_shadowing(diagnose, steps, origin):
    status, out, err = diagnose(TRAINING, "--steps", steps, "--format", "json", "--check", arguments=["5"])
    (event,) = strict_json(out)["events"]
    assert (status, event["kind"], event["op"], event["lineno"], event["error"]) == (1, "infinity", "log", LINE, "inf")
    assert (event["module"], event["origin"]["op"]) == ("Model", origin) and "step 5: " in err
    assert event["rule"] == (None if steps == "none" else "log-of-exp")


def test_watching_excuses_a_mask_and_a_loss_scaler(diagnose):
    source = """\
import torch
weight, scaler = torch.nn.Parameter(torch.randn(8, 8)), torch.amp.GradScaler("cpu", 2.0**24)
optimizer = torch.optim.SGD([weight], 0.1)
for _ in range(12):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        scores = torch.randn(8, 8) @ weight + torch.full((8, 8), -torch.inf).half().triu(1)
    scaler.scale(scores.softmax(-1)[:, 0].float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
assert 2**12 < scaler.get_scale() < 2**24
"""
    assert diagnose(source, "--steps", "none", "--check")[0] == 0


@pytest.mark.parametrize(("ending", "status"), [("raise KeyboardInterrupt", 130), ("1 / 0", 1), ("sys.exit(7)", 7)])
def test_diagnose_reports_however_the_script_ends(diagnose, ending, status):
    got, _, err = diagnose(f"{PRELUDE}y = loss(x)\n{ending}\n")
    assert got == status and "1 event in" in err and "train.py:3: [infinity]" in err and "repairs it" in err


def test_events_are_annotated_and_can_be_accepted(diagnose):
    source = f"{PRELUDE}loss(x)\n"
    assert "::warning file=train.py,line=3,title=fixed-inductor infinity::" in diagnose(source, "--format", "github")[1]
    assert diagnose(source, "--baseline", "known.json", "--update-baseline")[0] == 0
    status, _, err = diagnose(source, "--baseline", "known.json")
    assert status == 0 and "no new events" in err


def test_compiled_code_does_not_read_as_clean(diagnose):
    out = diagnose(f"{PRELUDE}torch.compile(torch.sin)(x + 1)\n", "--format", "json")[1]
    assert strict_json(out)["verdict"] == "incomplete"


@pytest.mark.parametrize("command", ["scan", "diagnose"])
def test_a_script_that_does_nothing_fails_the_check(run, command):
    status, _, err = run("pass", "--check", command=command)
    assert status == 1 and "nothing was checked" in err


@pytest.mark.parametrize("steps", ["0", "3-1", "1,", "first", "1-"])
def test_wrong_steps_are_an_error(diagnose, steps):
    status, out, err = diagnose("print('ran')", "--steps", steps)
    assert (status, out) == (2, "") and "is no step or range of steps" in err
