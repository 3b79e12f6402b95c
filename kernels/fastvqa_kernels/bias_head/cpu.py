"""The bias head on a CPU. The products are nearly all of its time, so the rest is a few passes of PyTorch's."""

import torch
from torch import Tensor

from .._core.labels import NO_LABEL
from .._core.products import matmul
from . import reference
from .arguments import BiasHeadArgs, Workspace


def new_workspace(x: Tensor, args: BiasHeadArgs) -> Workspace:
    """The log-probabilities, the tempered probabilities, and the weight in x's dtype if it has another."""
    log_p, tempered = (x.new_empty(x.shape[0], args.weight.shape[0], dtype=torch.float32) for _ in range(2))
    return log_p, tempered, x.new_empty(0 if args.weight.dtype == x.dtype else args.weight.shape)


def forward(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Workspace]:
    is_cast = args.weight.dtype != x.dtype
    weight = args.weight.to(x.dtype).contiguous()
    logits = matmul(x, weight.T).float()
    log_p, tempered = reference.distributions(logits if args.bias is None else logits.add_(args.bias), args)
    return *reference.at_labels(log_p, tempered, args), (log_p, tempered, weight if is_cast else x.new_empty(0))


def backward(
    grad_losses: Tensor | None, grad_margins: Tensor | None, x: Tensor, args: BiasHeadArgs, workspace: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    log_p, tempered, cast_weight = workspace
    labelled, label = args.target != NO_LABEL, args.target.clamp_min(0)
    if grad_losses is None:
        grad_logits = torch.zeros_like(log_p)
    else:
        score = torch.where(labelled, args.score, 0) * grad_losses[:, None]
        grad_logits = log_p.exp().mul_(score.sum(1, keepdim=True)).scatter_add_(1, label, -score)
    if grad_margins is not None:
        pull = torch.where(labelled, grad_margins * tempered.gather(1, label), 0) / args.temperature
        by_margin = (tempered * pull.sum(1, keepdim=True)).scatter_add_(1, label, -pull)
        grad_logits += torch.where(args.possible[args.group], by_margin, 0)
    d_bias, grad_logits = grad_logits.sum(0), grad_logits.to(x.dtype)
    weight = args.weight if args.weight.dtype == x.dtype else cast_weight
    d_bias = d_bias if args.bias is None else d_bias.to(args.bias.dtype)
    return matmul(grad_logits, weight), matmul(grad_logits.T, x), d_bias
