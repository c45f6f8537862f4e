"""Scripts for the tests of the command."""

PRELUDE = """\
import sys, torch
def loss(x):
    return x.sigmoid().log()
x = torch.tensor([-120.0])
"""
DEFECTIVE = PRELUDE + "print(torch.compile(loss)(x).item())\n"
CLEAN = PRELUDE + "torch.compile(lambda x: x + 1)(x)\n"
