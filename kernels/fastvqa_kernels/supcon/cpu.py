"""The contrastive term on a CPU: two products where autograd would make three, and a few passes of PyTorch's."""

import math
from collections import Counter

import torch
from torch import Tensor

from .._core.native import cpu, widen_float16
from .._core.products import matmul


def padded_shape(x: Tensor) -> tuple[int, int]:
    return x.shape[0], x.shape[1]


def forward(x: Tensor, label: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.shape[0]
    unit = torch.empty_like(x, dtype=dtype)
    cpu.unit_rows.default(widen_float16(x), None, unit)
    sizes = [size for value, size in Counter(label.tolist()).items() if value >= 0]  # of each label's set of rows
    if len(sizes) < 2:
        return x.new_zeros(size=(), dtype=torch.float32), unit, unit.new_zeros(rows, rows)

    cosine = matmul(unit, unit.T).float()
    together = (label.unsqueeze(1) == label).float()
    apart = cosine.exp()
    apart.addcmul_(apart, together, value=-1)
    if sum(sizes) < rows:
        labelled = (label >= 0).float()
        together.mul_(labelled)
        apart.mul_(labelled).mul_(labelled.unsqueeze(1))
    total = apart.sum().item()
    count = sum([size * size for size in sizes])
    loss = math.log(total) - cosine.mul_(together).sum().item() / count
    pairs = apart.mul_(rows / total).sub_(together, alpha=rows / count).fill_diagonal_(0)
    return cosine.new_full((), loss), unit, pairs.to(dtype=dtype)


def backward(x: Tensor, unit: Tensor, pairs: Tensor, grad_output: Tensor) -> Tensor:
    d_x = torch.empty_like(x, dtype=torch.float32)
    cpu.unit_rows.default(widen_float16(x), matmul(pairs, unit), d_x)
    return d_x.mul_(2 * grad_output.item() / max(x.shape[0], 1)).to(dtype=x.dtype)
