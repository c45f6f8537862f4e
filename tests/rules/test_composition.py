"""Rules that touch one region give one right result, whichever of them runs first."""

import dataclasses
import itertools

import torch
from harness import cases

from fixed_inductor.testing.running import evaluate, in_float64, is_close
from fixed_inductor.testing.spy import Spy

DOWNCAST, OVERFLOW, EPSILON, LOG = "premature-downcast", "fp16-overflow", "vanishing-epsilon", "log-of-exp"


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-12).sqrt()


def rows():
    """One row for each defect: close together, far apart, and constant."""
    steps = torch.arange(16.0) % 3
    return torch.stack([1024 + steps, 600 * steps, torch.ones(16)]).half()


def centred_log_odds(x):
    log_p = (x - x.mean(-1, keepdim=True)).sigmoid().log()
    return log_p / (log_p.abs().amax(-1, keepdim=True) + 1e-8)


PROGRAMS = {
    "layer norm": (layer_norm, {DOWNCAST, OVERFLOW, EPSILON}),
    "norm with a guard": (lambda x: (x - 1) / ((x - 1).square().sum(-1, True).sqrt() + 1e-8), {OVERFLOW, EPSILON}),
    "centred log-odds": (centred_log_odds, {DOWNCAST, LOG, EPSILON}),
}


def repaired(program, order, x, codegen=False):
    spy = Spy(codegen)
    policy = spy._pipeline.policy
    rules = {rule.name: rule for rule in policy.rules}
    spy._pipeline.policy = dataclasses.replace(policy, rules=tuple(rules[name] for name in order))
    results = evaluate(program, [x], spy)
    # One rule's widening may leave nothing for a later one to do.
    assert spy.findings and all(finding.fixed for finding in spy.findings)
    assert not spy.second_pass
    return results


@cases(PROGRAMS, "program, rules")
def test_every_order_gives_the_same_right_result(program, rules):
    want = evaluate(program, in_float64([rows()]))
    assert not is_close(evaluate(program, [rows()]), want, rtol=2e-3, atol=1e-4)
    first, *others = (repaired(program, order, rows()) for order in itertools.permutations(sorted(rules)))
    assert is_close(first, want, rtol=2e-3, atol=1e-4)
    assert all(is_close(other, first, rtol=0, atol=0) for other in others)


def test_generated_code_and_gradients():
    x = rows()[:2].requires_grad_()
    got = repaired(layer_norm, [DOWNCAST, OVERFLOW, EPSILON], x, codegen=True)
    assert is_close(got, evaluate(layer_norm, in_float64([x])), rtol=2e-3, atol=1e-6)
