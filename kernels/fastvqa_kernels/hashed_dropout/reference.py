"""Hashed dropout in plain PyTorch."""

from torch import Tensor

from .._core import noise


def dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    """Zero each entry of the matrix x with probability p, by a hash of the seed and its place, and rescale the rest."""
    return x * noise.keep_mask(seed, x.shape[0], x.shape[1], p) / (1 - p)
