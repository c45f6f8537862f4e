import runpy
import warnings

import pytest
import torch
from harness import cases

from fixed_inductor import FixedInductor
from fixed_inductor.patterns.comments import ignored_in

COMMENT = "# fixed-inductor: ignore[a]"

SOURCES = {
    "after the closing bracket": (f"x = 1\ny = f(\n    x\n)  {COMMENT}\nz = 2\n", [2, 3, 4]),
    "on a line of its own inside": (f"y = f(\n    {COMMENT}\n    x,\n)\n", [1, 2, 3, 4]),
    "after a backslash": (f"y = 1 + \\\n    2  {COMMENT}", [1, 2]),
    "on the head of a block": (f"if (\n    x\n):  {COMMENT}\n    y = 1\n", [1, 2, 3]),
    "on the first line of a body": (f"if x:\n\n    y = 1  {COMMENT}\nz = 2\n", [3]),
    "between statements": (f"x = 1\n{COMMENT}\ny = 2\n", []),
    "in a string": (f"x = '{COMMENT}'\n", []),
    "before a broken end": (f"x = 1  {COMMENT}\ny = (\n", [1]),
}


@cases(SOURCES, "source, lines")
def test_the_lines_that_a_comment_holds_for(tmp_path, source, lines):
    (path := tmp_path / "source.py").write_text(source)
    assert list(ignored_in(str(path))) == lines


def scanned(tmp_path, body, **settings):
    (path := tmp_path / "source.py").write_text(f"import torch\ndef f(x):\n    return {body}\n")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        findings = FixedInductor(**settings).scan(runpy.run_path(str(path))["f"], torch.ones(1))
    return len(findings), [(x.lineno, str(x.message)) for x in caught if x.filename == str(path)]


def test_a_formatted_statement_is_silenced(tmp_path):
    body = "torch.log(\n        x.sigmoid()\n    )  # fixed-inductor: ignore[fp16-overflow, log-of-exp]"
    assert scanned(tmp_path, body, ignore=["fp16-overflow"]) == (0, [])


@pytest.mark.parametrize(
    ("code", "comment", "findings", "message"),
    [
        ("x.sigmoid().log()", "ignore[log_of_exp]", 1, "Did you mean 'log-of-exp'?"),
        ("x.sigmoid().log()", "ignore", 1, "names no rule"),
        ("x + 1", "ignore[nope]", 0, "'nope', which is no rule"),
    ],
)
def test_a_comment_that_names_no_rule_says_so_once(tmp_path, code, comment, findings, message):
    count, [(lineno, text)] = scanned(tmp_path, f"(\n        {code}\n    )  # fixed-inductor: {comment}")
    assert (count, lineno) == (findings, 5) and message in text
