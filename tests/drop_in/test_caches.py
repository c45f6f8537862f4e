import importlib.util
import json
import subprocess
import sys
import uuid
import weakref
from pathlib import Path

import programs
import pytest
import torch
from programs import CENTRED, LOG_SIGMOID, MARGINS, ROW, gradient
from torch._dynamo.package import CompilePackage, DynamoCache
from torch._dynamo.utils import counters

from fixed_inductor import FixedInductor
from fixed_inductor.passes import cache
from fixed_inductor.passes.adapters import precompile
from fixed_inductor.patterns import Defect, Op, Rule, Var, ops

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
SOURCE = Path(programs.__file__).read_text()


@pytest.fixture(autouse=True)
def private_keys(tmp_path, monkeypatch):
    """Cold graph caches for each test, which still share the compiled C++."""
    monkeypatch.setattr(cache, "cache_dir", lambda: tmp_path)
    caches_functions = torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True)
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex), caches_functions:
        yield


def load(path, source=SOURCE):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules[path.stem] = module
    return module


def run(module, stage, backend):
    """Whether the result is right, and whether AOTAutograd's cache gave the code."""
    torch.compiler.reset()
    counters.clear()
    if stage == "joint":
        is_right = torch.equal(gradient(torch.compile(module.half_squares, backend=backend), ROW), CENTRED)
    else:
        is_right = torch.equal(torch.compile(module.log_sigmoid, backend=backend)(MARGINS), LOG_SIGMOID)
    return is_right, counters["aot_autograd"]["autograd_cache_hit"] == 1


stages = pytest.mark.parametrize("stage", ["forward", "joint"])


@stages
def test_a_warm_cache_gives_the_same_repairs_and_findings(stage):
    cold, warm = FixedInductor(), FixedInductor()
    assert run(programs, stage, cold) == (True, False)
    assert run(programs, stage, warm) == (True, True)
    assert warm.findings == cold.findings != []
    for _ in range(2):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="DefectError"):
            run(programs, stage, FixedInductor("error"))


@stages
def test_nothing_crosses_to_or_from_stock(stage):
    results = [run(programs, stage, backend) for backend in ("inductor", FixedInductor(), "inductor", FixedInductor())]
    assert results == [(False, False), (True, False), (False, True), (True, True)]


@stages
def test_an_equal_graph_elsewhere_gets_its_own_lines(stage, tmp_path):
    first, second = FixedInductor(), FixedInductor()
    run(programs, stage, first)
    assert run(load(tmp_path / "moved.py", "\n\n" + SOURCE), stage, second)[0]
    assert [(f.filename, f.lineno) for f in second.findings] == [
        (str(tmp_path / "moved.py"), first.findings[0].lineno + 2)
    ]


@stages
def test_settings_comments_and_our_own_source_miss_the_cache(stage, tmp_path, monkeypatch):
    module = load(tmp_path / "edited.py")
    assert run(module, stage, FixedInductor()) == (True, False)
    assert run(module, stage, FixedInductor("report")) == (False, False)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "source_digest", lambda: "another release")
        assert run(module, stage, FixedInductor()) == (True, False)
    comment = "  # fixed-inductor: ignore[log-of-exp, premature-downcast]\n"
    module = load(
        tmp_path / "edited.py",
        SOURCE.replace(".log()\n", ".log()" + comment).replace(".dtype))\n", ".dtype))" + comment),
    )
    assert run(module, stage, backend := FixedInductor()) == (False, False) and not backend.findings


@pytest.mark.parametrize(
    "damage", [lambda text: text[: len(text) // 2], lambda text: "", lambda text: "[[{}], 1]", lambda text: "{}"]
)
def test_a_damaged_record_of_findings_is_made_again(damage, tmp_path):
    cold, warm = FixedInductor(), FixedInductor()
    run(programs, "joint", cold)
    (record,) = tmp_path.glob("fixed_inductor/*.json")
    text = record.read_text()
    record.write_text(damage(text))
    assert run(programs, "joint", warm) == (True, True)
    assert warm.findings == cold.findings and record.read_text() == text


class LongRow(Rule):
    name, advice, pattern = "long-row", "shorten it", Op(ops.ABS, Var("x"))

    def judge(self, match, facts):
        return Defect(match.root, "the row is long", "it is only an example") if match.root.shape[-1] > 8 else None


def rules_found(program, *inputs):
    torch.compiler.reset()
    torch.compile(program, backend=(backend := FixedInductor("report", extra_rules=[LongRow()])))(*inputs)
    return [finding.rule for finding in backend.findings]


def test_a_warm_cache_keeps_a_finding_that_rests_on_a_value():
    def guarded(x, eps):
        return torch.vmap(lambda row: row / (row.abs() + eps))(x)

    found = [rules_found(guarded, torch.zeros(2, 4).half(), torch.tensor(eps)) for eps in (1e-3, 1e-8)]
    assert found == [[], ["vanishing-epsilon"]]


def test_a_warm_cache_keeps_a_finding_that_rests_on_a_dynamic_size():
    def magnitudes(x):
        return torch.vmap(lambda row: row.abs())(x)

    rows = [torch.zeros(2, length) for length in (4, 16)]
    for x in rows:
        torch._dynamo.mark_dynamic(x, 1)
    assert [rules_found(magnitudes, x) for x in rows] == [[], ["long-row"]]


def test_the_precompile_cache_neither_serves_this_backend_nor_learns_from_it(monkeypatch):
    asked = []
    monkeypatch.setattr(DynamoCache, "load", asked.append)
    monkeypatch.setattr(DynamoCache, "record_package", asked.append)
    with torch._dynamo.config.patch(caching_precompile=True):
        compiled = torch.compile(programs.log_sigmoid, backend=(backend := FixedInductor()))
        assert torch.equal(compiled(MARGINS), LOG_SIGMOID) and not asked and not backend.not_analysed
        torch.compile(programs.log_sigmoid)
    assert asked == [programs.log_sigmoid]


def test_code_that_the_precompile_cache_loads_for_another_backend_is_a_gap(monkeypatch):
    monkeypatch.setattr(precompile, "_has_loaded", False)
    monkeypatch.setattr(precompile, "_listeners", weakref.WeakSet())
    earlier, later = FixedInductor(), FixedInductor()

    def loaded(x):  # On torch 2.11, an empty package makes Dynamo skip its function for the rest of the process.
        return x

    with torch._dynamo.config.patch(caching_precompile=True):
        torch.compile(loaded, backend=earlier)
        CompilePackage(loaded).install({})
        torch.compile(loaded, backend=later)
    assert [gap.kind for gap in earlier.not_analysed + later.not_analysed] == ["missing hook"] * 2


@pytest.mark.slow
def test_two_processes_at_once_then_a_warm_one():
    script = f"""
import json, sys, torch
sys.path.insert(0, {str(Path(programs.__file__).parent)!r})
from programs import *
from fixed_inductor import fixed_inductor
torch.compiler.config.cache_key_tag = {torch.compiler.config.cache_key_tag!r}
torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
is_right = torch.equal(gradient(torch.compile(half_squares, backend=fixed_inductor), ROW), CENTRED)
hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps([is_right, rules_fixed(fixed_inductor), hits]))
"""

    def start():
        return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)

    racing = [json.loads(process.communicate()[0]) for process in [start(), start()]]
    assert [result[:2] for result in racing] == [[True, ["premature-downcast"]]] * 2
    assert json.loads(start().communicate()[0]) == [True, ["premature-downcast"], 1]
