"""Principal component analysis of rows whose channels are first standardised."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastvqa.utils.deviation import floor_deviation

_OVERSAMPLING = 16  # further axes, which make the randomised solver's leading ones more exact


class Axes(NamedTuple):
    """The leading principal axes of some rows. `(row - centre) * scale @ axes` gives a row's coordinates on them."""

    centre: Tensor  # [D]
    scale: Tensor  # [D], which gives each channel a variance of 1, unless it is nearly constant
    axes: Tensor  # [D, count]
    variances: Tensor  # [count], along each axis
    total: Tensor  # the sum of the variances in all D directions


def principal_axes(rows: Tensor, count: int) -> Axes:
    """Return the `count` leading axes of `rows`, [N, D]. `count` is at most N and D.

    The solver is randomised, and draws from torch's global generator.
    """
    centre = rows.mean(0)
    deviation = (rows - centre).square().mean(0).sqrt()
    scale = 1 / floor_deviation(deviation, epsilon=1e-6)
    standardised = (rows - centre) * scale
    _, singular_values, axes = torch.svd_lowrank(standardised, min(count + _OVERSAMPLING, *rows.shape), niter=4)
    variances = singular_values[:count].square() / len(rows)
    total = standardised.square().sum() / len(rows)
    return Axes(centre, scale, axes[:, :count].contiguous(), variances, total)
