"""What was written for a release, or stored with it, keeps working."""

import inspect
import pickle
import runpy
from pathlib import Path

import pytest
import torch

import fixed_inductor
from compatibility import store
from fixed_inductor import Finding, FixedInductor, ScanResult, Verification, patterns

HERE = Path(__file__).parent
STORED = HERE / "format_1"

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((STORED / "objects.pickle").read_bytes())


def test_pickled_backends(objects):
    assert objects["default backend"] is fixed_inductor.fixed_inductor
    backend = objects["backend"]
    assert type(backend) is FixedInductor
    assert torch.compile(store.log_sigmoid, backend=backend)(torch.tensor([-200.0])) == -torch.inf
    assert [(finding.rule, finding.fixed) for finding in backend.findings] == [("log-of-exp", False)]


def test_pickled_findings(objects):
    assert (type(objects["scan"]), type(objects["verification"])) == (ScanResult, Verification)
    (found,), (repaired,) = objects["scan"], objects["verification"].findings
    assert (found.rule, found.fixed, found.filename, found.layers) == ("log-of-exp", False, "store.py", 1)
    assert "log_sigmoid" in found.diff and objects["scan"].not_analysed == []
    assert repaired.outcome == "Repaired: the stable form takes its place."
    assert repaired.problem in objects["verification"].report()
    assert vars(pickle.loads(pickle.dumps(repaired))) == vars(repaired)


def test_a_finding_from_a_later_release_is_refused_by_name():
    with pytest.raises(ValueError, match="format 99"):
        Finding.__new__(Finding).__setstate__({"format": 99})


def test_a_finding_is_still_made_from_its_message():
    finding = Finding("rule", True, "model.py", 3, "Wrong.\nRepaired.\nMend it.", "-diff")
    assert (finding.problem, finding.outcome, finding.advice) == ("Wrong.", "Repaired.", "Mend it.")


def test_exported_programs():
    want = store.Operators()(*store.operator_inputs())
    got = torch.export.load(STORED / "operators.pt2").module()(*store.operator_inputs())
    torch.testing.assert_close(got, want, rtol=0, atol=0)

    import fixed_inductor.lowering.requantize  # noqa: F401

    codes, scale = torch.export.load(STORED / "stacked.pt2").module()(*store.stacked_inputs())
    assert (codes.float() * scale).tolist() == [[224, 112], [448, 224]]


def test_a_rule_in_the_released_style(capsys):
    """The one example that has changed since. tests/tools runs the others."""
    runpy.run_path(str(HERE / "examples" / "custom_rule.py"), run_name="__main__")
    assert capsys.readouterr().out == "eager: 0\nfixed-inductor: 1e-10\n"


def test_the_released_names_and_arguments():
    assert {"Defect", "Op", "Repair", "Rule", "Value", "Var", "builtin_rules", "replace", "widen"} <= {
        *patterns.__all__
    }
    released = {
        FixedInductor: "action ignore opt_in extra_rules",
        Finding: "rule fixed filename lineno message diff",
        patterns.Defect: "at problem remedy involves",
        patterns.Op: "op operands name dtype direct",
        patterns.Value.ancestors: "self limit",
    }
    for function, names in released.items():
        assert list(inspect.signature(function).parameters)[: len(names.split())] == names.split()
