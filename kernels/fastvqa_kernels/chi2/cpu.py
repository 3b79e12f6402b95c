"""The χ² solver on the C++ kernel. op.py describes its arguments and results."""

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import cpu


def _operands(
    points: Tensor, mask: Tensor | None, radius: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the three as the kernel reads them: contiguous, with the points in float32 and the radius in float64."""
    if radius is not None:
        radius = radius.double().contiguous()
    return points.float().contiguous(), contiguous_or_none(mask), radius


def solve(
    points: Tensor,
    mask: Tensor | None,
    radius: Tensor | None,
    fixed_radius: float,
    project: bool,
    weights: Tensor,
    value: Tensor,
    gain: Tensor,
) -> None:
    """Solve each row of `points` [rows, N], and fill `weights` [rows, N], `value` [rows] and `gain` [rows]."""
    points, mask, radius = _operands(points, mask, radius)
    cpu.chi2_solve.default(
        points, mask,
        radius, fixed_radius, project,
        weights, value, gain,  # written
    )  # fmt: skip


def solve_weights(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool
) -> Tensor:
    """Solve each row of `points` [rows, N], and return only the weights."""
    points, mask, radius = _operands(points, mask, radius)
    weights = torch.empty_like(points)
    cpu.chi2_solve.default(points, mask, radius, fixed_radius, project, weights)
    return weights
