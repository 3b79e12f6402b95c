"""The cross-entropy of hidden [B, R] @ v [R, C] + bias as an operator, with the product fused into Triton kernels.

Where that does not suit, `lowrank_loss` treats v as the weight of an ordinary linear head.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import wants_gradient
from .._core.backends import backend_module
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy import head, reference, split
from ..cross_entropy.rows import LossArgs
from . import routes
from .arguments import LowRankArgs


def _kernels(backend: str) -> ModuleType:
    return backend_module("lowrank", f"{backend}_loss")


def _new_row_results(hidden: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate each row's loss [B], each label's loss before its score [B, K], and what the backward pass needs."""
    rows, rank = hidden.shape
    kept_width = _kernels(args.backend).kept_width(rank) if keep else 0
    losses = hidden.new_empty(rows, dtype=torch.float32)
    nll = losses.new_empty(args.target.shape)
    kept = losses.new_empty(rows, kept_width)
    return losses, nll, kept


def _fake_outputs(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, ...]:
    losses, nll, kept = _new_row_results(hidden, keep, args)
    loss = losses if args.reduction == "none" else losses.new_empty(())
    inverse_count = losses.new_empty(() if args.reduction == "mean" else 0)
    return loss, inverse_count, nll, kept


@operator(_fake_outputs)
def _lowrank_loss(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, one over a mean's divisor, each label's loss before its score, and what the backward pass needs.

    The second is empty unless the reduction is "mean", and the last unless `keep` is true.
    """
    losses, nll, kept = _new_row_results(hidden, keep, args)
    counts = torch.empty_like(losses)
    _kernels(args.backend).forward(
        hidden.contiguous(), v, args, losses=losses, counts=counts, nll=nll, kept=kept if keep else None
    )
    if args.reduction == "mean":
        loss, inverse_count = backend_module("cross_entropy", args.backend).mean(losses, counts)
        return loss, inverse_count, nll, kept
    loss = losses.sum() if args.reduction == "sum" else losses
    return loss, losses.new_empty(0), nll, kept


def _new_gradients(
    grad_output: Tensor, inverse_count: Tensor | None, hidden: Tensor, v: Tensor, kept: Tensor, args: LowRankArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate each gradient in its input's dtype and layout, which spares autograd a copy."""
    d_bias = kept.new_empty(0) if args.bias is None else torch.empty_like(args.bias)
    return hidden.new_empty(hidden.shape), torch.empty_like(v), d_bias


@operator(_new_gradients)
def _lowrank_loss_backward(
    grad_output: Tensor, inverse_count: Tensor | None, hidden: Tensor, v: Tensor, kept: Tensor, args: LowRankArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of hidden, v and the bias."""
    d_hidden, d_v, d_bias = _new_gradients(grad_output, inverse_count, hidden, v, kept, args)
    _kernels(args.backend).backward(
        hidden.contiguous(),
        v,
        args,
        grad_output=grad_output,
        inverse_count=inverse_count,
        kept=kept,
        d_hidden=d_hidden,
        d_v=d_v,
        d_bias=None if args.bias is None else d_bias,
    )
    return d_hidden, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inverse_count = saved.inverse_count if saved.args.reduction == "mean" else None
    gradients: dict[str, Any] = {}
    if saved.needs & {"hidden", "v", "bias"}:
        kept = saved.kept
        if not saved.keep:  # in a program that was exported without these gradients
            _, _, _, kept = _lowrank_loss(saved.hidden, saved.v, True, saved.args)
        d_hidden, d_v, d_bias = _lowrank_loss_backward(
            grad_output, inverse_count, saved.hidden, saved.v, kept, saved.args
        )
        gradients = {"hidden": d_hidden, "v": d_v, "bias": d_bias}
    if "score" in saved.needs:
        d_losses = grad_output if inverse_count is None else grad_output * inverse_count
        gradients["score"] = d_losses.unsqueeze(-1) * saved.nll
    return gradients


def _reference(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> Tensor:
    return reference.head_loss(hidden, v.T, args.as_loss_args())


register_derivatives(_lowrank_loss, _backward, _reference, outputs=("_", "inverse_count", "nll", "kept"))


def lowrank_loss(hidden: Tensor, v: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of hidden @ v + bias on the `cpu` or `triton` back end. hidden has the product's dtype."""
    if routes.loss_fuses_product(args.backend, hidden, v.shape[1], args.target.shape[1]):
        lowrank_args = LowRankArgs(args.target, args.score, args.reduction, args.backend, args.bias, args.smoothing)
        keep = wants_gradient(hidden, v, args.bias)
        return _lowrank_loss(hidden, v, keep, lowrank_args)[0]
    if split.suits(hidden, v.T, args):
        return split.split_loss(hidden, v.T, args)
    return head.head_loss(hidden, v.to(hidden.dtype).T, args)
