"""What happens when a rule throws or torch moves, and what the backend says of code that it did not see."""

import subprocess
import sys

import pytest
import torch
from programs import LOG_SIGMOID, MARGINS, log_sigmoid, rules_fixed

from fixed_inductor import DefectWarning, FixedInductor
from fixed_inductor.passes.adapters import module_calls, precompile
from fixed_inductor.passes.adapters.capture_hooks import BREAK_HOOKS, CAST_HOOKS, COPY_HOOKS, FUNCTION_HOOKS
from fixed_inductor.patterns import Defect, Repair, Rule, replace
from fixed_inductor.testing.spy import Spy


class Clumsy(Rule):
    name, advice, anchors = "clumsy", "do nothing", ("neg",)

    def __init__(self, when):
        self.when = when

    def check(self, value):
        def repair():
            replace(value, (lambda x: -(2 * x)) if self.when == "never done" else torch.exp, value.operand)
            if self.when == "repairing":
                raise KeyError("half way")

        if self.when == "matching":
            raise KeyError("at once")
        return Defect(value, "a negation", Repair("it is replaced", repair))


def negates(x):
    return -log_sigmoid(x)


@pytest.mark.parametrize("when", ["matching", "repairing", "never done"])
def test_a_rule_that_fails_changes_no_value_and_stops_no_other(when):
    backend = Spy(codegen=False, extra_rules=[Clumsy(when)])
    with pytest.warns(DefectWarning) as caught:
        assert torch.equal(torch.compile(negates, backend=backend)(MARGINS), -LOG_SIGMOID)
    assert any("Not analysed (rule failure): rule 'clumsy' raised" in str(warning.message) for warning in caught)
    assert [(gap.kind, gap.lineno) for gap in backend.not_analysed] == [("rule failure", line_of(negates))]
    assert rules_fixed(backend) == ["log-of-exp"]


def test_a_rule_that_fails_raises_under_error():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="rule 'clumsy' raised KeyError"):
        torch.compile(lambda x: -x, backend=FixedInductor("error", extra_rules=[Clumsy("matching")]))(MARGINS)


HOOKS = [*CAST_HOOKS, *COPY_HOOKS, *FUNCTION_HOOKS, *BREAK_HOOKS, *module_calls.HOOKS, *precompile.HOOKS]


@pytest.mark.parametrize("hook", HOOKS, ids=lambda h: h.path)
def test_torch_has_not_moved_a_hook(hook):
    assert hook.is_in_place


def test_a_moved_hook_switches_its_rule_off_and_says_so():
    script = """
import torch
from torch._dynamo.variables.tensor import TensorVariable
moved = TensorVariable.call_method
TensorVariable.call_method = lambda self, translator, *args, **kwargs: moved(self, translator, *args, **kwargs)
from fixed_inductor import fixed_inductor
print(torch.compile(lambda x: x.sigmoid().log(), backend=fixed_inductor)(torch.tensor([-200.0, -120.0, 120.0])))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "embedding-recast is off" in done.stderr and "quant-state-copy is off" not in done.stderr
    assert "-200." in done.stdout


def test_a_backend_that_wraps_ours_is_told_what_it_loses():
    inner = Spy(codegen=False)
    with pytest.warns(DefectWarning, match="embedding-recast and quant-state-copy are off"):
        torch.compile(lambda x: x + 1, backend=lambda gm, inputs: inner(gm, inputs))(MARGINS)


@pytest.mark.parametrize("program", [lambda x: x @ torch.ones(5, 5), lambda x: x.no_such_method(), lambda x: 1 / 0])
def test_the_users_errors_arrive_as_under_inductor(program):
    errors = []
    for backend in ("inductor", FixedInductor()):
        torch.compiler.reset()
        with pytest.raises(Exception) as raised:
            torch.compile(program, backend=backend)(MARGINS)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


def line_of(fn, offset=1):
    return fn.__code__.co_firstlineno + offset


@torch.compiler.disable
def hidden(x):
    return log_sigmoid(x)


def calls_hidden_code(x):
    return hidden(x)


def breaks_in_a_loop(x):
    for _ in range(2):
        x = hidden(x)
    return x


@torch.library.custom_op("fixed_inductor_tests::sealed", mutates_args=())
def sealed(x: torch.Tensor) -> torch.Tensor:
    return log_sigmoid(x)


sealed.register_fake(torch.empty_like)


def calls_a_custom_op(x):
    return sealed(x)


@pytest.mark.parametrize(
    ("program", "kind", "offset"),
    [(calls_hidden_code, "graph break", 1), (breaks_in_a_loop, "graph break", 2), (calls_a_custom_op, "opaque op", 1)],
)
def test_code_that_was_not_seen_is_listed(program, kind, offset):
    backend = FixedInductor()
    torch.compile(program, backend=backend)(MARGINS)
    assert not backend.findings
    assert (kind, __file__, line_of(program, offset)) in [(g.kind, g.filename, g.lineno) for g in backend.not_analysed]


def test_a_function_past_the_recompile_limit_is_listed():
    backend = Spy(codegen=False)
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(MARGINS)
        assert not backend.not_analysed
        compiled(MARGINS.double())
    assert ["recompile limit" in gap.reason for gap in backend.not_analysed] == [True]
