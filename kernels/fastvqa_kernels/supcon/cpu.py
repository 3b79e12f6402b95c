"""The contrastive term on a CPU: two products where autograd would make three, and a few passes of PyTorch's."""

import torch
from torch import Tensor

from .._core.products import matmul
from .reference import kinds_of_pair, lengths


def padded_shape(x: Tensor) -> tuple[int, int]:
    return x.shape[0], x.shape[1]


def forward(x: Tensor, label: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = x.float()
    unit = (x / lengths(x)).to(dtype)
    cosine, (same, different) = matmul(unit, unit.T).float(), kinds_of_pair(label)
    if not different.any():
        return x.new_zeros(()), unit, torch.zeros_like(cosine, dtype=dtype)
    apart, together = cosine.exp().mul_(different), same.float()
    total, count = apart.sum(), together.sum()
    loss = total.log() - (cosine * together).sum() / count
    pairs = apart.mul_(len(x) / total).sub_(together.mul_(len(x) / count)).fill_diagonal_(0)
    return loss, unit, pairs.to(dtype)


def backward(x: Tensor, unit: Tensor, pairs: Tensor, grad_output: Tensor) -> Tensor:
    d_unit, length = matmul(pairs, unit).float(), lengths(x.float())
    direction = x / length
    d_unit -= direction * (direction * d_unit).sum(1, keepdim=True)
    return d_unit.mul_(grad_output * (2 / max(len(x), 1)) / length).to(x.dtype)
