from itertools import takewhile

from fixed_inductor.lowering.gradients import snapshot
from fixed_inductor.patterns import (
    Defect,
    Facts,
    Repair,
    Rule,
    Trait,
    Value,
    Verdict,
    events,
    insert,
    ops,
    reach,
    redirect,
)


class QuantStateCopy(Rule):
    """A quantization state is deep-copied on every call, and its tensors are only read or replaced.

    The copy duplicates the scales of the whole table, 16 MiB for 65536 x 4096 in NF4, and breaks the graph.
    bitsandbytes 0.50.2 does this in `Embedding4bit`.

    ```python
    state = copy.deepcopy(weight.quant_state)
    state.absmax = F.embedding(ids, absmax)
    ```

    **Repair.** The copy is traced: the containers are duplicated, and a tensor only if the copy leaves the graph, if
    backward may read it, or if it is read while it, its original or any input is written to. No value changes.

    **Left alone.** Objects that define how they are copied; parameters, tensor subclasses, and tensors that require
    gradients, carry attributes, share memory or are not contiguous. These break the graph as they do under Inductor.
    """

    name = "quant-state-copy"
    advice = "use copy.copy, and clone only the tensors that you write to"
    subscribes = (events.DeepCopy, events.TracedCopy)

    def judge_event(self, event: events.Event, facts: Facts) -> Verdict:
        if isinstance(event, events.DeepCopy):
            problem = "a state that holds tensors is deep-copied on every call, which breaks the graph"
            return Defect(event.value, problem, Repair("the copy is traced", event.trace))
        assert isinstance(event, events.TracedCopy)
        saved = [clone for clone in event.clones if _may_be_read_by_backward(clone)]
        needless = [clone for clone in event.clones if clone not in saved and not _is_needed(clone)]

        def repair() -> None:
            for clone in needless:
                redirect(clone, clone.operand)
            for clone in saved:
                redirect(clone, insert(clone, snapshot, clone.operand))

        if not needless:
            return Repair("a deep copy is traced, and no longer breaks the graph", repair)
        problem = "a state is deep-copied on every call, with tensors that are only read or replaced"
        return Defect(needless[0], problem, Repair("those tensors are not copied, and the graph is not broken", repair))


def _may_be_read_by_backward(clone: Value) -> bool:
    """The original may change before backward runs, which can compute cheap ops again from the graph's inputs."""
    values = reach([clone], lambda x: () if x.requires_grad or "::" in x.op or x.has(Trait.CONTRACTS) else x.users)
    return any(value.requires_grad for value in values)


def _is_needed(clone: Value) -> bool:
    copies = _aliases(clone)
    uses = [use for alias in copies for use in alias.users]
    if any(use.is_result for use in uses) or any(alias.may_be_written for alias in copies):
        return True
    # In a later call, any input may share the original's memory.
    inputs = takewhile(lambda value: value.op is ops.INPUT or value.is_number, clone.flow)
    return bool(uses) and (any(x.is_written for x in inputs) or any(x.may_be_written for x in _aliases(clone.operand)))


def _aliases(tensor: Value) -> list[Value]:
    """A tensor, and the results that may share its memory. Dropout that is off returns its input."""

    def is_alias(user: Value) -> bool:
        return user.storage == tensor.storage or isinstance(user.example, tuple | list) or "dropout" in user.op

    return list(reach([tensor], lambda alias: filter(is_alias, alias.users)))
