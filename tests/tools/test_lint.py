"""`fixed-inductor lint`."""

import json
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import cases

from fixed_inductor.cli import main

HEAD = "import triton\nimport triton.language as tl\n\n\n"
SOFTPLUS = """\
@triton.jit
def softplus(x_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, N)).to(tl.float32)  # é
    tl.store(x_ptr + tl.arange(0, N), tl.log(1 + tl.exp(x)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lint(capsys):
    def run(*arguments):
        status = main(["lint", "--format", "json", *arguments])
        return status, json.loads(capsys.readouterr().out)

    return run


def write(text, name="kernels.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def kernel(*lines):
    head = "@triton.jit\ndef kernel(x, y, out, stride, n, N: tl.constexpr):\n    at = tl.arange(0, N)\n"
    return HEAD + head + textwrap.indent("\n".join(lines), "    ") + "\n"


def places(summary):
    return [(Path(x["filename"]).name, x["lineno"], x["rule"]) for x in summary["findings"]]


FINDINGS = {
    "fp16-overflow": ("If its pointers are float16", "v = tl.load(x + at)", "tl.store(out, tl.sum(v * v) / n)"),
    "narrow-accumulator": ("If its pointers are 16 bits wide", "tl.store(out, tl.sum(tl.load(x + at)))"),
    "offset-overflow": ("If this product passes", "tl.store(out + (tl.program_id(0) * stride).to(tl.int64), 0)"),
    "stray-lanes": (
        "If the block does not divide",
        "tl.store(out, tl.sum(tl.load(x + at, mask=at < n, other=0).to(tl.float32) + 1))",
    ),
    "zero-amax-scale": (
        "If a block holds only zeros",
        "v = tl.load(x + at)",
        "tl.store(out + at, v / tl.max(v.abs()))",
    ),
}


@pytest.mark.parametrize("rule", FINDINGS)
def test_a_finding_says_what_it_assumes_and_its_patch_mends_it(rule, lint):
    assumption, *lines = FINDINGS[rule]
    status, summary = lint(write(kernel(*lines)))
    assert (status, places(summary)) == (1, [("kernels.py", 7 + len(lines), rule)])
    assert summary["findings"][0]["problem"].startswith(assumption)
    subprocess.run(["git", "apply"], input=summary["patch"].encode(), check=True)
    assert lint("kernels.py")[0] == 0


QUIET = {
    "an offset that may fit": kernel("tl.store(out + tl.program_id(0) * stride, 0)"),
    "a position in one dimension": kernel("tl.store(out + (tl.program_id(0) * N + at).to(tl.int64), 0)"),
    "a block that may fit": kernel("tl.store(out + at, tl.load(x + at))"),
    "atomics": kernel("tl.atomic_add(out + at, tl.load(x + at))"),
    "only the narrow load is converted": kernel(
        "tl.store(out, tl.sum(tl.load(x + at).to(tl.float32)) + tl.sum(tl.load(y + at)))"
    ),
    "counts": kernel("total = 0", "for i in range(n):", "    total += tl.sum(tl.load(x + at))", "tl.store(out, total)"),
    "a float32 buffer": kernel("tl.store(out, tl.sum(tl.load(x + at)))")
    + "\n\ndef launch(a):\n    parts = a.new_empty(64, dtype=torch.float32)\n    kernel[(1,)](parts, a, a, 1, 1, 64)\n",
    "a float32 buffer that a loop passes": kernel("tl.store(out, tl.sum(tl.load(x + at)))")
    + "\n\nparts, sums = torch.empty(64, dtype=torch.float32), None\n"
    + "for source, target in [(parts, sums)]:\n    kernel[(1,)](source, None, target, 1, 1, 64)\n",
    "whole blocks": kernel(
        "for start in range(0, n // N * N, N):",
        "    tl.store(out, tl.sum(tl.load(x + start + at, mask=start + at < n, other=0).to(tl.float32) + 1))",
    ),
    "one row of a block": kernel("v = tl.load(x + at)", "tl.store(out + at, v - tl.sum(tl.where(at == n, v, 0)))"),
    "a guarded helper": HEAD + "@triton.jit\ndef f(x):\n    return tl.where(x < 20, tl.log(1 + tl.exp(x)), x)\n",
}


@cases(QUIET)
def test_it_keeps_quiet(program, lint):
    status, summary = lint(write(program))
    assert (status, summary["verdict"], summary["functions"]) == (0, "clean", 1), summary


SAVED = {
    "plain": HEAD + SOFTPLUS,
    "CRLF": (HEAD + SOFTPLUS).replace("\n", "\r\n"),
    "a byte order mark": "\ufeff" + HEAD + SOFTPLUS,
    "no last newline": HEAD + SOFTPLUS.rstrip(),
    "tabs": HEAD + SOFTPLUS.replace("    ", "\t"),
    "indented": HEAD[:-1] + "if True:\n" + textwrap.indent(SOFTPLUS, "    "),
}


@cases(SAVED)
def test_a_patch_changes_one_expression_and_no_other_byte(program, capsys):
    name = write(program, "my kernels/softplus.py")
    assert main(["lint", "--diff", "."]) == 1
    out, err = capsys.readouterr()
    assert "softplus.py:8: [masked-infinity]" in err
    subprocess.run(["git", "apply"], input=out.encode(), check=True)
    mended = program.replace("tl.log(1 + tl.exp(x))", "tl.where(x > 80, x, tl.log(1 + tl.exp(x)))")
    assert Path(name).read_bytes() == mended.encode()


def test_helpers_are_followed_through_imports_and_nothing_is_run(lint):
    write("raise SystemExit\nfrom .maths import exp as grow\n", "package/__init__.py")
    write("from triton import language as L\nexp = L.exp\n", "package/maths.py")
    write(HEAD + "from package import grow\n" + SOFTPLUS.replace("tl.exp", "grow"), "package/kernels.py")
    assert places(lint("package")[1]) == [("kernels.py", 9, "masked-infinity")]


def test_a_file_that_cannot_be_read_is_listed_with_the_cause(lint):
    write(HEAD + SOFTPLUS + "def (", "broken.py")
    Path("wide.py").write_text(HEAD + SOFTPLUS, encoding="utf-16")
    write(HEAD + SOFTPLUS)
    _, summary = lint(".")
    assert places(summary) == [("kernels.py", 8, "masked-infinity")]
    causes = {Path(gap["filename"]).name: gap["reason"] for gap in summary["not_analysed"]}
    assert causes.keys() == {"broken.py", "wide.py"}
    assert "syntax" in causes["broken.py"] and "utf-8" in causes["wide.py"]


def test_silenced_rules(lint):
    assert lint("--ignore", "masked-infinity", write(HEAD + SOFTPLUS))[0] == 0
    assert lint(write(HEAD + SOFTPLUS.rstrip() + "  # fixed-inductor: ignore[masked-infinity]\n"))[0] == 0


def test_nothing_checked_is_no_pass(lint, capsys):
    status, summary = lint(write("x = 1\n"))
    assert (status, summary["verdict"]) == (1, "nothing checked")
    assert main(["lint", "no_such_thing"]) == 2
    assert "no_such_thing is no file, folder or installed package" in capsys.readouterr().err


def test_modules_of_installed_packages(lint):
    _, summary = lint("liger_kernel.ops.sparsemax", "torchao.kernel.blockwise_quantization")
    assert places(summary) == [
        ("sparsemax.py", 102, "premature-downcast"),
        ("blockwise_quantization.py", 163, "zero-amax-scale"),
        ("blockwise_quantization.py", 192, "zero-amax-scale"),
    ]
