"""The radius of each row's χ² ball, as a tensor on the rows' device."""

import torch
from torch import Tensor

from .._core.arguments import assert_all


def radius_on_device(points: Tensor, radius: Tensor | None, fixed_radius: float) -> Tensor:
    """Return one float64 radius for each row of `points`: `radius` if it is given, and otherwise `fixed_radius`.

    A negative radius fails an assertion on the device, so the host does not wait.
    """
    if radius is None:
        return points.new_full(points.shape[:1], fixed_radius, dtype=torch.float64)
    assert_all(radius >= 0, "radius must be at least 0")
    return radius.double().contiguous()
