"""Which FP8 types exist, and where Triton can convert them."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def triton_converts(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether Triton rounds float32 straight to `dtype` on `device`, which the kernels' exact bits rest on."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        and torch.cuda.get_device_capability(device) >= (9, 0)  # On 8.9 Triton rounds twice, through float16.
    )
