"""The contrastive term. Its forward pass leaves `pairs`, from which the gradient is one product.

`pairs` [B, B] is B times the loss's derivative in each cosine, a factor that keeps it within float16's range. Its
diagonal is 0: a row's cosine with itself is constant, and rounding a large term there would drown the others.
"""

import torch
from torch import Tensor

from .._core.arguments import check_shape
from .._core.backends import backend_module, choose_backend
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference


def _fake_outputs(x: Tensor, label: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = backend_module("supcon", backend).padded_shape(x)
    unit, pairs = x.new_empty(rows, width, dtype=dtype), x.new_empty(rows, rows, dtype=dtype)
    return x.new_empty((), dtype=torch.float32), unit, pairs


@operator(_fake_outputs)
def _supcon(x: Tensor, label: Tensor, dtype: torch.dtype, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, x's rows at length 1, and `pairs`."""
    return backend_module("supcon", backend).forward(x.contiguous(), label, dtype)


@operator(lambda x, *_: x.new_empty(x.shape))
def _supcon_backward(x: Tensor, unit: Tensor, pairs: Tensor, grad_output: Tensor, backend: str) -> Tensor:
    return backend_module("supcon", backend).backward(x.contiguous(), unit, pairs, grad_output)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    return {"x": _supcon_backward(saved.x, saved.unit, saved.pairs, grad_output, saved.backend)}


register_derivatives(
    _supcon, _backward, lambda x, label, *_: reference.supcon_loss(x, label), outputs=("_", "unit", "pairs")
)


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    """log Σ exp(cosine) over the pairs of rows whose labels differ, less the mean cosine of those whose labels agree.

    x is [B, M] and label [B]. A row with a negative label takes no part, and the loss is 0 if no labels differ.
    """
    check_shape("x", x, "B", "M")
    if label.is_floating_point() or label.is_complex() or label.dtype == torch.bool:
        raise TypeError(f"label must be an integer tensor, got {label.dtype}")
    if label.shape != x.shape[:1]:
        raise ValueError(f"label must have shape [{x.shape[0]}], got {list(label.shape)}")
    backend = choose_backend(x, label)
    if backend == "reference":
        return reference.supcon_loss(x, label)
    return _supcon(x, label.long(), product_dtype(x), backend)[0]  # the labels keep their stride, which saves a copy
