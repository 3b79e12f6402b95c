"""A CPU's dropout in plain PyTorch."""

from torch import Tensor

from .._core import noise


def dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return x * noise.keep_mask(seed, x.shape[0], x.shape[1], p) / (1 - p)
