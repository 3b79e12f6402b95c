"""The radius as one checked float64 per row, with no host synchronisation."""

import torch
from torch import Tensor

from .._core.arguments import assert_all


def radius_on_device(points: Tensor, radius: Tensor | None, fixed_radius: float) -> Tensor:
    if radius is None:
        return points.new_full(points.shape[:1], fixed_radius, dtype=torch.float64)
    assert_all(radius >= 0, "radius must be at least 0")
    return radius.double().contiguous()
