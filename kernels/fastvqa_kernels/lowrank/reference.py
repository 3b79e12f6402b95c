"""Low-rank heads in plain PyTorch.

A head's logits are z [B, M] @ u [M, R] @ v [R, C] + bias [C], and z @ u is called `hidden`. In an ensemble, each of
those tensors has a leading axis of E members.
"""

import torch
from torch import Tensor

from .._core.products import to_full_precision


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in at least float32, whatever autocast says."""
    a, b = to_full_precision(a, b)
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def hidden(z: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Return z @ u in float32, or in float64 if any of the three is."""
    z, u, _ = to_full_precision(z, u, v)
    return _product(z, u)


def mean_softmax(hidden: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Return the members' mean probability [B, C], for hidden [E, B, R]."""
    logits = _product(hidden, v)
    if bias is not None:
        logits = logits + bias.unsqueeze(-2)
    return logits.softmax(-1).mean(0)


def softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Return the probabilities [B, C] of one head, or the mean of an ensemble's."""
    by_member = hidden(z, u, v)
    if z.dim() == 2:
        by_member = by_member[None]
    return mean_softmax(by_member, v, bias)
