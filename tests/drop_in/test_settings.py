import copy
import importlib.util
import pickle
import warnings

import pytest
import torch
from programs import (
    CENTRED,
    LOG_SIGMOID,
    MARGINS,
    ROW,
    gradient,
    half_squares,
    log_sigmoid,
    look_up,
    rules_fixed,
)
from torch._inductor.custom_graph_pass import CustomGraphPass

from fixed_inductor import DefectError, DefectWarning, FixedInductor, fixed_inductor

pytestmark = pytest.mark.filterwarnings("ignore::fixed_inductor.DefectWarning")
IDS, TABLE = torch.tensor([0]), torch.tensor([[0.25, 0.5, 0.75]])


def test_the_entry_point_names_the_default_backend():
    assert torch.equal(torch.compile(look_up, backend="fixed_inductor")(IDS, TABLE), TABLE)
    assert "embedding-recast" in rules_fixed(fixed_inductor)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action": "mend"}, "unknown action 'mend'; the actions are fix, report, error"),
        ({"ignore": ["log_of_exp"]}, "unknown rule 'log_of_exp' in ignore; the rules are .*log-of-exp"),
        ({"opt_in": "positions"}, "unknown rule 'positions' in opt_in; the rules are .*narrow-positions"),
    ],
)
def test_unknown_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        FixedInductor(**settings)


def test_one_warning_for_a_line_that_runs_many_times():
    def layers(x):
        return sum(log_sigmoid(x + i) for i in range(32))

    backend, line = FixedInductor(), log_sigmoid.__code__.co_firstlineno + 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.compile(layers, backend=backend)(MARGINS)
        torch.compile(log_sigmoid, backend=backend)(MARGINS)
    (warning,) = [w for w in caught if w.category is DefectWarning]
    (finding,) = backend.findings
    assert (warning.filename, warning.lineno) == (finding.filename, finding.lineno)
    assert (finding.filename, finding.lineno) == (log_sigmoid.__code__.co_filename, line)
    for part in ("[log-of-exp]", f"programs.py:{line}", "Repaired:", "To mend the source"):
        assert part in str(warning.message)
    shown = warnings.formatwarning(warning.message, DefectWarning, warning.filename, warning.lineno)
    assert shown.count("return x.sigmoid().log()") == 1


def test_backends_with_different_settings_share_a_process():
    fixing, reporting, ignoring = FixedInductor(), FixedInductor("report"), FixedInductor(ignore=["embedding-recast"])
    for _ in range(2):
        results = [torch.compile(look_up, backend=b)(IDS, TABLE) for b in (fixing, reporting, ignoring, "inductor")]
        assert [result.tolist() for result in results] == [TABLE.tolist(), *[[[0, 0, 0]]] * 3]
    assert [[f.fixed for f in backend.findings] for backend in (fixing, reporting, ignoring)] == [[True], [False], []]
    assert look_up(IDS, TABLE).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    "run",
    [lambda c: c(look_up)(IDS, TABLE), lambda c: c(log_sigmoid)(MARGINS), lambda c: gradient(c(half_squares), ROW)],
    ids=["capture", "forward", "joint"],
)
def test_error_raises_every_time(run):
    backend = FixedInductor("error")
    for _ in range(2):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"programs\.py") as raised:
            run(lambda fn: torch.compile(fn, backend=backend))
        assert isinstance(raised.value.inner_exception, DefectError)
    assert [finding.fixed for finding in backend.findings] == [False]


def test_ignore_comments():
    def silenced(x):
        return x.sigmoid().log()  # fixed-inductor: ignore[mask-overflow, log-of-exp]

    def silenced_at_the_call(ids, table):
        return look_up(ids, table)  # fixed-inductor: ignore[embedding-recast]

    def names_another_rule(x):
        return x.sigmoid().log()  # fixed-inductor: ignore[mask-overflow]

    backend = FixedInductor()
    assert torch.compile(silenced, backend=backend)(MARGINS)[0] == -torch.inf
    assert torch.compile(silenced_at_the_call, backend=backend)(IDS, TABLE).dtype == torch.int64
    assert not backend.findings
    assert torch.equal(torch.compile(names_another_rule, backend=backend)(MARGINS), LOG_SIGMOID)


def test_control_characters_in_source_stay_text(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(x):\n    return x.sigmoid().log()  # \x1b[2J\n")
    spec = importlib.util.spec_from_file_location("model_with_escapes", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"\\x1b\[2J"):
        torch.compile(module.f, backend=FixedInductor("error"))(MARGINS)


SETTINGS = [
    *({"mode": mode} for mode in torch._inductor.list_mode_options()),
    {"options": {"emulate_precision_casts": True}},
    {"dynamic": True, "fullgraph": True},
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_every_stage_repairs_in_every_mode(settings, device):
    def program(x, margins, ids, table):
        return half_squares(x), log_sigmoid(margins), look_up(ids, table)

    backend = FixedInductor()
    compiled = torch.compile(program, backend=backend, **settings)
    for _ in range(3):  # CUDA graphs are recorded in the second call, and replayed in the third.
        x = ROW.to(device, copy=True).requires_grad_()
        loss, logs, rows = compiled(x, MARGINS.to(device), IDS.to(device), TABLE.to(device))
        got = [logs.cpu(), rows.cpu(), torch.autograd.grad(loss, x)[0].cpu()]
        torch.testing.assert_close(got, [LOG_SIGMOID, TABLE, CENTRED], rtol=0, atol=1e-30)
    assert sorted(rules_fixed(backend)) == ["embedding-recast", "log-of-exp", "premature-downcast"]
    assert not backend.not_analysed


def test_bad_options_fail_as_under_inductor():
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such_option"):
        torch.compile(log_sigmoid, backend=FixedInductor(), options={"no_such_option": 1})(MARGINS)


def test_module_compile_and_copies():
    class Reward(torch.nn.Module):
        def forward(self, x):
            return log_sigmoid(x)

    backend, module = FixedInductor(), Reward()
    assert torch.equal(copy.deepcopy(torch.compile(module, backend=backend))(MARGINS), LOG_SIGMOID)
    module.compile(backend=backend)
    assert torch.equal(module(MARGINS), LOG_SIGMOID)
    assert rules_fixed(backend) == ["log-of-exp"]


def test_a_compiled_model_can_be_pickled():
    restored = pickle.loads(pickle.dumps(torch.compile(torch.nn.Sigmoid(), backend=FixedInductor("report"))))
    assert restored(torch.zeros(1)).item() == 0.5
    assert pickle.loads(pickle.dumps(fixed_inductor)) is fixed_inductor
    reporting = pickle.loads(pickle.dumps(FixedInductor("report")))
    assert torch.compile(look_up, backend=reporting)(IDS, TABLE).dtype == torch.int64 and reporting.findings


class Doubles(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            if node.args[1] == 3:
                node.update_arg(1, 6)

    def uuid(self):
        return "doubles"


@pytest.mark.parametrize("hook", ["joint_custom_pre_pass", "post_grad_custom_post_pass"])
@pytest.mark.parametrize("their_pass", [Doubles(), Doubles().__call__], ids=["with a uuid", "a function"])
def test_the_users_own_passes_still_run(hook, their_pass):
    def program(x):
        return log_sigmoid(x) * 3

    by_option = torch.compile(program, backend=FixedInductor(), options={hook: their_pass})(MARGINS)
    with torch._inductor.config.patch({hook: their_pass}):
        by_config = torch.compile(program, backend=FixedInductor())(MARGINS)
    assert by_option.tolist() == by_config.tolist() == (LOG_SIGMOID * 6).tolist()
