"""Low-rank heads on the C++ kernels, which multiply in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.native import cpu


def runs_inside(rows: int, rank: int, classes: int, dtype: torch.dtype) -> bool:
    """Whether the kernel's own product beats the library's. It repacks v, and wants logits in the cache."""
    repays_packing = rows >= (16 if rank * classes <= 1 << 16 else 80)
    return rank <= (128 if dtype == torch.float32 else 32) and repays_packing and classes <= 16384


def softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    cpu.lowrank_answers.default(hidden.float(), v.float(), bias, out, None)


def top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    probability = hidden.new_empty(hidden.shape[1], k, dtype=torch.float32)
    index = torch.empty_like(probability, dtype=torch.int64)
    cpu.lowrank_answers.default(hidden.float(), v.float(), bias, probability, index)
    return probability, index


def softmax_sum(logits: Tensor, bias: Tensor | None, out: Tensor, share: float, add: bool) -> None:
    cpu.softmax_sum.default(logits, bias, out, share, add)


def loss(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    nll = torch.empty_like(score)
    cpu.lowrank_loss.default(hidden.float(), v.float(), bias, target, score, nll, smoothing)
    return nll, score.new_zeros(score.shape[0], 2)  # the backward kernel sees whole rows and needs no statistics


def loss_backward(
    grad_output: Tensor, statistics: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor,
    score: Tensor, smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (_, rows, rank), classes, v = hidden.shape, v.shape[2], v.float()
    v_t = F.pad(v[0].T, (0, cpu.padded(rank) - rank)).contiguous()
    d_hidden = score.new_empty(rows, cpu.padded(rank))
    parts = score.new_zeros(min(torch.get_num_threads(), rows // 48 + 1), rank + 1, cpu.padded(classes))
    inputs = hidden.float(), v, bias, target, score, torch.empty_like(score), smoothing
    cpu.lowrank_loss_backward.default(*inputs, grad_output, v_t, d_hidden, parts)
    d_v = parts.sum(0)[:, :classes]
    return d_hidden[:, :rank], d_v[:rank], d_v[rank]
