import json
import os
from pathlib import Path

import pytest
from scripts import CLEAN, DEFECTIVE

from fixed_inductor import Finding
from fixed_inductor.cli.baseline import Baseline

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")

CHECK = "--baseline", "known.json"
UPDATE = *CHECK, "--update-baseline"
ENTRY = {"count": 1, "file": "train.py", "rule": "log-of-exp", "source": "return x.sigmoid().log()"}


def stored(*entries):
    return json.dumps({"findings": entries, "version": 1}, indent=2) + "\n"


def findings_in(path, source, rule="log-of-exp"):
    """One on each line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return [Finding(rule, True, str(path), line + 1, "") for line in range(len(source.splitlines()))]


def test_only_a_new_finding_fails(run):
    assert run(DEFECTIVE, *UPDATE)[0] == 0
    assert Path("known.json").read_text() == stored(ENTRY)
    moved = "\n\n" + DEFECTIVE.replace(".log()", ".log()  # As in the paper.")
    status, _, err = run(moved, *CHECK)
    assert status == 0 and "no new findings in 1 graph; 1 in the baseline" in err
    status, out, _ = run(moved + "torch.compile(lambda x: x.softmax(0).log())(x)", *CHECK, "--format", "json")
    summary = json.loads(out)
    assert (status, summary["findings"][0]["lineno"], summary["accepted"][0]["lineno"]) == (1, 8, 5)


def test_a_mended_finding_is_noted_and_dropped_by_an_update(run):
    Path("known.json").write_text(stored(ENTRY))
    status, _, err = run(CLEAN, *CHECK)
    assert status == 0 and "lists 1 finding that this run did not have" in err
    run(CLEAN, *UPDATE)
    assert Path("known.json").read_text() == stored()


@pytest.mark.parametrize("source", ["", CLEAN + "sys.exit(1)"])
def test_a_run_that_failed_or_checked_nothing_changes_nothing(run, source):
    Path("known.json").write_text(stored(ENTRY))
    status, _, err = run(source, *UPDATE)
    assert status == 1 and "was not updated" in err and Path("known.json").read_text() == stored(ENTRY)


@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("a/jobs/train.py", "b/jobs/train.py"),
        ("a/.venv/lib/python3.11/site-packages/lib/ops.py", "opt/python3.12/dist-packages/lib/ops.py"),
        ("env/site-packages/lib/ops.py", "editable/src/lib/ops.py"),
    ],
)
def test_an_entry_holds_in_another_checkout_or_environment(tmp_path, here, there):
    for name in "a/pyproject.toml", "b/pyproject.toml", "editable/src/lib/__init__.py":
        findings_in(tmp_path / name, "")
    Baseline(tmp_path / "a/known.json", is_updated=True).update(findings_in(tmp_path / here, "f()"), only_adds=False)
    baseline = Baseline((tmp_path / "a/known.json").rename(tmp_path / "b/known.json"), is_updated=False)
    same, other_file = findings_in(tmp_path / there, "  f()"), findings_in(tmp_path / "b/train.py", "f()")
    other_rule = findings_in(tmp_path / there, "  f()", rule="fp16-overflow")
    assert baseline.split(same + other_file + other_rule) == (other_file + other_rule, same)


def test_a_copy_of_a_known_line_is_new(tmp_path):
    baseline = Baseline(tmp_path / "known.json", is_updated=True)
    first, second = findings_in(tmp_path / "train.py", "f()\nf()")
    baseline.update([first], only_adds=False)
    assert baseline.split([first, second]) == ([second], [first])


def test_ranks_add_to_one_sorted_file(tmp_path):
    ranks = [Baseline(tmp_path / "known.json", is_updated=True) for _ in range(2)]
    z, a, both = findings_in(tmp_path / "train.py", "z()\na()\nboth()")
    ranks[0].update([z, both], only_adds=True)
    ranks[1].update([both, a], only_adds=True)
    assert (tmp_path / "known.json").read_text() == stored(*(ENTRY | {"source": x} for x in ("a()", "both()", "z()")))


def test_a_failed_write_keeps_the_old_file(run, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Path("known.json").write_text(stored(ENTRY))
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = run(CLEAN, *UPDATE)
    assert status == 2 and "No space left" in err
    assert Path("known.json").read_text() == stored(ENTRY) and not list(Path().glob(".known*"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "known.json").write_text(stored(ENTRY), encoding=encoding, newline="\r\n")
    known = findings_in(tmp_path / "train.py", ENTRY["source"])
    assert Baseline(path, is_updated=False).split(known) == ([], known)


def test_spaces_in_an_edited_entry_do_not_count(tmp_path):
    (path := tmp_path / "known.json").write_text(stored(ENTRY | {"source": " y =\N{NO-BREAK SPACE}f(x)\t"}))
    known = findings_in(tmp_path / "train.py", "y  = f(x)")
    assert Baseline(path, is_updated=False).split(known) == ([], known)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("<<<<<<< HEAD\n" + stored(), "line 1 column 1"),
        ('{"verdict": "clean", "findings": []}', "has no version"),
        ('{"version": 2}', "has version 2, and this release reads version 1"),
        ('{"version": 1}', "no list of findings"),
        (stored(ENTRY, {"file": "a.py"}), "finding 2 needs 'rule'"),
        (stored(ENTRY | {"count": 0}), "at least 1"),
    ],
)
@pytest.mark.parametrize("flags", [CHECK, UPDATE])
def test_a_damaged_file_stops_the_run_and_is_kept(run, text, message, flags):
    Path("known.json").write_text(text)
    status, out, err = run("print('ran')", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err and "known.json" in err
    assert Path("known.json").read_text() == text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (CHECK, "there is no baseline"),
        (["--update-baseline"], "needs --baseline"),
        (["--update-baseline", "--baseline", "absent/known.json"], "folder is missing"),
        ([*UPDATE, "--output", "known.json"], "would overwrite the baseline"),
    ],
)
def test_a_wrong_flag(run, flags, message):
    status, out, err = run("print('ran')", *flags)
    assert (status, out) == (2, "") and message in err
