"""Checks and conversions of the arguments that the margin operators share."""

import math

import torch
from torch import Tensor

from .._core.dtensors import full_parameter
from ..cross_entropy.rows import MAX_MARGIN


def check_kind(kind: str, sub_centers: int = 1) -> None:
    """Refuse an unknown kind of margin, or a number of sub-centres that is not a positive integer."""
    if kind not in ("arc", "cos"):
        raise ValueError(f"kind must be 'arc' or 'cos', got {kind!r}")
    if not isinstance(sub_centers, int) or sub_centers < 1:
        raise ValueError(f"sub_centers must be a whole number of at least 1, got {sub_centers!r}")


def check_radians(name: str, margin: float | Tensor | None) -> None:
    """Refuse a number beyond ±π, which can only be a margin in degrees.

    The kernels check a tensor's values, since reading them here would make the host wait for a GPU.
    """
    if margin is None or isinstance(margin, Tensor):
        return
    if abs(margin) > MAX_MARGIN:
        raise ValueError(
            f"{name} is in radians and at most π, got {margin}. If those are degrees, pass {math.radians(margin):.4f}."
        )


def split_number(value: float | Tensor, device: torch.device) -> tuple[Tensor | None, float]:
    """Return (None, value) for a number and (value, 0.0) for a tensor, which is how `LossArgs` holds such an option.

    A tensor is made floating-point and gathered if it is sharded. A 0-d one is also moved to the device.
    """
    if not isinstance(value, Tensor):
        return None, float(value)
    if not value.is_floating_point():
        value = value.float()
    value = full_parameter(value)
    if value.dim() == 0:
        value = value.to(device)
    return value, 0.0


def split_scalar(name: str, value: float | Tensor, device: torch.device) -> tuple[Tensor | None, float]:
    """Return `split_number` of an option that must be a single value. A tensor comes back as 0-d."""
    if isinstance(value, Tensor) and value.dim() > 0:
        if value.numel() != 1:
            raise ValueError(f"{name} must be a number or a 0-d tensor, got shape {list(value.shape)}")
        value = full_parameter(value).reshape(())
    return split_number(value, device)
