"""The χ² operators. The ball is w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius, along the last axis."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core import shortcut
from .._core.arguments import wants_gradient
from .._core.backends import backend_module, choose_backend
from .._core.registration import Gradients, Saved, is_traced, operator, register_derivatives
from . import cpu, reference
from .arguments import check_per_row, checked_rows
from .radius import radius_on_device


def _new_solution(points: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, entries = points.shape
    weights = points.new_empty(rows, entries, dtype=torch.float32)
    return weights, weights.new_empty(rows), weights.new_empty(rows, dtype=torch.float64)


@operator(_new_solution)
def _chi2_solve(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, their product with the points, and the gain in w = 1/k + gain·(x − mean)."""
    solution = _new_solution(points)
    backend_module("chi2", backend).solve(points, mask, radius, fixed_radius, project, *solution)
    return solution


def _through_weights(weights: Tensor, gain: Tensor, d_weights: Tensor, project: bool) -> tuple[Tensor, Tensor]:
    """The gradients of the points and of the slack Σw² − 1/k, which the radius sets."""
    support = weights > 0
    count = support.sum(1, keepdim=True).clamp(min=1)
    g, w = (torch.where(support, t.double(), 0) for t in (d_weights, weights))
    g, offset = ((t - t.sum(1, keepdim=True) / count) * support for t in (g, w))
    slack = offset.square().sum(1)
    on_surface = (slack > 0) & (gain < 1) if project else slack > 0
    along = torch.where(on_surface, (g * offset).sum(1) / slack, 0)
    return (gain[:, None] * (g - offset * along[:, None])).float(), along / 2


def _backward(saved: Saved, d_weights: Tensor | None, d_value: Tensor | None) -> Gradients:
    weights, gain, mask = saved.weights, saved.gain, saved.mask
    d_points: Any = None if d_value is None else weights * d_value.unsqueeze(1)
    d_slack: Any = 0
    if d_weights is not None:
        through_weights, d_slack = _through_weights(weights, gain, d_weights, saved.project)
        d_points = through_weights if d_points is None else d_points + through_weights
    if "radius" not in saved.needs:
        return {"points": d_points}
    if d_value is not None:
        d_slack = d_slack + torch.where(gain > 0, d_value / (2 * gain), 0)
    entries = max(weights.shape[1], 1) if mask is None else mask.sum(1).clamp(min=1)
    return {"points": d_points, "radius": d_slack / entries}


def _reference(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, *_: str
) -> tuple[Tensor, Tensor]:
    """The weights and their product with the points, in float64."""
    radii, exact = radius_on_device(points, radius, fixed_radius)[:, None], points.double()
    weights = reference.weights(exact, radii, mask, project) if points.shape[1] else exact.clone()
    return weights, (weights * (exact if mask is None else exact.masked_fill(~mask, 0))).sum(1)


register_derivatives(_chi2_solve, _backward, _reference, outputs=("weights", "_", "gain"), results=2)


def _solve(
    name: str, x: Tensor, radius: float | Tensor, mask: Tensor | None, dim: int | None, project: bool, summed: bool
) -> Tensor:
    """The weights or, if `summed`, their product with x. On a GPU, only views are made before the kernel."""
    x, mask = checked_rows(name, x, mask, dim)
    if isinstance(radius, Tensor):
        check_per_row("radius", radius, x)
        radii, fixed = radius.to(x.device).expand(x.shape[:-1]).reshape(-1), 0.0
    elif radius >= 0:
        radii, fixed = None, float(radius)
    else:
        raise ValueError(f"radius must be at least 0, got {radius}")
    backend, axes = choose_backend(x, mask, has_cuda=True), x.dim()
    points = x if axes == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    mask = None if mask is None else mask.expand(x.shape).reshape(points.shape)

    if backend == "reference":
        result = _reference(points, radii, mask, fixed, project)[1 if summed else 0]
        result = result.to(torch.promote_types(x.dtype, torch.float32))
    elif backend == "cpu" and not (summed or is_traced(x) or wants_gradient(x, radii)):
        # The solver takes microseconds, so a plain call for the weights makes nothing that only autograd needs.
        result = cpu.weights(points, mask, radii, fixed, project)
    else:
        result = _chi2_solve(points, radii, mask, fixed, project, backend)[1 if summed else 0]
    if axes != 2:
        result = result.view(size=x.shape[:-1] if summed else x.shape)
    return result if summed or dim is None else result.movedim(-1, dim)


def chi2_dro_weights(
    losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """The w in the ball that maximises w·losses. `dim` is as for `chi2_dro_loss`."""
    return _solve("losses", losses, radius, mask, dim, project=False, summed=False)


def chi2_dro_loss(
    losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """The largest w·losses over the ball, [...]. Its gradient is w.

    `dim` is the axis of the samples. Without it that is the last, and a column such as [B, 1] is refused.
    """

    def usual_route(losses: Tensor) -> Tensor:
        return _solve("losses", losses, radius, mask, dim, project=False, summed=True)

    is_basic = mask is None and dim in (None, -1) and type(radius) in (float, int)
    if is_basic and (small := shortcut.small_operator("small_chi2_loss", losses)):
        loss, weights = small(losses, radius)
        if loss is not None:
            return shortcut.with_gradient(loss, losses, lambda grad: weights * grad.unsqueeze(-1), usual_route)
    return usual_route(losses)


def chi2_project(
    point: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """The w in the ball that is nearest to point. `dim` is as for `chi2_dro_loss`."""
    return _solve("point", point, radius, mask, dim, project=True, summed=False)


class Chi2DROLoss(nn.Module):
    """Replaces the mean of per-sample losses by their worst case within a χ² ball."""

    def __init__(self, radius: float, *, dim: int | None = None) -> None:
        super().__init__()
        if not radius >= 0:
            raise ValueError(f"radius must be at least 0, got {radius}")
        self.radius = radius
        self.dim = dim

    def forward(self, losses: Tensor, mask: Tensor | None = None) -> Tensor:
        return chi2_dro_loss(losses, self.radius, mask=mask, dim=self.dim)

    def extra_repr(self) -> str:
        return f"radius={self.radius}" + ("" if self.dim is None else f", dim={self.dim}")
