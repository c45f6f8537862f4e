import math

import torch
import torch.nn.functional as F
from harness import cases

from fixed_inductor.testing import assert_left_alone, assert_repaired
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy

RULE = "rounded-ranking"
BF16 = torch.bfloat16
#: They differ only in digits that bf16 lacks.
SCORES = 1 + torch.tensor([[0, 3, 5, 1, 4, 2], [2, 0, 1, 4, 3, 5]]) / 2**12
HIDDEN = torch.ones(2, 6, dtype=BF16)


def check(program, scores=SCORES, **settings):
    settings = {"rtol": torch.finfo(BF16).eps, "atol": 1e-3, "codegen": False, **settings}
    return assert_repaired(RULE, program, scores, HIDDEN, exact=program, **settings)


def router(z, h):
    return tuple(z.softmax(-1).to(h.dtype).topk(2))


def test_a_router():
    check(router, SCORES.clone().requires_grad_(), codegen=True)


def test_it_only_reports_by_default():
    spy = Spy(codegen=False, opt_in=[])
    evaluate(router, (SCORES, HIDDEN), spy)
    assert [(finding.rule, finding.fixed) for finding in spy.findings] == [(RULE, False)]
    assert spy.before == spy.after


SPELLINGS = {
    "argmax": lambda z, h: z.type_as(h).argmax(-1),
    "max": lambda z, h: torch.max(z.to(h.dtype), 1)[1],
    "sort": lambda z, h: z.to(h.dtype).view(-1, 3).sort(descending=True, stable=True).indices,
    "argsort": lambda z, h: (-z.to(h.dtype)).argsort(stable=True),
    "a bias": lambda z, h: (h.sigmoid() + z[0].to(h.dtype)).topk(2).indices,
    "masked": lambda z, h: z.to(h.dtype).masked_fill(torch.arange(6) == 5, -math.inf).argmax(-1),
    "there and back": lambda z, h: (z.to(h.dtype).float() / 2).argmax(-1),
}


@cases(SPELLINGS)
def test_spellings(program):
    check(program)


LOOKALIKES = {
    "never wider": lambda z, h: h.topk(2),
    "up and down": lambda z, h: h.float().to(h.dtype).argmax(-1),
    "cast afterwards": lambda z, h: z.topk(2).values.to(h.dtype),
    "only the values": lambda z, h: z.to(h.dtype).topk(2).values + z.to(h.dtype).amax(),
    "a layer between": lambda z, h: (z.to(h.dtype) @ h.T).argmax(-1),
    "normalised features": lambda z, h: F.layer_norm(h.float(), (6,)).to(h.dtype).argmax(-1),
    "a residual stream": lambda z, h: (h + z.to(h.dtype)).argmax(-1),
    "a mask": lambda z, h: (h + ((1 - (z[0] > 1).float()) * -1e9).to(h.dtype)).argmax(-1),
    "flags": lambda z, h: (z > 1).float().to(h.dtype).argmax(-1),
}


@cases(LOOKALIKES)
def test_lookalikes(program):
    assert_left_alone(program, SCORES, HIDDEN)
