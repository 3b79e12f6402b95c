"""The members' mean probability on a CPU whose library has the faster products. Only the softmax is our own."""

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.products import each_matmul


def library_operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return v.to(dtype), None if bias is None else bias.float().contiguous()


def softmax_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    members, logits = v.shape[0], each_matmul(hidden, v)
    for e in range(members):  # next(), so that one member's logits are freed before the next are made
        cpu.softmax_sum.default(next(logits), None if bias is None else bias[e], out, 1 / members, e > 0)
