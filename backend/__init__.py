"""A torch.compile backend that finds and repairs silent defects in low-precision and quantized code."""

from fixed_inductor.backend import DefectError, DefectWarning, FixedInductor, fixed_inductor
from fixed_inductor.comparison import Measurement, Verification
from fixed_inductor.exporting import repair_exported
from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.scanning import ScanResult, scan
from fixed_inductor.verification import verify

__all__ = [
    "DefectError",
    "DefectWarning",
    "Finding",
    "FixedInductor",
    "Gap",
    "Measurement",
    "ScanResult",
    "Verification",
    "fixed_inductor",
    "repair_exported",
    "scan",
    "verify",
]
