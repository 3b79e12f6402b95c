"""The cross-entropy of hidden @ v + bias as an operator pair, with the product inside the Triton kernels."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import wants_gradient
from .._core.backends import backend_module
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy import head, reference, split
from ..cross_entropy.rows import LossArgs
from . import routes


class LowRankArgs(NamedTuple):
    """The fields of `LossArgs` that the low-rank kernels take."""

    target: Tensor  # [B, K]
    score: Tensor | None  # [B, K]; None means 1
    reduction: str
    backend: str
    bias: Tensor | None  # [C]
    smoothing: float

    def for_head(self) -> LossArgs:
        return LossArgs(self.target, self.score, self.reduction, self.backend, bias=self.bias, smoothing=self.smoothing)


def _kernels(backend: str) -> ModuleType:
    return backend_module("lowrank", f"{backend}_loss")


def _new_results(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, each label's loss before its score, and what the back end keeps for the backward pass."""
    rows, rank = hidden.shape
    losses = hidden.new_empty(rows, dtype=torch.float32)
    width = _kernels(args.backend).kept_width(rows, rank, v.shape[1]) if keep else 0
    return losses, losses.new_empty(args.target.shape), losses.new_empty(rows, width)


def _fake_loss(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, ...]:
    losses, nll, kept = _new_results(hidden, v, keep, args)
    loss = losses if args.reduction == "none" else losses.new_empty(())
    return loss, losses.new_empty(() if args.reduction == "mean" else 0), nll, kept


@operator(_fake_loss)
def _lowrank_loss(hidden: Tensor, v: Tensor, keep: bool, args: LowRankArgs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, one over a mean's divisor, and the last two of `_new_results`."""
    losses, nll, kept = _new_results(hidden, v, keep, args)
    inputs, counts = (hidden.contiguous(), v, args.bias, args.target, args.score), torch.empty_like(losses)
    _kernels(args.backend).forward(*inputs, args.smoothing, losses, counts, nll, kept if keep else None)
    if args.reduction == "mean":
        loss, share = backend_module("cross_entropy", args.backend).mean(losses, counts)
        return loss, share, nll, kept
    return losses.sum() if args.reduction == "sum" else losses, losses.new_empty(0), nll, kept


def _new_gradients(
    grad_output: Tensor, share: Tensor | None, hidden: Tensor, v: Tensor, kept: Tensor, args: LowRankArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """Each in its input's dtype and layout, which spares autograd a copy."""
    d_bias = kept.new_empty(0) if args.bias is None else torch.empty_like(args.bias)
    return hidden.new_empty(hidden.shape), torch.empty_like(v), d_bias


@operator(_new_gradients)
def _lowrank_loss_backward(
    grad_output: Tensor, share: Tensor | None, hidden: Tensor, v: Tensor, kept: Tensor, args: LowRankArgs
) -> tuple[Tensor, Tensor, Tensor]:
    d_hidden, d_v, d_bias = _new_gradients(grad_output, share, hidden, v, kept, args)
    inputs = hidden.contiguous(), v, args.bias, args.target, args.score, args.smoothing, kept
    _kernels(args.backend).backward(grad_output, share, *inputs, d_hidden, d_v, None if args.bias is None else d_bias)
    return d_hidden, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    share, gradients = saved.share if saved.args.reduction == "mean" else None, dict[str, Any]()
    if saved.needs & {"hidden", "v", "bias"}:
        # Nothing is kept in a program that was exported without these gradients.
        kept = saved.kept if saved.keep else _lowrank_loss(saved.hidden, saved.v, True, saved.args)[3]
        gradients["hidden"], gradients["v"], gradients["bias"] = _lowrank_loss_backward(
            grad_output, share, saved.hidden, saved.v, kept, saved.args
        )
    if "score" in saved.needs:
        gradients["score"] = (grad_output if share is None else grad_output * share).unsqueeze(-1) * saved.nll
    return gradients


register_derivatives(
    _lowrank_loss,
    _backward,
    lambda hidden, v, keep, args: reference.head_loss(hidden, v.T, args.for_head()),
    outputs=("_", "share", "nll", "kept"),
)


def lowrank_loss(hidden: Tensor, v: Tensor, args: LossArgs) -> Tensor:
    """The loss on a fused back end. hidden [B, R] has the product's dtype."""
    if routes.loss_inside(args.backend, hidden, v.shape[1], args.target.shape[1]):
        own_args = LowRankArgs(args.target, args.score, args.reduction, args.backend, args.bias, args.smoothing)
        return _lowrank_loss(hidden, v, wants_gradient(hidden, v, args.bias), own_args)[0]
    if split.suits(hidden, v.T, args):
        return split.split_loss(hidden, v.T, args)
    return head.head_loss(hidden, v.to(hidden.dtype).T, args)
