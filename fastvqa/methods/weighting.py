"""How a member of an ensemble weighs the losses of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk


class LossWeighting(nn.Module):
    """Reduces each member's per-sample losses to the one it trains on."""

    strength: Tensor

    def __init__(self, kind: str, strength: Sequence[float], kl_gradient: bool = True) -> None:
        super().__init__()
        self.kind, self.kl_gradient = kind, kl_gradient
        self.register_buffer("strength", torch.tensor(strength), persistent=False)

    def forward(self, losses: Tensor, labelled: Tensor) -> Tensor:  # [E, B] and [B] to [E]
        if self.kind == "chi2":
            return fk.chi2_dro_loss(losses, self.strength, mask=labelled)
        if self.kind == "kl" and self.kl_gradient:
            return fk.kl_dro_loss(losses, self.strength, mask=labelled)
        if self.kind == "kl":
            tilted = (losses.detach() / self.strength[:, None]).masked_fill(~labelled, torch.finfo(losses.dtype).min)
            return (tilted.softmax(1) * losses).sum(1)
        return fk.chi2_dro_loss(losses, 0.0, mask=labelled)  # a ball of radius 0 gives the mean, in one launch
