"""The contrastive term in plain PyTorch."""

import torch
from torch import Tensor

from .._core.products import to_full_precision, without_autocast


def kinds_of_pair(label: Tensor) -> tuple[Tensor, Tensor]:
    """Which pairs have the same label, each row with itself included, and which have different ones."""
    both, equal = (label >= 0)[:, None] & (label >= 0), label[:, None] == label
    return both & equal, both & ~equal


def lengths(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return torch.where(norm == 0, 1, norm)


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    (x,) = to_full_precision(x)
    with without_autocast(x):
        unit = x / lengths(x)
        cosine = unit @ unit.T
    same, different = kinds_of_pair(label)
    contrast = different.any()
    apart = torch.where(contrast, (cosine.exp() * different).sum(), 1).log()
    return contrast * (apart - (cosine * same).sum() / same.sum().clamp_min(1))
