"""The supervised contrastive loss on a CPU, in two matrix products where autograd would make three.

A pair of rows is positive if their labels agree, and negative if they differ. op.py describes `d_cosine`.
"""

import math
from collections import Counter

import torch
from torch import Tensor

from .._core.native import cpu, widen_float16
from .._core.products import matmul


def padded_shape(x: Tensor) -> tuple[int, int]:
    """Return the shape in which `forward` gives the unit rows. This back end pads nothing."""
    return x.shape[0], x.shape[1]


def forward(x: Tensor, label: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, x's rows at unit length [B, M], and `d_cosine` [B, B]. The last two are in `dtype`."""
    rows = x.shape[0]
    unit = torch.empty_like(x, dtype=dtype)
    cpu.unit_rows.default(widen_float16(x), None, unit)
    class_sizes = [size for value, size in Counter(label.tolist()).items() if value >= 0]
    if len(class_sizes) < 2:  # there is no negative pair
        return x.new_zeros(size=(), dtype=torch.float32), unit, unit.new_zeros(rows, rows)

    cosine = matmul(unit, unit.T).float()
    is_positive = (label.unsqueeze(1) == label).float()
    negative_exp = cosine.exp()
    negative_exp.addcmul_(negative_exp, is_positive, value=-1)  # zeroes the positive pairs
    if sum(class_sizes) < rows:
        is_labelled = (label >= 0).float()
        is_positive.mul_(is_labelled)
        negative_exp.mul_(is_labelled).mul_(is_labelled.unsqueeze(1))

    negative_sum = negative_exp.sum().item()
    positive_sum = cosine.mul_(is_positive).sum().item()
    positive_count = sum([size * size for size in class_sizes])
    loss = math.log(negative_sum) - positive_sum / positive_count

    d_cosine = negative_exp.mul_(rows / negative_sum)
    d_cosine.sub_(is_positive, alpha=rows / positive_count)
    d_cosine.fill_diagonal_(0)
    return cosine.new_full((), loss), unit, d_cosine.to(dtype=dtype)


def backward(x: Tensor, unit: Tensor, d_cosine: Tensor, grad_output: Tensor) -> Tensor:
    """Return x's gradient, from the last two results of `forward`."""
    d_x = torch.empty_like(x, dtype=torch.float32)
    cpu.unit_rows.default(
        widen_float16(x), matmul(d_cosine, unit), d_x
    )  # given a gradient, it is its own backward pass
    # A row is on both sides of the symmetric cosines, hence the 2. `d_cosine` holds a factor of B, which goes here.
    return d_x.mul_(2 * grad_output.item() / max(x.shape[0], 1)).to(dtype=x.dtype)
