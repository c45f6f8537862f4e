"""Takes one graph from Dynamo through the stages and into stock Inductor."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fixed_inductor.passes import cache
from fixed_inductor.passes.adapters import guards
from fixed_inductor.passes.adapters.captured_graphs import CapturedGraphs
from fixed_inductor.passes.adapters.dialects import Forward
from fixed_inductor.passes.adapters.inductor import JOINT_HOOK, Inductor, in_compiled_autograd, interpret
from fixed_inductor.passes.review import Policy, Review
from fixed_inductor.passes.stages import export, forward, kernel
from fixed_inductor.passes.stages.capture import CaptureStage
from fixed_inductor.passes.stages.joint import JointStage
from fixed_inductor.patterns.location import Location


class Pipeline(CaptureStage):
    """`compile`, `analyse` and `interpret` are backends for `torch.compile`."""

    def __init__(self, policy: Policy, publish: Callable[[Review], None]) -> None:
        super().__init__(policy, publish)
        self._inductors: list[Inductor] = []

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        """`settings` are the `mode`, `options` and `name` that were given to `torch.compile`."""
        inductor = Inductor(**settings)
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        if in_compiled_autograd():
            review = Review(self.policy)
            review.skipped("out of reach", Location(), "compiled autograd mixes hand-written and derived backward code")
            self.publish(review)
            return inductor.compile(gm, example_inputs)

        stage = self._before_autograd(gm)
        if not inductor.has_joint_hook:
            stage.review.skipped("missing hook", Location(), f"Inductor has no {JOINT_HOOK}, so the joint stage is off")
            compiled = inductor.compile(gm, example_inputs)
        elif stage.lines:
            compiled = _compile_with_joint_stage(inductor, gm, example_inputs, stage)
        else:
            compiled = inductor.compile(gm, example_inputs, stage, cache.key(gm, stage))
        self._finish(stage.review)
        return compiled

    def analyse(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """Runs every stage, generates no code, and returns the graph as the forward stage left it."""
        stage = self._before_autograd(gm)
        if stage.lines:
            stage.run_alone(gm, example_inputs)
        self._finish(stage.review)
        return gm.forward

    def interpret(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """The program with the repairs of every stage, as ATen ops that a dispatch mode sees one by one."""
        return interpret(gm, example_inputs, self._before_autograd(gm))

    def repair_exported(self, program: ExportedProgram) -> ExportedProgram:
        review = Review(self.policy)
        repaired = export.run(program, review)
        self.publish(review)
        return repaired

    def repairs_backward(self, backward: GraphModule, graphs: CapturedGraphs) -> bool:
        review = Review(dataclasses.replace(self.policy, examine=None))
        forward.run(_copy_of(backward), graphs.dialect, review)
        is_repaired = bool(review.changes and review.findings)  # An exact fusion is a change too.
        if not is_repaired:  # No finished graph will hold it, so what is only reported is reported now.
            self.publish(review)
        return is_repaired

    def reset(self) -> None:
        while self._inductors:
            self._inductors.pop().reset()

    def _before_autograd(self, gm: GraphModule) -> JointStage:
        review = Review(self.policy)
        self.note_absence(review)
        forward.run(gm, Forward(gm.graph), review)
        kernel.run(gm, review)
        self._finish(review)
        return JointStage(gm, review)

    def _finish(self, review: Review) -> None:
        guards.install(review.samples)
        self.publish(review)


def _copy_of(gm: GraphModule) -> GraphModule:
    """It has graphs and subgraphs of its own, and shares all else."""
    twin = GraphModule(gm, copy.deepcopy(gm.graph))
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy_of(child))
    return twin


def _compile_with_joint_stage(
    inductor: Inductor, gm: GraphModule, example_inputs: Sequence[Any], stage: JointStage
) -> Callable[..., Any]:
    """A warm cache skips the stage, so its findings are kept in a record.

    If it reads the data of inputs, a record cannot speak for it. It then runs first, and its changes join the key.
    """
    key = cache.key(gm, stage)
    record = cache.load(key)
    if not inductor.runs_joint_passes or (record is not None and record.reads_data):
        stage.run_alone(gm, example_inputs)
        if stage.review.changes and not inductor.runs_joint_passes:  # As under `mode="lite"`.
            inductor.enable_joint_hook()
    compiled = inductor.compile(gm, example_inputs, stage, cache.key_after(key, stage))

    if not stage.has_run and record is not None:
        record.add_to(stage.review)
        return compiled
    if not stage.has_run:
        stage.run_alone(gm, example_inputs)
        if stage.has_read_data:
            compiled = inductor.compile(gm, example_inputs, stage, cache.key_after(key, stage))
    cache.save(key, stage)
    return compiled
