"""A torch.compile backend that finds and repairs silent defects in low-precision and quantized code."""

from fixed_inductor.backend import DefectError, DefectWarning, FixedInductor, fixed_inductor
from fixed_inductor.exporting import repair_exported
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.scanning import ScanResult, scan

__all__ = [
    "DefectError",
    "DefectWarning",
    "Finding",
    "FixedInductor",
    "Gap",
    "ScanResult",
    "fixed_inductor",
    "repair_exported",
    "scan",
]
