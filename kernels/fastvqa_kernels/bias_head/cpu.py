"""The bias head on the C++ row kernels."""

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import cpu
from .._core.products import matmul
from .arguments import RULED_OUT, BiasHeadArgs, Workspace


def new_workspace(x: Tensor, args: BiasHeadArgs) -> Workspace:
    """The probabilities, the tempered probabilities, and the weight in x's dtype if it has another."""
    probability = x.new_empty(x.shape[0], args.weight.shape[0], dtype=torch.float32)
    cast_weight = x.new_empty(size=(0,) if args.weight.dtype == x.dtype else args.weight.shape)
    return probability, torch.empty_like(probability), cast_weight


def _labels(args: BiasHeadArgs) -> tuple:
    return args.target, args.score, args.possible.contiguous(), args.group, args.temperature, RULED_OUT


def forward(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Workspace]:
    probability, tempered, cast_weight = workspace = new_workspace(x, args)
    weight = args.weight if args.weight.dtype == x.dtype else cast_weight.copy_(args.weight)
    losses, margins = args.score.new_empty(x.shape[0]), torch.empty_like(args.score)
    bias = None if args.bias is None else args.bias.float().contiguous()
    cpu.bias_head.default(matmul(x, weight.T), bias, *_labels(args), probability, tempered, losses, margins, False)
    return losses, margins, workspace


def backward(
    grad_losses: Tensor | None, grad_margins: Tensor | None, x: Tensor, args: BiasHeadArgs, workspace: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    probability, tempered, cast_weight = workspace
    grad_logits, upstream = (
        torch.empty_like(probability),
        (contiguous_or_none(grad_losses), contiguous_or_none(grad_margins)),
    )
    cpu.bias_head.default(grad_logits, None, *_labels(args), probability, tempered, *upstream, True)
    d_bias, grad_logits = grad_logits.sum(0), grad_logits.type_as(x)
    weight = args.weight if args.weight.dtype == x.dtype else cast_weight
    d_bias = d_bias if args.bias is None else d_bias.type_as(args.bias)
    return matmul(grad_logits, weight), matmul(grad_logits.T, x), d_bias
