"""The χ² solver in plain PyTorch.

The ball of a row with n entries is w ≥ 0, Σw = 1, mean((n·w − 1)²) ≤ radius. The solver finds the w in it that
maximises w·x or, as a projection, that is nearest to x.

The "support" is the k entries whose weight is positive, which are the k largest of x. On it, the answer is
w = 1/k + gain·(x − mean), where the mean is over the support. A sort finds the support.
"""

import torch
from torch import Tensor


def _gain(k: Tensor, spread: Tensor, n: Tensor, radius: Tensor, project: bool) -> Tensor:
    """Return the gain at which w touches the ball's surface, for a support of k entries.

    `spread` is Σ(x − mean)² over the support. A projection's gain stops at 1, since it moves no further than x itself.
    """
    slack = (radius.clamp(max=n) * k - (n - k)) / (n * k)  # the largest Σw² − 1/k that the ball allows
    can_move = (spread > 0) & (slack > 0)
    # The 1s keep NaN out of the gradient of the rows that cannot move.
    gain = (torch.where(can_move, slack, 1) / torch.where(can_move, spread, 1)).sqrt() * can_move
    if project:
        return torch.where((spread <= 0) & (slack > 0), 1, gain.clamp(max=1))
    return gain


def _support(x: Tensor, is_valid: Tensor, n: Tensor, radius: Tensor, project: bool) -> Tensor:
    """Return the support's mask: the longest run of largest entries whose last weight would still be positive."""
    descending = x.masked_fill(~is_valid, -torch.inf).sort(descending=True).values
    k = torch.arange(1, x.shape[1] + 1, device=x.device).double()  # every possible size of the support
    mean = descending.cumsum(1) / k
    spread = descending.square().cumsum(1) - k * mean.square()
    last_weight = 1 / k + _gain(k, spread, n, radius, project) * (descending - mean)
    is_feasible = (k <= n) & (last_weight > 0)
    lowest = descending.masked_fill(~is_feasible, 0).amin(1, keepdim=True)
    return is_valid & (x >= lowest)


def weights(points: Tensor, radius: Tensor, mask: Tensor | None, project: bool) -> Tensor:
    """Return the weights [rows, N], for float64 points [rows, N] with N > 0 and a radius [rows, 1].

    An entry outside the mask gets 0. The other entries of a row get NaN if any of them is not finite.
    """
    if mask is None:
        mask = torch.ones_like(points, dtype=torch.bool)
    row_is_broken = (mask & ~points.isfinite()).any(1, keepdim=True)
    is_valid = mask & ~row_is_broken
    n = is_valid.sum(1, keepdim=True).clamp(min=1).double()
    largest = points.detach().masked_fill(~is_valid, -torch.inf).amax(1, keepdim=True)
    x = torch.where(is_valid, points - largest, 0)  # which makes ties exact zeros, and bounds the cancellation

    with torch.no_grad():
        support = _support(x, is_valid, n, radius, project)
    k = support.sum(1, keepdim=True).clamp(min=1).double()
    mean = (x * support).sum(1, keepdim=True) / k
    centred = (x - mean) * support
    spread = centred.square().sum(1, keepdim=True)
    w = support / k + _gain(k, spread, n, radius, project) * centred
    w = w.clamp(min=0)  # rounding may leave the support's last weight just below 0
    return w.masked_fill(mask & row_is_broken, torch.nan)
