"""The χ² ball in plain PyTorch: a sort finds the support, on which the answer has a closed form."""

import torch
from torch import Tensor


def _gain(count: Tensor, spread: Tensor, n: Tensor, radius: Tensor, project: bool) -> Tensor:
    """w = 1/count + gain·(x − mean) touches the ball's surface. A projection moves no further than x itself."""
    slack = (radius.clamp(max=n) * count - (n - count)) / (n * count)
    moves = (spread > 0) & (slack > 0)
    gain = (torch.where(moves, slack, 1) / torch.where(moves, spread, 1)).sqrt() * moves
    return torch.where((spread <= 0) & (slack > 0), 1, gain.clamp(max=1)) if project else gain


def weights(points: Tensor, radius: Tensor, mask: Tensor | None, project: bool) -> Tensor:
    """For points [rows, N] with N > 0 and radius [rows, 1], in float64."""
    mask = torch.ones_like(points, dtype=torch.bool) if mask is None else mask
    broken = (mask & ~points.isfinite()).any(1, keepdim=True)
    counts = mask & ~broken
    n = counts.sum(1, keepdim=True).clamp(min=1).double()
    top = points.detach().masked_fill(~counts, -torch.inf).amax(1, keepdim=True)
    x = torch.where(counts, points - top, 0)

    with torch.no_grad():  # the support is the longest run of largest entries whose last weight is positive
        falling = x.masked_fill(~counts, -torch.inf).sort(descending=True).values
        k = torch.arange(1, x.shape[1] + 1, device=x.device).double()
        mean = falling.cumsum(1) / k
        gain = _gain(k, falling.square().cumsum(1) - k * mean.square(), n, radius, project)
        positive = (k <= n) & (1 / k + gain * (falling - mean) > 0)
        support = counts & (x >= falling.masked_fill(~positive, 0).amin(1, keepdim=True))

    count = support.sum(1, keepdim=True).clamp(min=1).double()
    centred = (x - (x * support).sum(1, keepdim=True) / count) * support
    w = support / count + _gain(count, centred.square().sum(1, keepdim=True), n, radius, project) * centred
    w = w.clamp(min=0)  # rounding may leave the last weight of the support just below
    return w.masked_fill(mask & broken, torch.nan)
