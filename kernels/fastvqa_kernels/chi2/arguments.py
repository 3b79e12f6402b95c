"""Checks of what every reweighting takes: rows of samples, a mask, and one setting for each row."""

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy


def checked_rows(name: str, x: Tensor, mask: Tensor | None, dim: int | None) -> tuple[Tensor, Tensor | None]:
    """Check x and its mask, and return both with the samples along the last axis.

    Args:
        name: What error messages call x.
        x: The samples.
        mask: True at the samples that count. It has x's shape, or one entry for each sample of a row.
        dim: The axis of the samples. None means the last, and then a column such as [B, 1] is refused.
    """
    shape = x.shape
    if not shape or not x.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor of shape [..., N], got {x.dtype} {list(shape)}")
    if dim is None:
        if sizes_satisfy(shape[-1] == 1) and x.numel() > 1:
            raise ValueError(
                f"{name} has shape {list(shape)}, so each entry would be weighed against itself alone. "
                f"Pass {name}.squeeze(-1), or dim=-1 if each row really has one sample."
            )
        dim = -1
    elif not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be an axis of {name}, whose shape is {list(shape)}, got {dim}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape not in (shape, (shape[dim],))):
        raise ValueError(f"mask must be boolean with shape {list(shape)}, got {mask.dtype} {list(mask.shape)}")
    if dim == -1:
        return x, mask
    if mask is not None and mask.dim() > 1:
        mask = mask.movedim(dim, -1)
    return x.movedim(dim, -1), mask


def check_per_row(name: str, setting: Tensor, x: Tensor) -> None:
    """Refuse a setting that is neither 0-d nor one value for each row of x [..., N]."""
    if setting.dim() and setting.shape != x.shape[:-1]:
        raise ValueError(f"{name} must be a number or have shape {list(x.shape[:-1])}, got {list(setting.shape)}")
