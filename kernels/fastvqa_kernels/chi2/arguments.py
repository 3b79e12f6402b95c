"""Checks of what every reweighting takes: rows of values, a mask, and one setting for each row."""

import torch
from torch import Tensor


def check_rows(name: str, x: Tensor, mask: Tensor | None) -> None:
    if x.dim() == 0 or not x.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor of shape [..., N], got {x.dtype} {list(x.shape)}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape not in (x.shape, x.shape[-1:])):
        raise ValueError(f"mask must be boolean with shape {list(x.shape)}, got {mask.dtype} {list(mask.shape)}")


def check_per_row(name: str, setting: Tensor, x: Tensor) -> None:
    if setting.dim() and setting.shape != x.shape[:-1]:
        raise ValueError(f"{name} must be a number or have shape {list(x.shape[:-1])}, got {list(setting.shape)}")
