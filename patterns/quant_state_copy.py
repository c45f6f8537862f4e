import copy
import copyreg
import enum
import types
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from fixed_inductor.patterns.core.rule import Defect, Repair, Rule
from fixed_inductor.patterns.core.value import Value
from fixed_inductor.patterns.core.vocabulary import spelling_of

_IMMUTABLE: tuple[type, ...] = (type(None), bool, int, float, str, bytes, enum.Enum, type, types.FunctionType)
_IMMUTABLE += (torch.dtype, torch.device, torch.Size)
_COPY_PROTOCOL: tuple[str, ...] = ("__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_COPY_PROTOCOL += ("__new__", "__getattribute__")
#: Ops that update their running statistics, though neither name nor schema says so.
_WRITE_UNANNOUNCED = ("batch_norm", "native_batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")


class QuantStateCopy(Rule):
    """A quantization state is deep-copied on every call, and its tensors are only read or replaced.

    The copy duplicates the scales of the whole table, 16 MiB for 65536 x 4096 in NF4, and breaks the graph.
    bitsandbytes 0.50.2 does this in `Embedding4bit`.

    ```python
    state = copy.deepcopy(weight.quant_state)
    state.absmax = F.embedding(ids, absmax)
    ```

    **Repair.** The copy is traced: the containers are duplicated, and a tensor only if the copy leaves the graph, or if
    it is read while it, its original or any input is written to. No value changes.

    **Left alone.** Objects that define how they are copied; parameters, tensor subclasses, and tensors that require
    gradients, carry attributes, share memory or are not contiguous. These break the graph as they do under Inductor.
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
    flow, copies, originals = clone.flow, _aliases(clone), _aliases(clone.operand)
    uses = [use for alias in copies for use in alias.users]
    if any(use.op == "output" for use in uses) or any(map(_may_be_written, copies)):
        return True
    # In a later call, any input may share the original's memory.
    inputs_change = any(map(flow.is_written, flow.graph.find_nodes(op="placeholder")))
    return bool(uses) and (inputs_change or any(map(_may_be_written, originals)))


def _aliases(tensor: Value) -> list[Value]:
    """A tensor, and the results that may share its memory. Dropout that is off returns its input."""
    flow, aliases = tensor.flow, [tensor]
    memory = flow.dialect.storage(tensor.node)
    for alias in aliases:
        for user in map(flow.value, alias.node.users):
            is_alias = flow.dialect.storage(user.node) == memory or isinstance(user.example, tuple | list)
            if (is_alias or "dropout" in user.op) and user not in aliases:
                aliases.append(user)
    return aliases


def _may_be_written(tensor: Value) -> bool:
    """Counts the writes that a graph does not show too: those in a subgraph, in Python, or through NumPy."""
    for user in tensor.node.users:
        name = spelling_of(user.target)
        is_opaque = isinstance(user.target, torch._ops.HigherOrderOperator) or "." in name
        if is_opaque or name.startswith("wrapped_") or name in _WRITE_UNANNOUNCED:
            return True
    return tensor.flow.is_written(tensor.node)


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
    if isinstance(item, tuple) and _is_plain_namedtuple(type(item)):
        return type(item)(*[_copy(element, memo) for element in item])
    is_container = type(item) in (list, dict, OrderedDict)
    if not is_container and not _has_default_copy(type(item)):
        return copy.deepcopy(item)
    for original, duplicate in memo:
        if original is item:
            return duplicate

    new: Any = type(item)() if is_container else object.__new__(type(item))
    memo.append((item, new))
    if type(item) is list:
        new.extend([_copy(element, memo) for element in item])
    elif is_container:
        new.update({_copy(key, memo): _copy(element, memo) for key, element in item.items()})
    else:
        slots = [name for name in _slot_names(type(item)) if hasattr(item, name)]
        for name in [*slots, *(attribute_names(item) if _has_dict(type(item)) else ())]:
            object.__setattr__(new, name, _copy(getattr(item, name), memo))
    return new


def attribute_names(item: object) -> list[str]:
    return list(item.__dict__)


@torch.compiler.assume_constant_result
def _has_default_copy(cls: type) -> bool:
    is_customised = any(name in vars(base) for base in cls.__mro__[:-1] for name in _COPY_PROTOCOL)
    return not is_customised and (_has_dict(cls) or bool(_slot_names(cls))) and cls not in copyreg.dispatch_table


@torch.compiler.assume_constant_result
def _is_plain_namedtuple(cls: type) -> bool:
    return cls.__bases__ == (tuple,) and "_fields" in vars(cls) and not hasattr(cls, "__deepcopy__")


@torch.compiler.assume_constant_result
def _has_dict(cls: type) -> bool:
    return "__dict__" in dir(cls)


@torch.compiler.assume_constant_result
def _slot_names(cls: type) -> tuple[str, ...]:
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))
