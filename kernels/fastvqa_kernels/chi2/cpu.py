"""The χ² solver on the C++ kernel."""

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import cpu


def _operands(
    points: Tensor, mask: Tensor | None, radius: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return (
        points.float().contiguous(),
        contiguous_or_none(mask),
        None if radius is None else radius.double().contiguous(),
    )


def solve(
    points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool,
    weights: Tensor, value: Tensor, gain: Tensor,
) -> None:  # fmt: skip
    cpu.chi2_solve.default(*_operands(points, mask, radius), fixed_radius, project, weights, value, gain)


def weights(points: Tensor, mask: Tensor | None, radius: Tensor | None, fixed_radius: float, project: bool) -> Tensor:
    points, mask, radius = _operands(points, mask, radius)
    out = torch.empty_like(points)
    cpu.chi2_solve.default(points, mask, radius, fixed_radius, project, out)
    return out
