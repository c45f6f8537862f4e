import json
import sys
from pathlib import Path

import pytest

from fixed_inductor import Finding, Gap
from fixed_inductor.cli.github import annotations
from fixed_inductor.cli.summary import Outcome, Summary

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")

LIBRARY = """\
import torch
def loss(x):
    return x.sigmoid().log()
def train():
    torch.compile(loss)(torch.ones(1))
"""
IMPORTS = "import sys, torch\nsys.path.append('.venv/site-packages')\nfrom some_library import *\n"


def printed(lines, rank=None, gaps=(), filename="/repo/a.py"):
    findings = [Finding("log-of-exp", True, filename, line, "Problem.\nOutcome.\nAdvice.") for line in lines]
    return annotations(Summary(Outcome(findings, gaps, 1), findings, [], [], rank, Path("/repo")), False).splitlines()


def starting(prefix, lines):
    return [line for line in lines if line.startswith(prefix)]


@pytest.mark.parametrize(
    ("call", "lineno"), [("train()", 4), ("def step(x):\n    return loss(x)\ntorch.compile(step)(torch.ones(1))", 5)]
)
def test_a_finding_in_a_library_is_shown_on_the_users_line(run, monkeypatch, call, lineno):
    monkeypatch.delitem(sys.modules, "some_library", raising=False)
    monkeypatch.setattr(sys, "path_importer_cache", {})
    Path(".venv/site-packages").mkdir(parents=True)
    Path(".venv/site-packages/some_library.py").write_text(LIBRARY)
    [annotation] = starting("::", run(IMPORTS + call, "--format", "github")[1].splitlines())
    assert annotation.startswith(f"::warning file=train.py,line={lineno},")
    assert annotation.endswith("%0AIn some_library.py:3: return x.sigmoid().log()")
    [finding] = json.loads(run(IMPORTS + call, "--format", "json")[1])["findings"]
    assert finding["caller"] == {"filename": str(Path("train.py").absolute()), "lineno": lineno}
    assert f"train.py:{lineno}." in run(IMPORTS + call)[2]


def test_a_library_that_no_line_of_the_user_calls_has_no_file():
    [annotation] = starting("::", printed([3], filename="/repo/.venv/site-packages/lib.py"))
    assert annotation.startswith("::warning title=") and "In lib.py:3" in annotation


def test_each_level_has_ten_and_the_rest_are_in_the_log():
    lines = printed(range(1, 14), gaps=[Gap("graph break", "/repo/a.py", 1, "why")])
    assert (len(starting("::warning", lines)), len(starting("::notice", lines))) == (10, 1)
    assert starting("3 annotations left out", lines)
    assert starting("  - ", lines) == [f"  - /repo/a.py:{line}: log-of-exp: Problem." for line in (11, 12, 13)]


def test_the_ranks_of_a_launch_share_their_annotations_and_the_limit(tmp_path, monkeypatch):
    def rank(launch, number, lines):
        (folder := tmp_path / launch / "attempt_0" / number).mkdir(parents=True)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))
        output = printed(lines, rank=number)
        return len(starting("::", output)), len(starting("  - ", output))

    assert rank("first", "1", range(1, 9)) == (8, 0)
    assert rank("first", "0", range(1, 12)) == (2, 1)
    assert rank("second", "0", range(1, 9)) == (8, 0)
