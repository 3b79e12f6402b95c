"""Applying angular margins to cosines that the caller already has, as an operator."""

from typing import Any

import torch
from torch import Tensor

from .._core import shortcut
from .._core.arguments import wants_gradient
from .._core.backends import backend_module, choose_backend
from .._core.labels import flat_labels
from .._core.memory import empty
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy.cpu import KIND_CODES
from . import reference
from .arguments import check_kind, check_radians, split_number, split_scalar


def _fake_output(cosine: Tensor, *_: Any) -> Tensor:
    return cosine.new_empty(cosine.shape)


@operator(_fake_output)
def _margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, kind: str, scale: float, backend: str
) -> Tensor:
    """Return the logits, for cosines [B, C], a margin [B or 1, C or 1] and, optionally, labels [B, K]."""
    out = empty(cosine, cosine.shape)
    backend_module("margin", backend).margin_logits(
        cosine.contiguous(),
        margin.contiguous(),
        target,
        grad_output=None,
        out=out,
        d_margin=None,
        kind=kind,
        scale=scale,
    )
    return out


def _new_gradients(cosine: Tensor, need_margin: bool, *_: Any) -> tuple[Tensor, Tensor]:
    d_cosine = empty(cosine, cosine.shape)
    d_margin = empty(cosine, cosine.shape if need_margin else 0, torch.float32)
    return d_cosine, d_margin


@operator(_new_gradients)
def _margin_logits_backward(
    cosine: Tensor,
    need_margin: bool,
    grad_output: Tensor,
    margin: Tensor,
    target: Tensor | None,
    kind: str,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the cosines' gradient, and the margin's at each cosine, [B, C]. That is empty unless `need_margin`."""
    d_cosine, d_margin = _new_gradients(cosine, need_margin)
    if grad_output.stride(0) == 0:  # the same for every row, as after a sum, so one row serves and none is copied
        grad_output = grad_output[:1]
    backend_module("margin", backend).margin_logits(
        cosine.contiguous(),
        margin.contiguous(),
        target,
        grad_output=grad_output.contiguous(),
        out=d_cosine,
        d_margin=d_margin if need_margin else None,
        kind=kind,
        scale=scale,
    )
    return d_cosine, d_margin


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    need_margin = "margin" in saved.needs
    if saved.kind == "cos" and not need_margin:  # s·(cos θ − m) is linear in the cosine
        return {"cosine": grad_output * saved.scale}
    d_cosine, d_margin = _margin_logits_backward(
        saved.cosine, need_margin, grad_output, saved.margin, saved.target, saved.kind, saved.scale, saved.backend
    )
    if not need_margin:
        return {"cosine": d_cosine}
    return {"cosine": d_cosine, "margin": d_margin.sum_to_size(saved.margin.shape)}


def _reference(cosine: Tensor, margin: Tensor, target: Tensor | None, kind: str, scale: float, backend: str) -> Tensor:
    return reference.margin_logits(cosine, margin, target, kind, scale)


register_derivatives(_margin_logits, _backward, _reference)


def _margin_matrix(margin: Tensor, cosine: Tensor) -> Tensor:
    """Check that the margin broadcasts to cosine [..., C], and return it as a matrix that broadcasts to [B, C]."""
    shape = cosine.shape
    axes = margin.dim()
    if margin.shape != shape[len(shape) - axes :]:  # the usual case is spared the loop
        size_pairs = zip(reversed(margin.shape), reversed(shape), strict=False)
        if axes > len(shape) or any(size != 1 and size != full_size for size, full_size in size_pairs):
            raise ValueError(f"margin must broadcast to cosine's shape {list(shape)}, got {list(margin.shape)}")
    if margin.device != cosine.device:
        raise ValueError(f"margin must be on {cosine.device}, got {margin.device}")
    if axes < 2:
        return margin.view(1, margin.numel())
    if len(shape) > 2:
        return margin.expand(shape).flatten(0, -2)
    return margin


def _usual_logits(
    cosine: Tensor, margin: float | Tensor, scale: float | Tensor, target: Tensor | None, kind: str
) -> Tensor:
    """Check the arguments, and compute the logits on the back end that serves them."""
    shape = cosine.shape
    if not cosine.is_floating_point():
        raise TypeError(f"cosine must be a floating-point tensor, got {cosine.dtype}")
    device = cosine.device
    scale_tensor, fixed_scale = split_scalar("scale", scale, device)
    if scale_tensor is not None:  # autograd gives it its gradient
        return scale_tensor * angular_margin_logits(cosine, margin, scale=1.0, target=target, kind=kind)

    margin_tensor, fixed_margin = split_number(margin, device)
    if margin_tensor is None:
        margins = cosine.new_full((1, 1), fixed_margin, dtype=torch.promote_types(cosine.dtype, torch.float32))
    else:
        margins = _margin_matrix(margin_tensor, cosine)
    if target is not None:
        target, _ = flat_labels(shape[:-1], shape[-1], target, None)
    is_matrix = len(shape) == 2
    if not is_matrix:
        cosine = torch.atleast_2d(cosine).flatten(0, -2)

    backend = choose_backend(cosine, target)
    if backend == "reference":
        logits = reference.margin_logits(cosine, margins, target, kind, fixed_scale)
    else:
        if margins.dtype == torch.float64:
            margins = margins.float()
        logits = _margin_logits(cosine, margins, target, kind, fixed_scale, backend)
    return logits if is_matrix else logits.view(shape)


def _small_logits(
    cosine: Tensor, margin: float | Tensor, scale: float | Tensor, target: Tensor | None, kind: str
) -> Tensor | None:
    """Return the logits of a small eager call straight from C++, or None if that does not take the call.

    The only gradient that this route gives is the cosines' under "cos", which is a multiple of the upstream gradient.
    """
    if type(scale) is not float:
        return None
    margin_tensor = None
    fixed_margin = 0.0
    if isinstance(margin, Tensor):
        margin_tensor = margin
    else:
        fixed_margin = float(margin)
    small_kernel = shortcut.small_operator("small_margin_logits", cosine, margin_tensor, target)
    if small_kernel is None or wants_gradient(margin_tensor, cosine if kind == "arc" else None):
        return None
    logits = small_kernel(cosine, margin_tensor, fixed_margin, target, KIND_CODES[kind], scale)
    if logits is None:
        return None
    return shortcut.with_gradient(
        logits, cosine, lambda grad: grad * scale, lambda cosine: _usual_logits(cosine, margin, scale, target, kind)
    )


def angular_margin_logits(
    cosine: Tensor,
    margin: float | Tensor,
    *,
    scale: float | Tensor = 16.0,
    target: Tensor | None = None,
    kind: str = "arc",
) -> Tensor:
    """Apply angular margins to cosines, and scale them into logits.

    "arc" gives s·cos(θ + m), or s·(cos θ − m·sin m) where θ + m passes π. "cos" gives s·(cos θ − m).

    Args:
        cosine: The cosines cos θ, [..., C].
        margin: The margin m in radians: a number, or a tensor that broadcasts to `cosine`.
        scale: The scale s: a number, or a tensor of one value.
        target: Integer labels, [...] or [..., K], where −100 means no label. If they are given, only the labelled
            classes get the margin. Otherwise every class does.
        kind: "arc" or "cos".

    Returns:
        The logits, in the shape of `cosine`.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype.
        ValueError: If `kind` is unknown, a shape is wrong, or a number given as the margin is beyond ±π.
    """
    check_kind(kind)
    check_radians("margin", margin)
    logits = _small_logits(cosine, margin, scale, target, kind)
    if logits is not None:
        return logits
    return _usual_logits(cosine, margin, scale, target, kind)
