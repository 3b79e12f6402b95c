"""The mean probability of E low-rank heads, on a CPU whose library has the faster products. The softmax is in C++."""

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.products import each_matmul


def library_operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return v [E, R, C] and the bias [E, C] as `softmax_by_library` takes them, for products in this dtype."""
    if bias is not None:
        bias = bias.float().contiguous()
    return v.to(dtype), bias


def softmax_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Fill `out` [B, C] with the members' mean of softmax(hidden @ v + bias), for hidden [E, B, R]."""
    members = v.shape[0]
    logits = each_matmul(hidden, v)
    for member in range(members):
        member_bias = None if bias is None else bias[member]
        adds_to_out = member > 0  # the first overwrites it
        # No variable holds a member's logits, so they are freed before the next member's are made.
        cpu.softmax_sum.default(next(logits), member_bias, out, 1 / members, adds_to_out)
