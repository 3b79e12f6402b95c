"""The χ² solver on the C++ kernel."""

import torch
from torch import Tensor

from .._core.native import cpu


def solve(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool,
    weights: Tensor, value: Tensor, gain: Tensor,
) -> None:  # fmt: skip
    cpu.chi2_solve.default(points, mask, radius, fixed_radius, project, weights, value, gain)


def weights(points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool) -> Tensor:
    out = torch.empty_like(points)
    cpu.chi2_solve.default(points, mask, radius, fixed_radius, project, out)
    return out
