"""The supervised contrastive loss as an operator. The forward pass keeps `d_cosine`, so the backward is one product.

`d_cosine` [B, B] is the loss's derivative in each pair's cosine, times B to keep it within float16's range. Its
diagonal is 0: a row's cosine with itself is constant, and rounding a large term there would drown the others.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_shape
from .._core.backends import backend_module, choose_backend
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference


def _fake_outputs(x: Tensor, label: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = backend_module("supcon", backend).padded_shape(x)
    loss = x.new_empty((), dtype=torch.float32)
    unit = x.new_empty(rows, width, dtype=dtype)
    d_cosine = x.new_empty(rows, rows, dtype=dtype)
    return loss, unit, d_cosine


@operator(_fake_outputs)
def _supcon(x: Tensor, label: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, x's rows at unit length, and `d_cosine`. The products run in `dtype`."""
    return backend_module("supcon", backend).forward(x.contiguous(), label, dtype)


def _fake_gradient(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator(_fake_gradient)
def _supcon_backward(x: Tensor, unit: Tensor, d_cosine: Tensor, grad_output: Tensor, backend: str) -> Tensor:
    """Return x's gradient."""
    return backend_module("supcon", backend).backward(x.contiguous(), unit, d_cosine, grad_output)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    return {"x": _supcon_backward(saved.x, saved.unit, saved.d_cosine, grad_output, saved.backend)}


def _reference(x: Tensor, label: Tensor, *_: Any) -> Tensor:
    return reference.supcon_loss(x, label)


register_derivatives(_supcon, _backward, _reference, outputs=("_", "unit", "d_cosine"))


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    """Compute the supervised contrastive loss, as the code of RMLVQA's authors has it.

    It is log Σ exp(cosine) over the pairs of rows whose labels differ, less the mean cosine of the pairs whose labels
    agree. Each row is also paired with itself.

    Args:
        x: The features, [B, M]. They need not be normalised.
        label: Each row's integer label, [B]. A row with a negative label takes no part.

    Returns:
        The loss, 0-d. It is 0 if no labels differ.

    Raises:
        TypeError: If x is not floating-point, or the labels are not integers.
        ValueError: If a shape is wrong.
    """
    check_shape("x", x, "B", "M")
    if label.is_floating_point() or label.is_complex() or label.dtype == torch.bool:
        raise TypeError(f"label must be an integer tensor, got {label.dtype}")
    if label.shape != x.shape[:1]:
        raise ValueError(f"label must have shape [{x.shape[0]}], got {list(label.shape)}")
    backend = choose_backend(x, label)
    if backend == "reference":
        return reference.supcon_loss(x, label)
    loss, _, _ = _supcon(x, label.long(), product_dtype(x), backend)  # the labels keep their stride, which saves a copy
    return loss
