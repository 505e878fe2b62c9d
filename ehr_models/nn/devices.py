"""Whether the GPUs that PyTorch counts can be used."""

import torch


def cuda_problem() -> str:
    """A sentence on why CUDA cannot start, or nothing. It takes no memory on the cards."""
    try:
        torch.cuda.init()
        major, minor = min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    except (RuntimeError, AssertionError, ValueError) as error:  # a driver's fault, a build without CUDA, no card
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") + "."
    built = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    if 10 * major + minor < min(built, default=0):
        return f"This build of PyTorch has no kernels for a card of compute capability {major}.{minor}."
    return ""
