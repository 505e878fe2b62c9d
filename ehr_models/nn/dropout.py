"""Dropout that is quick on a CPU, where PyTorch's own takes longer to draw its mask than a layer takes to multiply."""

import torch
from torch import Tensor, nn

LEVELS = 2**16


class Dropout(nn.Dropout):
    """One 64-bit random number serves four entries, so `p` is rounded to a multiple of 1 / 65,536."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.p and inputs.is_cpu):
            return super().forward(inputs)
        dropped, size = min(round(self.p * LEVELS), LEVELS - 1), inputs.numel()
        draws = torch.empty(-(-size // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)[:size]
        kept = torch.ge(draws, dropped - LEVELS // 2, out=inputs.new_empty(size)).view(inputs.shape)
        # Scaled in the product, which bfloat16 rounds without bias; in the mask, 1 / 0.9 would always be 1.109.
        return torch.addcmul(inputs.new_zeros(()), inputs, kept, value=LEVELS / (LEVELS - dropped))
