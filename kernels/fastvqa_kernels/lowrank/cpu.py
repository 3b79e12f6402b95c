"""The members' mean probability on the C++ kernels, which multiply in float32."""

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.products import each_matmul


def operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return v.to(dtype), None if bias is None else bias.float().contiguous()


library_operands = operands


def softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, index: Tensor | None = None) -> None:
    cpu.lowrank_answers.default(hidden.float(), v.float().contiguous(), bias, out, index)


def top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    probability = hidden.new_empty(hidden.shape[1], k, dtype=torch.float32)
    index = torch.empty_like(probability, dtype=torch.int64)
    softmax(hidden, v, bias, probability, index)
    return probability, index


def softmax_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    members, logits = v.shape[0], each_matmul(hidden, v)
    for e in range(members):  # next(), so that one member's logits are freed before the next are made
        cpu.softmax_sum.default(next(logits), None if bias is None else bias[e], out, 1 / members, e > 0)
