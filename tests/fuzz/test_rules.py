"""Every rule keeps the contract in random surroundings. `FUZZ_PROGRAMS` sets how many programs each rule gets."""

import os

import pytest
from hypothesis import HealthCheck, given, seed, settings

from fixed_inductor.patterns import builtin_rules
from fuzz.cases import cases
from fuzz.generators import GENERATORS

PROGRAMS, SEED = int(os.environ.get("FUZZ_PROGRAMS", "20")), int(os.environ.get("FUZZ_SEED", "0"))
#: The other programs run their repaired graphs eagerly, which takes a twentieth of the time.
COMPILED_SHARE = 10
#: A rule that reads only Triton kernels has no graph to be planted in.
RULES = [rule.name for rule in builtin_rules() if rule.anchors or rule.subscribes]


def test_every_rule_has_a_generator():
    assert sorted(GENERATORS) == RULES


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
@pytest.mark.parametrize("rule", RULES)
def test_the_contract_holds(rule, codegen):
    repairing = set()
    count = PROGRAMS // COMPILED_SHARE if codegen else PROGRAMS - PROGRAMS // COMPILED_SHARE

    @seed(SEED)
    @settings(max_examples=max(count, 1), database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(cases(rule))
    def check(case):
        repairing.update(case.check(codegen=codegen))

    check()
    assert rule in repairing
