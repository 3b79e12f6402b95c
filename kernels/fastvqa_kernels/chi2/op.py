"""The χ² operators: worst-case weights and projections within a ball around the uniform weights.

The ball of a row with N entries is w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius. The "support" of a solution is its k
positive weights, and on it w = 1/k + gain·(x − mean). The "slack" is Σw² − 1/k, which the radius bounds.
"""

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


def _new_outputs(points: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, entries = points.shape
    weights = points.new_empty(rows, entries, dtype=torch.float32)
    value = weights.new_empty(rows)
    gain = weights.new_empty(rows, dtype=torch.float64)
    return weights, value, gain


@operator(_new_outputs)
def _chi2_solve(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights [rows, N], their dot product with the points (the "value") [rows], and the gain [rows].

    `radius` has one value for each row, and if it is None, all rows take `fixed_radius`. With `project` the weights
    are the ball's nearest to the points. Otherwise they maximise the value.
    """
    outputs = _new_outputs(points)
    backend_module("chi2", backend).solve(points, mask, radius, fixed_radius, project, *outputs)
    return outputs


def _centred_on_support(values: Tensor, support: Tensor, support_size: Tensor) -> Tensor:
    """Return each row's values less their mean over the support, in float64, and 0 outside it."""
    values = torch.where(support, values.double(), 0)
    return (values - values.sum(1, keepdim=True) / support_size) * support


def _backward_of_weights(weights: Tensor, gain: Tensor, d_weights: Tensor, project: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of the points and of the slack, given that of the weights.

    The weights keep their sum, so only the centred gradient counts. On the ball's surface they also keep their
    distance from the centre, so the gradient's radial part goes to the slack and not to the points.
    """
    support = weights > 0
    support_size = support.sum(1, keepdim=True).clamp(min=1)
    gradient = _centred_on_support(d_weights, support, support_size)
    offset = _centred_on_support(weights, support, support_size)  # w − 1/k
    slack = offset.square().sum(1)
    on_surface = slack > 0
    if project:  # a projection that reaches a gain of 1 lies inside the ball
        on_surface = on_surface & (gain < 1)
    radial = torch.where(on_surface, (gradient * offset).sum(1) / slack, 0)
    d_points = gain[:, None] * (gradient - offset * radial[:, None])
    return d_points.float(), radial / 2


def _backward(saved: Saved, d_weights: Tensor | None, d_value: Tensor | None) -> Gradients:
    weights = saved.weights
    gain = saved.gain
    d_points = None
    d_slack: Any = 0
    if d_value is not None:
        d_points = weights * d_value.unsqueeze(1)
    if d_weights is not None:
        from_weights, d_slack = _backward_of_weights(weights, gain, d_weights, saved.project)
        d_points = from_weights if d_points is None else d_points + from_weights
    if "radius" not in saved.needs:
        return {"points": d_points}

    if d_value is not None:
        d_slack = d_slack + torch.where(gain > 0, d_value / (2 * gain), 0)
    # The slack grows with the radius at the rate of one over the row's number of entries.
    entries = max(weights.shape[1], 1) if saved.mask is None else saved.mask.sum(1).clamp(min=1)
    return {"points": d_points, "radius": d_slack / entries}


def _reference(
    points: Tensor, radius: Tensor | None, mask: Tensor | None, fixed_radius: float, project: bool, *_: str
) -> tuple[Tensor, Tensor]:
    """Return the weights and their dot product with the points, in float64 and plain PyTorch."""
    radius = radius_on_device(points, radius, fixed_radius)[:, None]
    points = points.double()
    has_entries = points.shape[1] > 0
    weights = reference.weights(points, radius, mask, project) if has_entries else points.clone()
    if mask is not None:
        points = points.masked_fill(~mask, 0)  # an entry that is left out may be NaN
    return weights, (weights * points).sum(1)


register_derivatives(_chi2_solve, _backward, _reference, outputs=("weights", "_", "gain"), results=2)


def _solve(
    name: str,
    x: Tensor,
    radius: float | Tensor,
    mask: Tensor | None,
    dim: int | None,
    *,
    project: bool,
    return_value: bool,
) -> Tensor:
    """Check the arguments, and return the weights or, with `return_value`, their dot product with x.

    `name` is what error messages call x. On a GPU, nothing but views is made before the kernel.
    """
    x, mask = checked_rows(name, x, mask, dim)
    row_radius = None
    fixed_radius = 0.0
    if isinstance(radius, Tensor):
        check_per_row("radius", radius, x)
        row_radius = radius.to(x.device).expand(x.shape[:-1]).reshape(-1)
    elif radius >= 0:
        fixed_radius = float(radius)
    else:
        raise ValueError(f"radius must be at least 0, got {radius}")
    backend = choose_backend(x, mask, has_cuda=True)
    is_matrix = x.dim() == 2
    points = x if is_matrix else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if mask is not None:
        mask = mask.expand(x.shape).reshape(points.shape)

    wanted = 1 if return_value else 0  # its place among the outputs
    if backend == "reference":
        result = _reference(points, row_radius, mask, fixed_radius, project)[wanted]
        result = result.to(torch.promote_types(x.dtype, torch.float32))
    elif backend == "cpu" and not (return_value or is_traced(x) or wants_gradient(x, row_radius)):
        # The solver takes microseconds, so a plain call for the weights makes nothing that only autograd needs.
        result = cpu.solve_weights(points, mask, row_radius, fixed_radius, project)
    else:
        result = _chi2_solve(points, row_radius, mask, fixed_radius, project, backend)[wanted]

    if not is_matrix:
        result = result.view(size=x.shape[:-1] if return_value else x.shape)
    if dim is not None and not return_value:
        result = result.movedim(-1, dim)
    return result


def chi2_dro_weights(
    losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Find the weights w that maximise w·losses within the ball w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius.

    Args:
        losses: The samples' losses, [..., N]. A row with an entry that is not finite gives NaN.
        radius: The ball's radius, at least 0: a number, or one for each row, [...].
        mask: True at the samples that count, [..., N] or [N]. The others get the weight 0.
        dim: The axis of the samples. None means the last, and then a column such as [B, 1] is refused.

    Returns:
        The weights, in the shape of `losses` and in at least float32.

    Raises:
        ValueError: If a shape or a dtype is wrong, or a number given as the radius is negative.
    """
    return _solve("losses", losses, radius, mask, dim, project=False, return_value=False)


def chi2_dro_loss(
    losses: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Compute the largest w·losses within the ball w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius. Its gradient is w.

    While no weight is 0, that is the losses' mean + √(radius · variance).

    Args:
        losses: The samples' losses, [..., N]. A row with an entry that is not finite gives NaN.
        radius: The ball's radius, at least 0: a number, or one for each row, [...].
        mask: True at the samples that count, [..., N] or [N].
        dim: The axis of the samples. None means the last, and then a column such as [B, 1] is refused.

    Returns:
        Each row's worst-case loss, [...], in at least float32.

    Raises:
        ValueError: If a shape or a dtype is wrong, or a number given as the radius is negative.
    """

    def usual_route(losses: Tensor) -> Tensor:
        return _solve("losses", losses, radius, mask, dim, project=False, return_value=True)

    # A small eager call goes straight to C++, which returns None for whatever it does not take.
    if mask is None and dim in (None, -1) and type(radius) in (float, int):
        small_loss = shortcut.small_operator("small_chi2_loss", losses)
        if small_loss:
            loss, weights = small_loss(losses, radius)
            if loss is not None:
                return shortcut.with_gradient(loss, losses, lambda grad: weights * grad.unsqueeze(-1), usual_route)
    return usual_route(losses)


def chi2_project(
    point: Tensor, radius: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Find the weights w nearest to a point within the ball w ≥ 0, Σw = 1, mean((N·w − 1)²) ≤ radius.

    Args:
        point: What to project, [..., N]. A row with an entry that is not finite gives NaN.
        radius: The ball's radius, at least 0: a number, or one for each row, [...].
        mask: True at the entries that count, [..., N] or [N]. The others get the weight 0.
        dim: The axis of the entries. None means the last, and then a column such as [B, 1] is refused.

    Returns:
        The Euclidean projection, in the shape of `point` and in at least float32.

    Raises:
        ValueError: If a shape or a dtype is wrong, or a number given as the radius is negative.
    """
    return _solve("point", point, radius, mask, dim, project=True, return_value=False)


class Chi2DROLoss(nn.Module):
    """The module form of `chi2_dro_loss`, which replaces the mean of per-sample losses by their worst case.

    Args:
        radius: The radius of the χ² ball, at least 0. At 0 the loss is the mean.
        dim: The axis of the samples. None means the last, and then a column such as [B, 1] is refused.

    Raises:
        ValueError: If the radius is negative.
    """

    def __init__(self, radius: float, *, dim: int | None = None) -> None:
        super().__init__()
        if not radius >= 0:
            raise ValueError(f"radius must be at least 0, got {radius}")
        self.radius = radius
        self.dim = dim

    def forward(self, losses: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the worst-case loss.

        Args:
            losses: The samples' losses, [..., N].
            mask: True at the samples that count, [..., N] or [N].

        Returns:
            Each row's worst-case loss, [...].
        """
        return chi2_dro_loss(losses, self.radius, mask=mask, dim=self.dim)

    def extra_repr(self) -> str:
        """Return the options, for printing the module."""
        if self.dim is None:
            return f"radius={self.radius}"
        return f"radius={self.radius}, dim={self.dim}"
