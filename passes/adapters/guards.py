"""Makes Dynamo compile again when the data that a verdict rests on has changed its answer."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch.utils.weak import WeakIdKeyDictionary

from fixed_inductor.patterns.analysis.samples import Sample

# One weight may meet new partners in every call. This many are remembered.
_PLACES = 1024


def install(samples: Mapping[Sample, Hashable]) -> None:
    """Guards the frame being compiled on each sample that asked for it."""
    for sample, answer in samples.items():
        if sample.is_guarded:
            install_guard(GlobalStateSource().make_guard(_Guard(sample, answer).builder()))


class _Guard:
    """Asks again only about tensors that it has not seen, or that were written since. Otherwise it reads no data."""

    def __init__(self, sample: Sample, answer: Hashable) -> None:
        self._sample, self._answer = sample, answer
        #: By the first tensor's storage, then by where all tensors start: their storages, versions and verdict.
        self._seen = WeakIdKeyDictionary()

    def builder(self) -> Any:
        def SAMPLE_MATCH(builder: Any, guard: Any) -> None:  # Dynamo lists guards by such names.
            code = [f"___fixed_inductor_verdict_holds({', '.join(self._sample.names)})"]
            scope = {**_get_closure_vars(), "___fixed_inductor_verdict_holds": self}
            builder.add_python_lambda_leaf_guard_to_root(code, code, closure_vars=scope)

        return SAMPLE_MATCH

    def __call__(self, *tensors: Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            storages = [tensor.untyped_storage() for tensor in tensors]
            place = tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)
            versions = [None if tensor.is_inference() else tensor._version for tensor in tensors]
            seen = self._seen.setdefault(storages[0], {})
            references, known, holds = seen.get(place, ((), None, False))
            if known != versions or any(x() is not y for x, y in zip(references, storages, strict=True)):
                holds = self._sample.ask(*(x.as_subclass(Tensor).detach() for x in tensors)) == self._answer
                if len(seen) >= _PLACES:
                    seen.clear()
                seen[place] = list(map(weakref.ref, storages)), versions, holds
        return bool(holds)
