import json
from pathlib import Path

import pytest
import torch
from scripts import DEFECTIVE

from fixed_inductor import scan

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


def configure(text, **how):
    Path("pyproject.toml").write_text(f"[tool.fixed-inductor]\n{text}\n", **how)


def test_the_file_sets_the_flags_and_flags_win(run):
    configure('action = "report"\ncheck = true\nignore = ["fp16-overflow"]')
    assert run(DEFECTIVE)[:2] == (1, "-inf\n")
    assert run(DEFECTIVE, "--action", "fix", "--no-check")[:2] == (0, "-120.0\n")
    configure('ignore = ["log-of-exp"]')
    assert run(DEFECTIVE, "--ignore", "")[1] == "-120.0\n"


def test_the_nearest_file_counts_and_its_paths_start_at_its_folder(run, tmp_path, monkeypatch):
    configure('format = "json"\noutput = "found.json"', encoding="utf-8-sig", newline="\r\n")
    Path("jobs").mkdir()
    monkeypatch.chdir("jobs")
    run("")
    assert json.loads((tmp_path / "found.json").read_text())["verdict"] == "nothing compiled"
    Path("pyproject.toml").write_text("[tool.other]\nkey = 1\n")
    assert "nothing was checked" in run("")[2]


@pytest.mark.parametrize(
    ("text", "flags", "status"),
    [
        ("", [], 0),
        ("strict = true", [], 1),
        ("strict = true", ["--no-strict"], 0),
        ("strict = true", ["--no-check"], 0),
        ("check = false", ["--strict"], 1),
    ],
)
def test_strict_implies_the_check(run, text, flags, status):
    configure(text)
    assert run("", *flags)[0] == status


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[tool.fixed-inductor]\nopt_in = []", "unknown key 'opt_in' in [tool.fixed-inductor]; the keys are action,"),
        (b"[tool.fixed-inductor]\ncheck = 'yes'", "must be true or false, not 'yes'"),
        (b"[tool.fixed-inductor]\nignore = 'log-of-exp'", "must be a list"),
        (b"[tool.fixed-inductor]\nignore = ['nope']", "unknown rule 'nope'"),
        (b"[tool.fixed-inductor]\naction = ['fix']", "one of fix, report, error"),
        (b"[tool.fixed-inductor]\nbaseline = ''", "the name of a file"),
        (b"[tool.fixed_inductor]\ncheck = true", "must be spelled"),
        (b"[tool]\nfixed-inductor = true", "must be a table"),
        (b"[tool.fixed-inductor]\ncheck = True", "line 2"),
        (b"# caf\xe9", "utf-8"),
    ],
)
def test_a_bad_file_gets_one_line(run, content, message):
    Path("pyproject.toml").write_bytes(content)
    status, out, err = run("print('ran')")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err and "pyproject.toml" in err


def test_the_python_api_reads_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configure('ignore = ["log-of-exp"]')
    assert scan(lambda x: x.sigmoid().log(), torch.ones(1))
