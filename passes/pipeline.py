"""Takes one graph from Dynamo through the stages and into stock Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from fixed_inductor.passes import cache, capture_stage, export_stage, forward_stage, kernel_stage
from fixed_inductor.passes.dialects import Forward
from fixed_inductor.passes.dynamo_hooks import Subscriber
from fixed_inductor.passes.joint_stage import JointStage
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.patterns.core.location import Location

_HOOK = "joint_custom_pre_pass"


class Pipeline(Subscriber):
    """`publish` is called with each review as soon as it is complete, and may raise to stop the compilation."""

    def __init__(self, policy: Policy, publish: Callable[[Review], None]) -> None:
        super().__init__(policy, publish)
        self._inductors: list[Any] = []
        capture_stage.install()

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        """`settings` are the `mode`, `options` and `name` that were given to `torch.compile`."""
        settings = {"mode": None, "options": None, "dynamic": None} | settings
        if (stock := torch._TorchCompileInductorWrapper(**settings)) not in self._inductors:
            self._inductors.append(stock)
        inductor = torch._TorchCompileInductorWrapper(**settings)

        if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
            review = Review(self.policy)
            review.skipped("out of reach", Location(), "compiled autograd mixes hand-written and derived backward code")
            self.publish(review)
            return inductor(gm, example_inputs)

        stage = self._before_autograd(gm)
        key = cache.key(gm, stage)
        if not hasattr(config, _HOOK):
            stage.review.skipped("missing hook", Location(), f"Inductor has no {_HOOK}, so the joint stage is off")
            self.publish(stage.review)
            return inductor(gm, example_inputs)
        if stage.lines and not inductor.config.get("use_joint_graph_passes", config.use_joint_graph_passes):
            self._enable_joint_passes_for_repairs(gm, example_inputs, stage, inductor.config)

        hook = inductor.config[_HOOK] = _JointPass(stage, key, inductor.config.get(_HOOK, getattr(config, _HOOK)))
        try:
            compiled: Callable[..., Any] = inductor(gm, example_inputs)
        finally:
            hook.stage = None  # The compiled code keeps the hook, and the stage holds the user's tensors.
        if stage.lines and (stage.has_run or not cache.load(key, stage.review)):
            if not stage.has_run:
                stage.run_alone(gm, example_inputs)
            cache.save(key, stage.review)
        self.publish(stage.review)
        return compiled

    def analyse(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Runs every stage, generates no code, and returns the graph as the forward stage left it."""
        stage = self._before_autograd(gm)
        if stage.lines:
            stage.run_alone(gm, example_inputs)
        self.publish(stage.review)
        return gm.forward

    def repair_exported(self, program: ExportedProgram) -> ExportedProgram:
        review = Review(self.policy)
        repaired = export_stage.run(program, review)
        self.publish(review)
        return repaired

    def reset(self) -> None:
        while self._inductors:
            self._inductors.pop().reset()

    def _before_autograd(self, gm: GraphModule) -> JointStage:
        review = Review(self.policy)
        capture_stage.note_absence(self, review)
        forward_stage.run(gm, Forward(gm.graph), review)
        kernel_stage.run(gm, review)
        self.publish(review)
        return JointStage(gm, self.policy)

    @staticmethod
    def _enable_joint_passes_for_repairs(
        gm: GraphModule, example_inputs: Sequence[Any], stage: JointStage, patches: dict[str, Any]
    ) -> None:
        """`mode="lite"` skips the hook. It is switched back on only for a graph that needs a repair there."""
        stage.run_alone(gm, example_inputs)
        if stage.has_changed:
            patches.update(use_joint_graph_passes=True, pattern_matcher=False, joint_graph_constant_folding=False)
            patches.update(selective_decompose=False)  # It traces the joint graph again, and loses the source lines.


class _JointPass(CustomGraphPass):
    """The joint stage, followed by the passes that the user had set on the same hook."""

    def __init__(self, stage: JointStage, key: str, theirs: Any) -> None:
        self.stage: JointStage | None = stage
        self._key = key
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [] if theirs is None else [theirs]

    def __call__(self, graph: Graph) -> None:
        if self.stage is not None:
            self.stage(graph)
        for their_pass in self._theirs:
            their_pass(graph)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._theirs]
        return (self._key, *theirs) if all(theirs) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_JointPass":
        return self  # Inductor copies its configuration freely.
