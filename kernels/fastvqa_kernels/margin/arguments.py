"""Checks the arguments that the margin operators share."""

import math

import torch
from torch import Tensor

from .._core.dtensors import full_parameter
from ..cross_entropy.rows import MAX_MARGIN


def check_kind(kind: str, sub_centers: int = 1) -> None:
    if kind not in ("arc", "cos"):
        raise ValueError(f"kind must be 'arc' or 'cos', got {kind!r}")
    if not isinstance(sub_centers, int) or sub_centers < 1:
        raise ValueError(f"sub_centers must be a whole number of at least 1, got {sub_centers!r}")


def check_radians(name: str, margin: float | Tensor | None) -> None:
    """The kernels check a tensor's values, since reading them here would make the host wait for a GPU."""
    if margin is not None and not isinstance(margin, Tensor) and abs(margin) > MAX_MARGIN:
        raise ValueError(
            f"{name} is in radians and at most π, got {margin}. If those are degrees, pass {math.radians(margin):.4f}."
        )


def split_number(value: float | Tensor, device: torch.device) -> tuple[Tensor | None, float]:
    """An argument that is a number or a tensor, as `LossArgs` holds it. A 0-d tensor may be on any device."""
    if not isinstance(value, Tensor):
        return None, float(value)
    value = full_parameter(value if value.is_floating_point() else value.float())
    return value.to(device) if value.dim() == 0 else value, 0.0


def split_scalar(name: str, value: float | Tensor, device: torch.device) -> tuple[Tensor | None, float]:
    if isinstance(value, Tensor) and value.dim():
        if value.numel() != 1:
            raise ValueError(f"{name} must be a number or a 0-d tensor, got shape {list(value.shape)}")
        value = full_parameter(value).reshape(())
    return split_number(value, device)
