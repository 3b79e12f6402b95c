"""Margin logits from given cosines."""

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


@operator(lambda cosine, *_: cosine.new_empty(cosine.shape))
def _margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, kind: str, scale: float, backend: str
) -> Tensor:
    out = empty(cosine, cosine.shape)
    inputs = cosine.contiguous(), margin.contiguous(), target
    backend_module("margin", backend).margin_logits(*inputs, None, out, None, kind, scale)
    return out


def _new_gradients(cosine: Tensor, need_margin: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(cosine, cosine.shape), empty(cosine, cosine.shape if need_margin else 0, torch.float32)


@operator(_new_gradients)
def _margin_logits_backward(
    cosine: Tensor, need_margin: bool, grad_output: Tensor, margin: Tensor, target: Tensor | None, kind: str,
    scale: float, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    d_cosine, d_margin = _new_gradients(cosine, need_margin)
    grad_output = grad_output[:1] if grad_output.stride(0) == 0 else grad_output
    inputs = cosine.contiguous(), margin.contiguous(), target, grad_output.contiguous()
    backend_module("margin", backend).margin_logits(*inputs, d_cosine, d_margin if need_margin else None, kind, scale)
    return d_cosine, d_margin


def _logits_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    margin = saved.margin
    need_margin = "margin" in saved.needs
    if saved.kind == "cos" and not need_margin:
        return {"cosine": grad_output * saved.scale}
    d_cosine, d_margin = _margin_logits_backward(
        saved.cosine, need_margin, grad_output, margin, saved.target, saved.kind, saved.scale, saved.backend
    )
    return {"cosine": d_cosine, "margin": d_margin.sum_to_size(margin.shape) if need_margin else None}


register_derivatives(_margin_logits, _logits_backward, lambda *arguments: reference.margin_logits(*arguments[:-1]))


def _margin_rows(margin: Tensor, cosine: Tensor) -> Tensor:
    """Return a margin that broadcasts to cosine as a matrix, which broadcasts to cosine's flattened rows."""
    shape = cosine.shape
    axes = margin.dim()
    if margin.shape != shape[len(shape) - axes :]:
        sizes = zip(reversed(margin.shape), reversed(shape), strict=False)
        if axes > len(shape) or any(size != 1 and size != full for size, full in sizes):
            raise ValueError(f"margin must broadcast to cosine's shape {list(shape)}, got {list(margin.shape)}")
    if margin.device != cosine.device:
        raise ValueError(f"margin must be on {cosine.device}, got {margin.device}")
    if axes < 2:
        return margin.view(1, margin.numel())
    return margin.expand(shape).flatten(0, -2) if len(shape) > 2 else margin


def angular_margin_logits(
    cosine: Tensor,  # [..., C]
    margin: float | Tensor,  # broadcasts to cosine
    *,
    scale: float | Tensor = 16.0,
    target: Tensor | None = None,  # [...] or [..., K]
    kind: str = "arc",
) -> Tensor:
    """s·cos(θ + m) for "arc" and s·(cos θ − m) for "cos", at every class or at the labelled ones."""
    check_kind(kind)
    check_radians("margin", margin)
    logits = _small_logits(cosine, margin, scale, target, kind)
    return _any_logits(cosine, margin, scale, target, kind) if logits is None else logits


def _small_logits(
    cosine: Tensor, margin: float | Tensor, scale: float | Tensor, target: Tensor | None, kind: str
) -> Tensor | None:
    """Return the logits by the shortcut, or None. The only gradient that it gives is that of "cos", a multiple."""
    table = margin if isinstance(margin, Tensor) else None
    fixed = 0.0 if isinstance(margin, Tensor) else float(margin)
    small = type(scale) is float and shortcut.small_operator("small_margin_logits", cosine, table, target)
    if not small or wants_gradient(table, cosine if kind == "arc" else None):
        return None
    logits = small(cosine, table, fixed, target, KIND_CODES[kind], scale)
    if logits is None:
        return None
    return shortcut.with_gradient(
        logits, cosine, lambda grad: grad * scale, lambda cosine: _any_logits(cosine, margin, scale, target, kind)
    )


def _any_logits(
    cosine: Tensor, margin: float | Tensor, scale: float | Tensor, target: Tensor | None, kind: str
) -> Tensor:
    """Check the arguments, and make the call on the back end that serves it."""
    shape = cosine.shape
    if not cosine.is_floating_point():
        raise TypeError(f"cosine must be a floating-point tensor, got {cosine.dtype}")
    device = cosine.device
    learned_scale, fixed_scale = split_scalar("scale", scale, device)
    if learned_scale is not None:
        return learned_scale * angular_margin_logits(cosine, margin, scale=1.0, target=target, kind=kind)
    angles, fixed = split_number(margin, device)
    if angles is None:
        angles = cosine.new_full((1, 1), fixed, dtype=torch.promote_types(cosine.dtype, torch.float32))
    else:
        angles = _margin_rows(angles, cosine)
    target = None if target is None else flat_labels(shape[:-1], shape[-1], target, None)[0]
    if len(shape) != 2:
        cosine = torch.atleast_2d(cosine).flatten(0, -2)

    backend = choose_backend(cosine, target)
    if backend == "reference":
        logits = reference.margin_logits(cosine, angles, target, kind, fixed_scale)
    else:
        angles = angles.float() if angles.dtype == torch.float64 else angles
        logits = _margin_logits(cosine, angles, target, kind, fixed_scale, backend)
    return logits if len(shape) == 2 else logits.view(shape)
