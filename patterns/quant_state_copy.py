import copy
import copyreg
import enum
from collections.abc import Sequence
from typing import Any

import torch

from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.walk import is_view, readers

_IMMUTABLE = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)
_COPY_PROTOCOL: tuple[str, ...] = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_COPY_PROTOCOL += ("__slots__", "__new__", "__getattribute__")


class QuantStateCopy(Rule):
    """A quantization state is deep-copied on every call, and its tensors are only read or replaced.

    The copy duplicates the scales of the whole table, 16 MiB for 65536 x 4096 in NF4, and breaks the graph.
    bitsandbytes 0.50.2 does this in `Embedding4bit`.

    ```python
    state = copy.deepcopy(weight.quant_state)
    state.absmax = F.embedding(ids, absmax)
    ```

    **Repair.** The copy is traced: the containers are duplicated, and a tensor only if it or its original is written
    to, or if the copy leaves the graph. No value changes.

    **Left alone.** Objects that define how they are copied; parameters, tensor subclasses, and tensors that require
    gradients or share memory. These break the graph as they do under Inductor.
    """

    name = "quant-state-copy"
    advice = "use copy.copy, and clone only the tensors that you write to"
    untraced_problem = "a state that holds tensors is deep-copied on every call, which breaks the graph"

    def check_copy(self, clones: Sequence[Value]) -> Defect | Repair:
        """Judges the clones that one traced deep copy made."""
        needless = [clone for clone in clones if not _is_needed(clone)]

        def share() -> None:
            for clone in needless:
                clone.flow.redirect(clone.node, clone.operand.node)
                clone.flow.discard(clone.node)

        if not needless:
            return Repair("a deep copy is traced, and no longer breaks the graph", share)
        problem = "a state is deep-copied on every call, with tensors that are only read or replaced"
        return Defect(needless[0], problem, Repair("those tensors are not copied, and the graph is not broken", share))


def _is_needed(clone: Value) -> bool:
    uses = [reader for reader, _ in readers(clone, is_view)]
    is_written = clone.flow.is_written(clone.node) or clone.flow.is_written(clone.operand.node)
    # A subgraph may write to what it is given, or return it.
    escapes = any(use.op == "output" or isinstance(use.node.target, torch._ops.HigherOrderOperator) for use in uses)
    return escapes or (bool(uses) and is_written)


def traceable_copy(state: Any) -> Any:
    """`copy.deepcopy`, for Dynamo to trace. What it cannot copy faithfully goes to the real one."""
    return _copy(state, [])


def _copy(item: Any, memo: list[tuple[Any, Any]]) -> Any:
    if isinstance(item, _IMMUTABLE):
        return item
    if type(item) is torch.Tensor and not item.requires_grad and item.is_contiguous():
        return item.clone()
    if type(item) is tuple:
        return tuple([_copy(element, memo) for element in item])
    if type(item) not in (list, dict) and not _has_default_copy(type(item)):
        return copy.deepcopy(item)
    for original, duplicate in memo:
        if original is item:
            return duplicate

    new: Any = [] if type(item) is list else {} if type(item) is dict else object.__new__(type(item))
    memo.append((item, new))
    if type(item) is list:
        new.extend([_copy(element, memo) for element in item])
    elif type(item) is dict:
        new.update({_copy(key, memo): _copy(element, memo) for key, element in item.items()})
    else:
        for name in attribute_names(item):
            object.__setattr__(new, name, _copy(getattr(item, name), memo))
    return new


def attribute_names(item: object) -> list[str]:
    return list(item.__dict__)


@torch.compiler.assume_constant_result
def _has_default_copy(cls: type) -> bool:
    is_customised = any(name in vars(base) for base in cls.__mro__[:-1] for name in _COPY_PROTOCOL)
    return not is_customised and "__dict__" in dir(cls) and cls not in copyreg.dispatch_table
