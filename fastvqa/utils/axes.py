"""Principal components of standardised rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastvqa.utils.deviation import floor_deviation


class Axes(NamedTuple):
    centre: Tensor  # [D]
    scale: Tensor  # [D], which gives each channel a variance of 1, unless it is nearly constant
    axes: Tensor  # [D, count]
    variances: Tensor  # [count], along each
    total: Tensor  # the variance in all directions


def principal_axes(rows: Tensor, count: int) -> Axes:
    """`count` is at most the rows' number and width. The solver draws from torch's generator."""
    centre = rows.mean(0)
    deviation = (rows - centre).square().mean(0).sqrt()
    scale = 1 / floor_deviation(deviation, epsilon=1e-6)
    standardised = (rows - centre) * scale
    _, singular, axes = torch.svd_lowrank(standardised, min(count + 16, *rows.shape), niter=4)
    variances, total = singular[:count].square() / len(rows), standardised.square().sum() / len(rows)
    return Axes(centre, scale, axes[:, :count].contiguous(), variances, total)
