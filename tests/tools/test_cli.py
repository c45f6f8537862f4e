import importlib.metadata
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scripts import CLEAN, DEFECTIVE, PRELUDE

from fixed_inductor.cli.commands import main
from fixed_inductor.patterns import builtin_rules

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


@pytest.mark.parametrize(
    "compiled",
    [
        "f = torch.compile(loss)",
        "f = torch.compile(loss, backend='inductor', fullgraph=True, dynamic=True)",
        "@torch.compile\ndef f(x): return loss(x)",
        "@torch.compile(mode='max-autotune-no-cudagraphs')\ndef f(x): return loss(x)",
        "from torch import compile\nf = compile(loss)",
        "f = torch.compiler.compile(loss)",
        "f = torch._dynamo.optimize('inductor')(loss)",
        "class M(torch.nn.Module):\n    def forward(self, x): return loss(x)\nf = M()\nf.compile()",
    ],
)
def test_every_way_to_ask_for_inductor(run, compiled):
    status, out, err = run(f"{PRELUDE}{compiled}\nprint(f(x).item())")
    assert (status, out) == (0, "-120.0\n")
    assert "1 finding in 1 graph, 1 repaired" in err and "train.py:3: [log-of-exp]" in err


def test_the_scripts_mode_reaches_inductor_and_the_redirection_ends(run, monkeypatch):
    seen = []

    def compile_fx(gm, inputs, config_patches, **kwargs):
        seen.append(config_patches)
        return gm.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    run(PRELUDE + "torch.compile(loss, mode='max-autotune-no-cudagraphs')(x)")
    torch.compile(lambda x: x + 1)(torch.ones(1))
    assert seen[0]["max_autotune"] and not seen[1]


@pytest.mark.parametrize("source", ["", PRELUDE + "assert torch.compile(loss, backend='eager')(x).isinf()"])
@pytest.mark.parametrize("format", ["text", "json", "github"])
def test_compiling_nothing_with_inductor_is_never_clean(run, source, format):
    status, out, err = run(source, "--check", "--format", format)
    assert status == 1
    assert "nothing" in out + err and "clean" not in out + err and "Traceback" not in err


def test_check(run):
    assert run(DEFECTIVE, "--check")[0] == 1
    status, _, err = run(CLEAN, "--check")
    assert (status, err) == (0, "\nfixed-inductor: clean, no findings in 1 graph.\n")


@pytest.mark.parametrize("backend", ["'fixed_inductor'", "FixedInductor('report')"])
def test_the_check_counts_a_backend_that_the_script_names(run, backend):
    source = f"from fixed_inductor import FixedInductor\n{CLEAN}torch.compile(loss, backend={backend})(x)"
    status, _, err = run(source, "--check")
    assert status == 1 and "1 finding in 2 graphs" in err
    assert run(source, "--check", "--ignore", "log-of-exp")[0] == 0


def test_a_scan_inside_the_script_is_not_part_of_the_check(run):
    assert run(f"{CLEAN}import fixed_inductor\nassert fixed_inductor.scan(loss, x)", "--check")[0] == 0


def test_gaps_are_listed_and_are_not_clean(run):
    source = PRELUDE + "torch.compile(lambda x: torch.compiler.disable(loss)(x + 1))(x)"
    assert (run(source, "--strict")[0], run(CLEAN, "--strict")[0]) == (1, 0)
    status, _, err = run(source, "--check")
    assert status == 0
    assert "train.py:5: not analysed (graph break)" in err and "clean" not in err.splitlines()[1]


@pytest.mark.parametrize(
    ("ending", "expected", "printed"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(7)", 7, "status 7"),
        ("sys.exit('no data')", 1, "no data\n"),
        ("import not_installed", 1, "ModuleNotFoundError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_the_exit_status_is_kept(run, ending, expected, printed):
    status, _, err = run(CLEAN + ending, "--check")
    assert status == expected
    assert printed in err and "1 graph" in err and "runpy" not in err


def test_settings(run):
    assert run(DEFECTIVE, "--action", "report")[:2] == (0, "-inf\n")
    assert run(DEFECTIVE, "--check", "--ignore", "fp16-overflow,log-of-exp")[:2] == (0, "-inf\n")
    status, out, err = run(DEFECTIVE, "--action=error")
    assert (status, out) == (1, "") and "1 finding in 1 graph, 0 repaired" in err
    sines = PRELUDE + "torch.compile(lambda f: (torch.arange(999).to(f.dtype) * f).sin())(x.bfloat16())"
    assert "0 repaired" in run(sines)[2]
    assert "1 repaired" in run(sines, "--opt-in", "narrow-positions")[2]


def test_the_script_gets_its_arguments_and_its_neighbours(run):
    Path("jobs").mkdir()
    Path("jobs/neighbour_of_train.py").write_text("")
    source = "import sys, neighbour_of_train\nprint(__name__, sys.argv[1:])"
    arguments = ["--check", "-m", "--", "-h", "--o"]
    assert run(source, name="jobs/train.py", arguments=arguments)[:2] == (0, f"__main__ {arguments}\n")


def test_the_scripts_classes_can_be_pickled_after_it_has_ended(run):
    run("class Config: pass")
    config = sys.modules["__main__"].Config()
    assert type(pickle.loads(pickle.dumps(config))) is type(config)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fixed-inductor {importlib.metadata.version('fixed-inductor')}\n"


def test_a_module(run, capfd):
    Path("some_trainer.py").write_text(DEFECTIVE + "print(sys.argv[1:])")
    assert main(["run", "-m", "some_trainer", "--lr", "1"]) == 0
    assert capfd.readouterr().out == "-120.0\n['--lr', '1']\n"


def test_json_is_alone_on_stdout(run):
    _, out, err = run(DEFECTIVE + "import os\nos.write(1, b'from C')", "--format", "json")
    summary = json.loads(out)
    [finding] = summary["findings"]
    assert (summary["verdict"], summary["graphs"], summary["not_analysed"]) == ("findings", 1, [])
    assert (finding["rule"], finding["fixed"], finding["source"]) == ("log-of-exp", True, "return x.sigmoid().log()")
    assert "-120.0" in err and "from C" in err
    assert finding["diff"].splitlines()[0] in run(DEFECTIVE, "--diff")[2]


def test_output_to_a_file(run, tmp_path):
    _, out, _ = run(DEFECTIVE + "import os\nos.chdir('..')", "--format", "json", "--output", "found.json")
    assert out == "-120.0\n"
    assert json.loads((tmp_path / "found.json").read_text())["verdict"] == "findings"


def test_paths_are_escaped(run):
    name = "a,b:50%\x1b.py"
    assert "a,b:50%\\x1b.py:3: [log-of-exp]" in run(DEFECTIVE, name=name)[2]
    assert json.loads(run(DEFECTIVE, "--format", "json", name=name)[1])["findings"][0]["filename"].endswith(name)
    annotation = run(DEFECTIVE, "--format", "github", name=name)[1].splitlines()[-2]
    assert annotation.startswith("::warning file=a%2Cb%3A50%25\\x1b.py,line=3,title=fixed-inductor log-of-exp::")
    assert "%0ARepaired" in annotation


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "required"),
        (["run"], "needs a script"),
        (["run", "absent\n.py"], "no such script: absent\\n.py"),
        (["run", "-m", "absent_module"], "No module named absent_module"),
        (["run", "--chek", "train.py"], "--chek"),
        (["run", "--format", "xml", "train.py"], "invalid choice"),
        (["run", "--ignore", "nope", "train.py"], "unknown rule 'nope'"),
        (["run", "--output", "absent/found.json", "train.py"], "cannot write"),
        (["run", "--output", "train.py", "data"], "would overwrite"),
        (["rule", "nope"], "the rules are assumed-strides, "),
    ],
)
def test_a_mistake_gets_one_line(run, capfd, command, message):
    assert main(command) == 2
    out, err = capfd.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


def test_rules_and_rule(capsys):
    assert main(["rules"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [rule.name for rule in builtin_rules()]
    for rule in builtin_rules():
        assert main(["rule", rule.name]) == 0
        assert rule.documentation in capsys.readouterr().out


def test_the_page_of_rules_is_current(capsys):
    main(["rules", "--markdown"])
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text() == capsys.readouterr().out, "run: fixed-inductor rules --markdown > docs/rules.md"


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(DEFECTIVE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    local = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = ["-m", "fixed_inductor", "run", "--format", "json", "--output", "found.json", "train.py"]
    done = subprocess.run([*torchrun, *local, *command], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("-120.0")) == (0, 2), done.stderr
    assert done.stderr.count("DefectWarning: [log-of-exp]") == 2
    for rank in range(2):
        summary = json.loads((tmp_path / f"found.rank{rank}.json").read_text())
        assert (summary["rank"], summary["verdict"]) == (rank, "findings")
