"""Low-rank heads in plain PyTorch."""

import torch
from torch import Tensor

from .._core.products import to_full_precision


def product(a: Tensor, b: Tensor) -> Tensor:
    a, b = to_full_precision(a, b)
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def hidden(z: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """z @ u, in float64 if any of the three is."""
    return product(*to_full_precision(z, u, v)[:2])


def mean_softmax(hidden: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Return the members' mean probability, for hidden [E, B, R]."""
    logits = product(hidden, v)
    return (logits if bias is None else logits + bias.unsqueeze(-2)).softmax(-1).mean(0)


def softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Return the probabilities of one head, or the mean of an ensemble's."""
    products = hidden(z, u, v)
    return mean_softmax(products if z.dim() == 3 else products[None], v, bias)
