"""A random defective program, with the way that it is compiled and called."""

from dataclasses import dataclass, replace

import torch
from hypothesis import assume, reject
from hypothesis import strategies as st

from fixed_inductor.testing import assert_keeps_contract
from fixed_inductor.testing.calls import DATA, refilled, resized
from fixed_inductor.testing.contract import InputsRefused
from fixed_inductor.testing.running import evaluate
from fixed_inductor.testing.spy import Spy
from fuzz.draft import Draft, Program, define
from fuzz.generators import GENERATORS


@dataclass(frozen=True)
class Case:
    program: Program
    #: The kind of data in the call that is compiled, if it is not the program's own.
    warm_up: str | None
    #: False for one size; True to compile for all sizes; None to compile again when a size changes.
    dynamic: bool | None

    def check(self, **settings):
        """Returns the rules that made a repair."""
        program = self.program
        try:
            return self._check(program.meant, settings)
        except AssertionError:
            # A defect that is left, such as a wrap, garbles what other repairs hand it. Stock may be right by chance.
            evaluate(define(program.source), program.inputs, spy := Spy(codegen=False))
            if (meant := program.mended_by(_repairing(spy))) == program.meant:
                raise
        return self._check(meant, settings)

    def _check(self, meant, settings):
        source, inputs = self.program.source, self.program.inputs
        calls = [inputs]
        if self.warm_up is not None:
            calls.insert(0, refilled(inputs, self.warm_up, torch.Generator().manual_seed(0)))
        if self.dynamic is None:
            calls.append(resized(inputs, rows := max(inputs, key=torch.numel).shape[0], 2 * rows))
        first, *later = (call for call in calls if _runs(meant, call))
        try:
            spy = assert_keeps_contract(
                define(source),
                *first,
                later=later,
                meant=None if meant == source else define(meant),
                dynamic=self.dynamic,
                **settings,
            )
        except InputsRefused:  # Dynamo's graph may save more for backward than eager mode does, as for `max(a, b)`.
            reject()
        return _repairing(spy)


def _repairing(spy):
    return {finding.rule for finding in spy.findings if finding.fixed}


@st.composite
def cases(draw, rule):
    """The rule's defect, alone or before or after another rule's."""
    draft = Draft(draw)
    other = draft.pick(*[None] * 3 * len(GENERATORS), *GENERATORS)
    for name in filter(None, draft.pick((rule, other), (other, rule))):
        draft.rule = name
        try:
            result = draft.pick(*GENERATORS[name])(draft)
        except RuntimeError:  # The surroundings have given a value a dtype that the next statement does not take.
            reject()
        draft.returns(*[draft.upstream] * (draft.upstream is not None))
        draft.upstream = result
    draft.returns(draft.upstream)
    program = draft.finish()
    if not _runs(program.source, program.inputs):  # Autograd forbids many writes in place.
        program = replace(program, inputs=tuple(x.detach() for x in program.inputs))
    assume(_runs(program.source, program.inputs) and _runs(program.meant, program.inputs))
    return Case(program, draft.pick(*[None] * 2 * len(DATA), *DATA), draft.pick(*[False] * 14, True, None))


def _runs(source, inputs):
    try:
        evaluate(define(source), inputs)
    except (RuntimeError, IndexError):
        return False
    return True
