"""Dropout whose mask, on a CPU, is a hash of one seed and each entry's place.

torch draws a CPU's mask one number at a time, which is slow. A hashed mask need not be stored either: the backward
pass applies the same dropout to the gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import shortcut
from .._core.backends import backend_for
from .._core.native import cpu, widen_float16
from .._core.noise import checked_dropout, draw_seed
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference


def _fake_output(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return x.new_empty(x.shape)


@operator(_fake_output)
def _dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    """Apply dropout to a matrix with the C++ kernel."""
    rows = widen_float16(x).contiguous()
    out = torch.empty_like(rows)
    cpu.dropout.default(rows, p, int(seed), out)
    return out.type_as(x)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    return {"x": _dropout(grad_output, saved.seed, saved.p)}


register_derivatives(_dropout, _backward, reference.dropout)


def hashed(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Apply dropout to x [..., M] with the mask that this 0-d seed gives."""
    drop = _dropout if backend_for(x) == "cpu" else reference.dropout
    if x.dim() == 2:
        return drop(x, seed, checked_dropout(p))
    return drop(x.reshape(-1, x.shape[-1]), seed, checked_dropout(p)).view_as(x)


def _is_hashed(x: Tensor) -> bool:
    """Return whether x's device takes the hashed mask. On a GPU, torch's own dropout is one kernel already."""
    return x.is_cpu


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each entry with probability p and scale the others by 1 / (1 − p), as `F.dropout` does.

    On a CPU it draws one seed from torch's generator, and every back end drops the same entries for that seed.
    On other devices it is `F.dropout`.

    Args:
        x: A tensor of any shape.
        p: The probability that an entry is zeroed, from 0 to 1.
        training: If false, x is returned as it is.

    Returns:
        A tensor of x's shape and dtype.
    """
    needs_mask = training and 0 < p < 1 and x.numel() > 0
    if not (needs_mask and x.dim() > 0 and _is_hashed(x)):
        return F.dropout(x, p, training)
    seed = draw_seed(x.device)

    # A small eager call goes straight to C++, which returns None for whatever it does not take.
    small_dropout = shortcut.small_operator("small_dropout", x)
    if small_dropout:
        rounded_p = checked_dropout(p)
        seed_value = int(seed)
        out = small_dropout(x, rounded_p, seed_value)
        if out is not None:
            return shortcut.with_gradient(
                out,
                x,
                lambda grad: small_dropout(grad.contiguous(), rounded_p, seed_value),
                lambda x: hashed(x, p, seed),
            )
    return hashed(x, p, seed)
