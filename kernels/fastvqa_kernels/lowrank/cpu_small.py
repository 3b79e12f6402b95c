"""The low-rank loss of a small float32 batch, in an eager call on a CPU.

The kernels take a fraction of a millisecond here, about as long as the Python around a general operator. So this
makes the same C++ calls as `cpu_loss`, and no others.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.registration import is_traced
from .._core.torch_private import in_transform
from ..cross_entropy import reference
from ..cross_entropy.cpu import mean
from ..cross_entropy.rows import LossArgs
from .cpu_loss import kept_width
from .routes import MOST_KEPT_ROWS


def suits(hidden: Tensor, v: Tensor, bias: Tensor | None, score: Tensor | None) -> bool:
    if is_traced(hidden) or hidden.shape[0] > MOST_KEPT_ROWS or not v.is_contiguous():
        return False
    constant_score = score is None or (score.dtype == torch.float32 and not score.requires_grad)
    return constant_score and hidden.dtype == v.dtype == torch.float32 and (bias is None or bias.dtype == v.dtype)


class SmallLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor | None,
        smoothing: float, reduction: str,
    ) -> Tensor:  # fmt: skip
        (rows, rank), share = hidden.shape, None
        losses, counts, nll = hidden.new_empty(rows), hidden.new_empty(rows), hidden.new_empty(target.shape)
        kept = hidden.new_empty(rows, kept_width(rows, rank, v.shape[1]))
        cpu.lowrank_loss.default(hidden, v, bias, target, score, smoothing, losses, counts, nll, kept)
        if reduction == "mean":
            losses, share = mean(losses, counts)
        ctx.save_for_backward(hidden, v, bias, target, score, kept, share)
        ctx.smoothing, ctx.reduction = smoothing, reduction
        return losses.sum() if reduction == "sum" else losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, v, bias, target, score, kept, share = ctx.saved_tensors
        if torch.is_grad_enabled() or in_transform():  # this gradient is itself differentiated, or batched

            def plain(hidden: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
                args = LossArgs(target, score, ctx.reduction, "reference", bias=bias, smoothing=ctx.smoothing)
                return reference.head_loss(hidden, v.T, args)

            leaves = (hidden, v) if bias is None else (hidden, v, bias)
            gradients = torch.func.vjp(plain, *leaves)[1](grad_output)
            d_hidden, d_v, d_bias = gradients[0], gradients[1], None if bias is None else gradients[2]
        else:
            d_hidden, d_v = torch.empty_like(hidden), torch.empty_like(v)
            d_bias = None if bias is None else torch.empty_like(bias)
            cpu.lowrank_kept_backward.default(grad_output.contiguous(), share, hidden, v, kept, d_hidden, d_v, d_bias)
        return d_hidden, d_v, d_bias, None, None, None, None
