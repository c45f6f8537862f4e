"""Cache keys, and the joint stage's findings, which a warm AOTAutograd cache would otherwise hide.

The other stages run before any cache lookup, and their repairs are part of the graph that Inductor hashes.
"""

import dataclasses
import hashlib
import importlib
import inspect
import json
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fixed_inductor.lowering.layouts import declared_layouts
from fixed_inductor.passes.adapters.inductor import cache_dir, is_autocasting
from fixed_inductor.passes.review import Finding, Gap, Policy, Review
from fixed_inductor.passes.stages.joint import JointStage
from fixed_inductor.patterns.location import user_frames

_PACKAGES = ("fixed_inductor", "fixed_inductor.passes", "fixed_inductor.patterns", "fixed_inductor.lowering")
# A launch names its kernel by places in a table that grows with each trace. Inductor hashes the kernel's source.
_SIDE_TABLE_INDEX = re.compile(r"\b(kernel|constant_args)_idx: \d+")


def key(gm: GraphModule, stage: JointStage) -> str:
    """Differs whenever the joint stage could act differently on a graph that Inductor takes for the same."""
    parts = [source_digest(), *_settings(stage.review.policy)]
    if stage.lines:
        parts += [torch.__version__, torch.is_grad_enabled(), is_autocasting(), stage.unrepaired]
        parts += sorted(f"{op}{dict(flags)}" for op, flags in declared_layouts().items())
        parts += [*_program(gm), *(_evidence(*found) for found in stage.inputs if found)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def key_after(key: str, stage: JointStage) -> str:
    """The key of the compiled code, once the stage has run and may have read data."""
    return hashlib.sha256(repr((key, stage.review.changes)).encode()).hexdigest() if stage.has_read_data else key


@cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted(Path(inspect.getfile(importlib.import_module(package))).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Record:
    findings: list[Finding]
    gaps: list[Gap]
    reads_data: bool

    def add_to(self, review: Review) -> None:
        review.matches += [(finding, None) for finding in self.findings]
        review.gaps += self.gaps


def save(key: str, stage: JointStage) -> None:
    record = dataclasses.asdict(Record(stage.review.findings, stage.review.gaps, stage.has_read_data))
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(record, file)
        os.replace(file.name, path)
    except OSError:
        pass  # The next process traces the joint graph again.


def load(key: str) -> Record | None:
    """None if there is no sound record."""
    try:
        record = json.loads(_path(key).read_text())
        findings, gaps = [Finding(**item) for item in record["findings"]], [Gap(**item) for item in record["gaps"]]
        return Record(findings, gaps, record["reads_data"])
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _path(key: str) -> Path:
    return Path(cache_dir(), "fixed_inductor", f"{key}.json")


def _settings(policy: Policy) -> Iterator[Any]:
    yield policy.is_trial
    for rule in policy.rules:
        yield rule.name, rule.name in policy.fixing
        if not type(rule).__module__.startswith("fixed_inductor."):
            yield _module_source(type(rule))


def _module_source(cls: type) -> str:
    try:
        return Path(inspect.getfile(cls)).read_text()
    except (OSError, TypeError):
        return os.urandom(16).hex()  # Code that cannot be read is never taken for unchanged.


def _program(gm: GraphModule) -> Iterator[Any]:
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            example = node.meta.get("example_value")
            layout = (example.dtype, example.shape, example.device) if isinstance(example, torch.Tensor) else None
            frames = [(frame, frame.ignored_rules) for frame in user_frames(node.meta.get("stack_trace"))]
            code = _SIDE_TABLE_INDEX.sub("", node.format_node() or "")
            yield code, layout, getattr(example, "requires_grad", None), frames


def _evidence(name: str, data: Any) -> Any:
    """What rules may read from an input besides its type and its data: its name, and the code of its class."""
    if is_traceable_wrapper_subclass(data):
        inner = [_evidence(attribute, getattr(data, attribute)) for attribute in data.__tensor_flatten__()[0]]
        return name, _module_source(type(data)), inner
    return name
