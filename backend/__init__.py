"""A torch.compile backend that finds and repairs silent defects in low-precision and quantized code."""

import sys

from fixed_inductor.backend import DefectError, DefectWarning, FixedInductor, fixed_inductor
from fixed_inductor.exporting import repair_exported
from fixed_inductor.measure.comparison import Measurement, Verification
from fixed_inductor.measure.sanitizer.session import diagnose
from fixed_inductor.measure.scanning import ScanResult, scan
from fixed_inductor.measure.verification import verify
from fixed_inductor.passes.review import Finding, Gap

# Pickles of format 1 name the modules that their classes had then.
sys.modules[f"{__name__}.scanning"] = sys.modules[ScanResult.__module__]
sys.modules[f"{__name__}.comparison"] = sys.modules[Verification.__module__]

__all__ = [
    "DefectError",
    "DefectWarning",
    "Finding",
    "FixedInductor",
    "Gap",
    "Measurement",
    "ScanResult",
    "Verification",
    "diagnose",
    "fixed_inductor",
    "repair_exported",
    "scan",
    "verify",
]
