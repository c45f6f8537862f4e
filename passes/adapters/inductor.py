"""Stock Inductor, its joint hook and its cache folder; and AOTAutograd without code generation."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import default_partition
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.cache_dir_utils import cache_dir as cache_dir
from torch.fx import Graph, GraphModule

JOINT_HOOK = "joint_custom_pre_pass"

GraphPass = Callable[[Graph], None]


class Inductor:
    """Inductor with the `mode`, `options` and `name` that were given to `torch.compile`."""

    def __init__(self, **settings: Any) -> None:
        self._settings = {"mode": None, "options": None, "dynamic": None} | settings
        self._stock = torch._TorchCompileInductorWrapper(**self._settings)
        self._patches: dict[str, Any] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inductor) and self._stock == other._stock

    @property
    def has_joint_hook(self) -> bool:
        return hasattr(config, JOINT_HOOK)

    @property
    def runs_joint_passes(self) -> bool:
        return bool(self._stock.config.get("use_joint_graph_passes", config.use_joint_graph_passes))

    def enable_joint_hook(self) -> None:
        """Switches the joint passes on, but for those that the settings had switched off with them."""
        self._patches.update(use_joint_graph_passes=True, pattern_matcher=False, joint_graph_constant_folding=False)
        self._patches.update(selective_decompose=False)  # It traces the joint graph again, and loses the source lines.

    def compile(
        self, gm: GraphModule, example_inputs: Sequence[Any], joint_pass: GraphPass | None = None, key: str = ""
    ) -> Callable[..., Any]:
        """`key` must differ whenever `joint_pass` could act differently on the same graph."""
        inductor = torch._TorchCompileInductorWrapper(**self._settings)
        inductor.config.update(self._patches)
        hook = _JointPass(joint_pass, key, inductor.config.get(JOINT_HOOK, getattr(config, JOINT_HOOK, None)))
        if joint_pass is not None:
            inductor.config[JOINT_HOOK] = hook
        try:
            compiled: Callable[..., Any] = inductor(gm, example_inputs)
        finally:
            hook.ours = None  # The compiled code keeps the hook, and the pass holds the user's tensors.
        return compiled

    def reset(self) -> None:
        self._stock.reset()


class _JointPass(CustomGraphPass):
    """Our pass, followed by those that the user had set on the same hook."""

    def __init__(self, ours: GraphPass | None, key: str, theirs: Any) -> None:
        self.ours, self._key = ours, key
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [] if theirs is None else [theirs]

    def __call__(self, graph: Graph) -> None:
        for each in filter(None, (self.ours, *self._theirs)):
            each(graph)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._theirs]
        return (self._key, *theirs) if all(theirs) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_JointPass":
        return self  # Inductor copies its configuration freely.


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def graphs_compiled() -> int:
    """How many graphs Dynamo has given to any backend in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def trace_joint(gm: GraphModule, example_inputs: Sequence[Any], joint_pass: GraphPass) -> None:
    """Runs a pass on the joint graph that Inductor would get, and goes no further."""

    def finish(joint: GraphModule, *args: Any, **kwargs: Any) -> NoReturn:
        _on_each_graph(joint_pass, joint)
        raise _Finished

    with contextlib.suppress(_Finished):
        _aot_autograd(gm, example_inputs, fw_compiler=finish, partition_fn=finish)


def interpret(gm: GraphModule, example_inputs: Sequence[Any], joint_pass: GraphPass) -> Callable[..., Any]:
    """The program as ATen ops that run one at a time, after a pass on its joint graph."""
    return _aot_autograd(
        gm,
        example_inputs,
        fw_compiler=boxed_nop,
        inference_compiler=lambda graph, inputs: boxed_nop(_on_each_graph(joint_pass, graph), inputs),
        partition_fn=lambda joint, *args, **kwargs: default_partition(
            _on_each_graph(joint_pass, joint), *args, **kwargs
        ),
        keep_inference_input_mutations=True,
    )


class _Finished(Exception):
    pass


def _aot_autograd(gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    importlib.import_module("torch._inductor.compile_fx")  # Some decompositions use what only it imports.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return aot_autograd(decompositions=select_decomp_table(), **settings)(gm, example_inputs)


def _on_each_graph(graph_pass: GraphPass, gm: GraphModule) -> GraphModule:
    for module in gm.modules():
        if isinstance(module, GraphModule):
            graph_pass(module.graph)
            module.recompile()
    return gm
