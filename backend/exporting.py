"""The repairs, for users of `torch.export` and AOTInductor."""

from torch.export import ExportedProgram

from fixed_inductor.backend import FixedInductor, fixed_inductor


def repair_exported(program: ExportedProgram, backend: FixedInductor = fixed_inductor) -> ExportedProgram:
    """Returns a repaired copy of `program`, which shares its weights. Call it before `run_decompositions`.

    `backend` gives the settings, and collects the findings.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, got {type(program).__name__}")
    if not isinstance(backend, FixedInductor):
        raise TypeError(f"backend must be a FixedInductor, got {type(backend).__name__}")
    return backend._pipeline.repair_exported(program)
