from pathlib import Path

from kernel_stage.survey import survey


def test_liger_kernel():
    """The softmax kernels sum `dy * y` in the inputs' dtype. Each hit is there twice: for CUDA and for Ascend."""
    count, defects, unreadable = survey("liger_kernel")
    assert count == 197 and not unreadable
    assert sorted((Path(defect.location.filename).name, defect.location.lineno) for _, defect in defects) == [
        ("softmax.py", 80),
        ("softmax.py", 169),
        ("sparsemax.py", 102),
        ("sparsemax.py", 245),
    ]
    assert not any(defect.doubt for _, defect in defects)


def test_torchao():
    assert survey("torchao") == (102, [], [])
