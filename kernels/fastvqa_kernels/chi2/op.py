"""The χ² operators. The ball is w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius, along the last axis."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import dense, wants_gradient
from .._core.backends import choose, implementation
from .._core.registration import Gradients, Saved, differentiate, is_traced, operator
from . import cpu, reference
from .radius import radius_on_device


def _new_solution(points: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, n = points.shape
    return points.new_empty(rows, n), points.new_empty(rows), points.new_empty(rows, dtype=torch.float64)


@operator(_new_solution)
def _chi2_solve(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, their product with the points, and the gain in w = 1/k + gain·(x − mean)."""
    solution = _new_solution(points)
    inputs = points.contiguous(), dense(mask), dense(radius), fixed_radius, project
    implementation("chi2", backend).solve(*inputs, *solution)
    return solution


def _backward(saved: Saved, d_weights: Tensor | None, d_value: Tensor | None) -> Gradients:
    weights, gain, mask = saved.weights, saved.gain, saved.mask
    d_points, by_slack = None, torch.zeros_like(gain)  # slack = Σw² − 1/k, which the radius sets
    if d_weights is not None:
        support = weights > 0
        count = support.sum(1, keepdim=True).clamp(min=1)
        g, w = (torch.where(support, t.double(), 0) for t in (d_weights, weights))
        g, offset = ((t - t.sum(1, keepdim=True) / count) * support for t in (g, w))
        slack = offset.square().sum(1)
        on_surface = (slack > 0) & (gain < 1) if saved.project else slack > 0
        along = torch.where(on_surface, (g * offset).sum(1) / slack, 0)
        d_points, by_slack = (gain[:, None] * (g - offset * along[:, None])).float(), along / 2
    if d_value is not None:
        d_points = weights * d_value[:, None] if d_points is None else d_points + weights * d_value[:, None]
    d_radius = None
    if "radius" in saved.needs:
        if d_value is not None:
            by_slack = by_slack + torch.where(gain > 0, d_value / (2 * gain), 0)
        d_radius = by_slack / (max(weights.shape[1], 1) if mask is None else mask.sum(1).clamp(min=1))
    return {"points": d_points, "radius": d_radius}


def _reference(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, *_: str
) -> tuple[Tensor, Tensor]:
    """The weights and their product with the points, in float64."""
    radii, exact = radius_on_device(points, radius, fixed_radius)[:, None], points.double()
    weights = reference.weights(exact, radii, mask, project) if points.shape[1] else exact.clone()
    return weights, (weights * (exact if mask is None else exact.masked_fill(~mask, 0))).sum(1)


differentiate(_chi2_solve, _backward, _reference, outputs=("weights", "_", "gain"), results=2)


def _per_row(radius: Tensor, x: Tensor) -> Tensor:
    rows = x.shape[:-1]
    if radius.dim() and radius.shape != rows:
        raise ValueError(f"radius must be a number or have shape {list(rows)}, got {list(radius.shape)}")
    return radius.to(x.device, torch.float64).expand(rows).reshape(-1)


def _solve(name: str, x: Tensor, radius: float | Tensor, mask: Tensor | None, project: bool, summed: bool) -> Tensor:
    """The weights or, if `summed`, their product with x."""
    axes = x.dim()
    if axes == 0 or not x.is_floating_point():
        raise ValueError(f"{name} must be a floating-point tensor of shape [..., N], got {x.dtype} {list(x.shape)}")
    if mask is not None and (mask.dtype != torch.bool or mask.shape not in (x.shape, x.shape[-1:])):
        raise ValueError(f"mask must be boolean with shape {list(x.shape)}, got {mask.dtype} {list(mask.shape)}")
    radii, fixed = (_per_row(radius, x), 0.0) if isinstance(radius, Tensor) else (None, float(radius))
    if not fixed >= 0:
        raise ValueError(f"radius must be at least 0, got {radius}")
    backend = choose(x, mask, has_cuda=True)
    points = x if axes == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    mask = None if mask is None else mask.expand(x.shape).reshape(points.shape)

    if backend == "reference":
        found = _reference(points, radii, mask, fixed, project)[1 if summed else 0]
        found = found.to(torch.promote_types(x.dtype, torch.float32))
    elif backend == "cpu" and not (summed or is_traced(x) or wants_gradient(x, radii)):
        # The solver takes microseconds, so a plain call for the weights makes nothing that only autograd needs.
        found = cpu.weights(points.float().contiguous(), dense(mask), dense(radii), fixed, project)
    else:
        found = _chi2_solve(points.float(), radii, mask, fixed, project, backend)[1 if summed else 0]
    return found if axes == 2 else found.view(x.shape[:-1] if summed else x.shape)


def chi2_dro_weights(losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The w in the ball that maximises w·losses."""
    return _solve("losses", losses, radius, mask, project=False, summed=False)


def chi2_dro_loss(losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The largest w·losses over the ball, [...]. Its gradient is w."""
    return _solve("losses", losses, radius, mask, project=False, summed=True)


def chi2_project(point: Tensor, radius: float | Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The w in the ball that is nearest to point."""
    return _solve("point", point, radius, mask, project=True, summed=False)


class Chi2DROLoss(nn.Module):
    """Replaces the mean of per-sample losses by their worst case within a χ² ball."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        if not radius >= 0:
            raise ValueError(f"radius must be at least 0, got {radius}")
        self.radius = radius

    def forward(self, losses: Tensor, mask: Tensor | None = None) -> Tensor:
        return chi2_dro_loss(losses, self.radius, mask=mask)

    def extra_repr(self) -> str:
        return f"radius={self.radius}"
