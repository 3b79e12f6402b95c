"""Dropout. On a CPU torch draws its mask one number at a time, so ours is a hash of the unit's place."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import shortcut
from .._core.backends import backend_for
from .._core.native import cpu, widen_float16
from .._core.noise import checked_dropout, draw_seed
from .._core.registration import operator, register_derivatives
from . import reference


@operator(lambda x, seed, p: x.new_empty(x.shape))
def _dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    rows = widen_float16(x).contiguous()
    out = torch.empty_like(rows)
    cpu.dropout.default(rows, p, int(seed), out)
    return out.type_as(x)


register_derivatives(
    _dropout, lambda saved, grad_output: {"x": _dropout(grad_output, saved.seed, saved.p)}, reference.dropout
)


def hashed(x: Tensor, p: float, seed: Tensor) -> Tensor:
    drop = _dropout if backend_for(x) == "cpu" else reference.dropout
    if x.dim() == 2:
        return drop(x, seed, checked_dropout(p))
    return drop(x.reshape(-1, x.shape[-1]), seed, checked_dropout(p)).view_as(x)


def _is_hashed(x: Tensor) -> bool:
    return x.is_cpu


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """F.dropout. On a CPU it draws one seed from torch's generator, and every back end drops the same units."""
    if not (training and 0 < p < 1 and x.numel() and x.dim() and _is_hashed(x)):
        return F.dropout(x, p, training)
    seed = draw_seed(x.device)
    if small := shortcut.small_operator("small_dropout", x):
        options = checked_dropout(p), int(seed)
        if (out := small(x, *options)) is not None:
            return shortcut.with_gradient(
                out, x, lambda grad: small(grad.contiguous(), *options), lambda x: hashed(x, p, seed)
            )
    return hashed(x, p, seed)
