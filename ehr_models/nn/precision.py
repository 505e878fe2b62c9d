"""Training may multiply in bfloat16. Weights, Adam's averages and predictions are always in single precision."""

import torch


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 itself. Emulated, it is slower than single precision."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()
