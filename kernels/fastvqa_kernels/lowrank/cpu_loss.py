"""The low-rank loss on the C++ kernels, which multiply in float32.

A small batch keeps the gradient of its logits. A large one makes the logits again, a block of rows at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.native import cpu
from .routes import MOST_KEPT_ROWS

WIDEST_PANEL = 64  # classes, at any instruction set


def kept_width(rows: int, rank: int, classes: int) -> int:
    return -(-classes // WIDEST_PANEL) * WIDEST_PANEL if rows <= MOST_KEPT_ROWS else 0


def _plain(tensor: Tensor | None) -> Tensor | None:
    """Contiguous and in float32. Asking is quicker than a conversion that does nothing."""
    if tensor is None or (tensor.dtype == torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.float().contiguous()


def forward(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor | None, smoothing: float,
    losses: Tensor, counts: Tensor, nll: Tensor, kept: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last four. `kept` is None where no gradient is wanted."""
    inputs = _plain(hidden), _plain(v), _plain(bias), target, _plain(score), smoothing
    cpu.lowrank_loss.default(*inputs, losses, counts, nll, kept if hidden.shape[0] <= MOST_KEPT_ROWS else None)


def backward(
    grad_output: Tensor, share: Tensor | None, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor,
    score: Tensor | None, smoothing: float, kept: Tensor, d_hidden: Tensor, d_v: Tensor, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last three, for an upstream gradient of share·grad_output: one number, or one for each row."""
    inputs, outputs = (grad_output.contiguous(), share, _plain(hidden), _plain(v)), (d_hidden, d_v, d_bias)
    (rows, rank), classes = hidden.shape, v.shape[1]
    if rows <= MOST_KEPT_ROWS:
        gradients = [_plain(out) for out in outputs]  # the outputs themselves, where the kernel can write to them
        cpu.lowrank_kept_backward.default(*inputs, kept, *gradients)
    else:
        v_t = F.pad(v.float().T, (0, cpu.padded(rank) - rank)).contiguous()
        wide_d_hidden = kept.new_empty(rows, cpu.padded(rank))
        parts = kept.new_zeros(min(torch.get_num_threads(), rows // 48 + 1), rank + 1, cpu.padded(classes))
        labels = target, _plain(score), smoothing
        cpu.lowrank_loss_backward.default(*inputs, _plain(bias), *labels, v_t, wide_d_hidden, parts)
        total = parts.sum(0)[:, :classes]
        gradients = [wide_d_hidden[:, :rank], total[:rank], total[rank]]
    for out, gradient in zip(outputs, gradients, strict=True):
        if out is not None and gradient is not None and gradient is not out:
            out.copy_(gradient)
