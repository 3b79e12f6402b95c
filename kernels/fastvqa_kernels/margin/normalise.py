"""Scaling the rows of a margin head's features and weight to unit length, as one operator for both."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.backends import backend_module
from .._core.memory import empty
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy.reference import unit_rows


def _new_outputs(x: Tensor, weight: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(x, x.shape, dtype), empty(weight, weight.shape, dtype)


@operator(_new_outputs)
def unit_pair(x: Tensor, weight: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor]:
    """Return x [B, M] and the weight [C, M] in this dtype, with each row at unit length. A zero row stays zero."""
    unit_x, unit_weight = _new_outputs(x, weight, dtype)
    backend_module("margin", backend).unit_pair(
        x=x.contiguous(),
        grad_x=None,
        x_out=unit_x,
        weight=weight.contiguous(),
        grad_weight=None,
        weight_out=unit_weight,
    )
    return unit_x, unit_weight


def _new_gradients(
    x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    d_x = empty(x, 0 if grad_x is None else x.shape)
    d_weight = empty(weight, 0 if grad_weight is None else weight.shape)
    return d_x, d_weight


@operator(_new_gradients)
def _unit_pair_backward(
    x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and the weight, from those of their unit rows. One that has none is empty."""
    d_x, d_weight = _new_gradients(x, weight, grad_x, grad_weight)
    backend_module("margin", backend).unit_pair(
        x=x.contiguous(),
        grad_x=contiguous_or_none(grad_x),
        x_out=d_x,
        weight=weight.contiguous(),
        grad_weight=contiguous_or_none(grad_weight),
        weight_out=d_weight,
    )
    return d_x, d_weight


def _backward(saved: Saved, grad_x: Tensor | None, grad_weight: Tensor | None) -> Gradients:
    d_x, d_weight = _unit_pair_backward(saved.x, saved.weight, grad_x, grad_weight, saved.backend)
    return {"x": None if grad_x is None else d_x, "weight": None if grad_weight is None else d_weight}


def _reference(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return unit_rows(x.float()), unit_rows(weight.float())


register_derivatives(unit_pair, _backward, _reference, outputs=("_", "_"), results=2)
