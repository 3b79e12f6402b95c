"""The loss of a product that fits in one [B, C] buffer, which is kept, as its gradient, for the backward pass.

The reduction is inside the operator, since a small call's time goes to the number of torch calls that it makes.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.backends import implementation
from .._core.products import matmul
from .._core.registration import Gradients, Saved, differentiate, operator
from .gradients import by_input, fake_gradients, gradients
from .rows import LossArgs


def _fake_loss(x: Tensor, weight: Tensor, target: Tensor, score: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows = x.shape[0]
    loss, share = score.new_empty(rows if rest[-2] == "none" else ()), score.new_empty(rows)
    return loss, share, torch.empty_like(score), torch.empty_like(score), x.new_empty(rows, weight.shape[0])


@operator(_fake_loss)
def head_loss(
    x: Tensor, weight: Tensor, target: Tensor, score: Tensor, table: Tensor | None, group: Tensor | None,
    target_margin: Tensor | None, blend: Tensor | None, seed: Tensor | None, kind: int, scale: float,
    noise_std: float, smoothing: float, reduction: str, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    rows = LossArgs(target, score, table, group, target_margin, blend, seed, kind, scale, noise_std, smoothing)
    nll, d_margin, grad_logits = torch.empty_like(score), torch.zeros_like(score), matmul(x, weight.T)
    kernels = implementation("cross_entropy", backend)
    kernels.row_losses(grad_logits, rows, 0, True, nll, d_margin)
    loss, share = kernels.reduce(nll, target, score, reduction)
    return loss, share, nll, d_margin, grad_logits


@operator(lambda grad_logits, grad_output, x, weight, needs: fake_gradients(x, weight, needs, x.dtype))
def _head_gradients(
    grad_logits: Tensor, grad_output: Tensor, x: Tensor, weight: Tensor, needs: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    return gradients(grad_logits, grad_output, x, weight, needs)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    grad_output = (grad_output * saved.share).unsqueeze(1)
    needs = [name in saved.needs for name in ("x", "weight", "table")]
    return by_input(_head_gradients(saved.grad_logits, grad_output, saved.x, saved.weight, needs), grad_output, saved)


differentiate(head_loss, _backward, outputs=("_", "share", "nll", "d_margin", "grad_logits"))
