"""Low-rank heads in plain PyTorch. Every argument of the softmax has a leading member axis."""

import torch
from torch import Tensor

from .._core.products import wide


def logits(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    z, u, v = wide(z, u, v)
    with torch.autocast(z.device.type, enabled=False):
        product = z @ u @ v
    return product if bias is None else product + bias.unsqueeze(-2)


def ensemble_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return logits(z, u, v, bias).softmax(-1).mean(0)
