import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from harness import assert_left_alone, assert_repaired, snapshot

RULE = "log-of-exp"
MARGINS = torch.tensor([-120.0, -3.0, 0.0, 2.0], requires_grad=True)


def log_sigmoid(x):
    return x.sigmoid().log()


def test_log_of_sigmoid():
    assert_repaired(RULE, log_sigmoid, MARGINS, exact=F.logsigmoid, mended=lambda x: F.logsigmoid(x), rtol=1e-6)


def test_an_epsilon_is_intent():
    assert_left_alone(lambda x: (x.sigmoid() + 1e-6).log(), MARGINS)


def test_snapshot():
    assert_expected_inline(snapshot(log_sigmoid, MARGINS), """\
# before
%0: f32[4] = sigmoid(x)
%1: f32[4] = log(%0)
return %1
# after
%0: f32[4] = log_sigmoid(x)
return %0""")
