"""RMLVQA's bias head on the C++ row kernels, around the library's products.

The "tempered" probabilities are the softmax of logits / temperature, among the classes that are possible in a row's
group. One binding serves both passes. Its arguments are positional, since keywords take longer to bind.
"""

import torch
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.native import cpu
from .._core.products import matmul
from .arguments import RULED_OUT, BiasHeadArgs, Workspace


def new_workspace(x: Tensor, args: BiasHeadArgs) -> Workspace:
    """Allocate the probabilities [B, C], the tempered ones, and room for the weight in x's dtype if it has another."""
    probability = x.new_empty(x.shape[0], args.weight.shape[0], dtype=torch.float32)
    tempered = torch.empty_like(probability)
    cast_weight = x.new_empty(size=(0,) if args.weight.dtype == x.dtype else args.weight.shape)
    return probability, tempered, cast_weight


def forward(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Workspace]:
    """Return the losses [B], the margins [B, K] and the filled workspace."""
    workspace = new_workspace(x, args)
    probability, tempered, cast_weight = workspace
    weight = args.weight
    if weight.dtype != x.dtype:
        weight = cast_weight.copy_(weight)
    bias = None if args.bias is None else args.bias.float().contiguous()
    losses = args.score.new_empty(x.shape[0])
    margins = torch.empty_like(args.score)
    cpu.bias_head.default(
        matmul(x, weight.T), bias,
        args.target, args.score,
        args.possible.contiguous(), args.group, args.temperature, RULED_OUT,
        probability, tempered, losses, margins,  # written
        False,  # the forward pass
    )  # fmt: skip
    return losses, margins, workspace


def backward(
    grad_losses: Tensor | None, grad_margins: Tensor | None, x: Tensor, args: BiasHeadArgs, workspace: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias. A result that was not used has the gradient None."""
    probability, tempered, cast_weight = workspace
    d_logits = torch.empty_like(probability)
    cpu.bias_head.default(
        d_logits, None,  # written, in the place of the logits; the bias is not needed
        args.target, args.score,
        args.possible.contiguous(), args.group, args.temperature, RULED_OUT,
        probability, tempered, contiguous_or_none(grad_losses), contiguous_or_none(grad_margins),
        True,  # the backward pass
    )  # fmt: skip
    d_bias = d_logits.sum(0)
    if args.bias is not None:
        d_bias = d_bias.type_as(args.bias)
    d_logits = d_logits.type_as(x)
    weight = args.weight if args.weight.dtype == x.dtype else cast_weight
    d_x = matmul(d_logits, weight)
    d_weight = matmul(d_logits.T, x)
    return d_x, d_weight, d_bias
