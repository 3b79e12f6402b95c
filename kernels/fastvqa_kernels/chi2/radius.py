"""The radius as one checked number per row, with no host synchronisation."""

import torch
from torch import Tensor


def radius_on_device(points: Tensor, radius: Tensor | None, fixed_radius: float) -> Tensor:
    if radius is None:
        return points.new_full(points.shape[:1], fixed_radius, dtype=torch.float64)
    torch._assert_async((radius >= 0).all(), "radius must be at least 0")
    return radius
